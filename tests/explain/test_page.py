"""The status page, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.explain import stage
from tests.support import browser

MARKUP = "<img src=x onerror=alert(1)> & #1"
expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    with browser.page() as opened:
        yield opened


def test_models_figures_pipeline_and_advice(serve, tmp_path, page):
    stage.sleeper(tmp_path, "patient", 0, "dynamic_batching { max_queue_delay_microseconds: 40000 }")
    stage.sleeper(tmp_path, MARKUP, 0)
    stage.ensemble(tmp_path, "pipe", (MARKUP, "X", "T"), ("patient", "T", "Y"))
    (stage.sleeper(tmp_path, "broken", 0) / "1/model.py").write_text("raise ValueError('<script>alert(2)</script>')")
    server = serve(tmp_path, "--exit-on-error=false")
    page.goto(f"http://{server.http_address}/ui")
    row = page.locator("#models tr", has=page.get_by_role("link", name="patient"))
    expect(row).to_contain_text("1 on CPU")
    expect(page.locator("#advice")).to_have_text("Nothing stands out.")
    expect(page.locator("#models")).to_contain_text("ValueError: <script>alert(2)</script>")

    stage.send(server, "pipe")
    expect(page.locator("#advice pre")).to_contain_text("max_queue_delay_microseconds: 0")
    expect(row.locator("polyline")).to_have_count(2)  # its rate and its latency have been above 0
    page.locator("#models").get_by_role("link", name="pipe").click()
    expect(page.locator("#detail")).to_contain_text("goes to the step patient")
    expect(page.locator(".graph title")).to_have_text(["pipe", MARKUP, "patient"])
    page.locator(".graph a").nth(1).click()
    expect(page.locator("#detail h2")).to_have_text(f"Where the time goes: {MARKUP}")

    server.infer("patient", ("X", "FP32", [1, 1], [0]), id="crash")
    expect(row.locator("td").last).to_have_text("1")
    assert (page.locator("img, main script").count(), page.problems) == (0, [])
    assert set(page.requested) == {f"http://{server.http_address}/{path}" for path in ("ui", "v2/explain")}

    server.stop()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")


def test_it_asks_for_the_key_and_for_a_restricted_apis_header(serve, tmp_path, page):
    stage.sleeper(tmp_path, "guarded", 0)
    server = serve(tmp_path, "--api-key=sesame", "--http-restricted-api=statistics:reader=yes")
    assert page.goto(f"http://{server.http_address}/ui/").status == 401
    for header, value in (("X-API-Key", "sesame"), ("reader", "yes")):
        expect(page.get_by_label("Value")).to_be_visible()
        expect(page.get_by_label("Header")).to_have_value(header)
        assert "guarded" not in page.content()
        page.get_by_label("Value").fill(value)
        page.get_by_role("button").click()
    expect(page.locator("#models")).to_contain_text("guarded")
    page.reload()
    expect(page.locator("#models")).to_contain_text("guarded")
    assert not any("sesame" in url for url in page.requested)
