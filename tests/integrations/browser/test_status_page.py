"""The status page, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support import browser
from tests.support.gated import Gated
from tests.support.queues import TENSOR, crowd, pipeline
from tests.support.repositories import python_model
from tests.support.server import wait_for
from tests.support.timed import BATCHES

MARKUP = "<img src=x onerror=alert(1)> & #1"
expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    with browser.page() as opened:
        yield opened


def test_models_figures_pipeline_and_advice(serve, tmp_path, page):
    crowded = Gated(tmp_path, "crowded")
    pipeline(tmp_path, "pipe", MARKUP, "crowded")
    python_model(tmp_path, "broken", BATCHES, "raise ValueError('<script>alert(2)</script>')")
    crowded.server = server = serve(tmp_path, "--exit-on-error=false")
    page.goto(f"http://{server.http_address}/ui")
    row = page.locator("#models tr", has=page.get_by_role("link", name="crowded"))
    expect(row).to_contain_text("1 on CPU")
    expect(page.locator("#advice")).to_have_text("Nothing stands out.")
    expect(page.locator("#models")).to_contain_text("ValueError: <script>alert(2)</script>")

    def shows_a_crowd():
        crowd(crowded, through="pipe")
        summary = server.get("/v2/models/pipe/explain").json()["models"][0]["summary"]
        has_lines = row.locator("polyline").count() == 2  # its rate and its latency have been above 0
        return has_lines and "step crowded" in summary and "dynamic_batching" in server.get("/v2/explain").body.decode()

    wait_for(shows_a_crowd, "the page to show the traffic")
    expect(page.locator("#advice")).to_contain_text("dynamic_batching { }")
    page.locator("#models").get_by_role("link", name="pipe").click()
    expect(page.locator("#detail")).to_contain_text("goes to the step crowded")
    expect(page.locator(".graph title")).to_have_text(["pipe", MARKUP, "crowded"])
    page.locator(".graph a").nth(1).click()
    expect(page.locator("#detail h2")).to_have_text(f"Where the time goes: {MARKUP}")

    server.infer("crowded", TENSOR, id="os._exit")
    expect(row.locator("td").last).to_have_text("1")
    assert (page.locator("img, main script").count(), page.problems) == (0, [])
    assert set(page.requested) == {f"http://{server.http_address}/{path}" for path in ("ui", "v2/explain")}

    server.stop()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")


def test_it_asks_for_the_key_and_for_a_restricted_apis_header(serve, tmp_path, page):
    Gated(tmp_path, "guarded")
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
