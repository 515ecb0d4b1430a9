"""The status page, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.integrations.browser.status_page import choose, figure, refresh_until, row_of, shows
from tests.support import timed
from tests.support.gated import Gated
from tests.support.queues import crowd, pipeline
from tests.support.repositories import python_model

MARKUP = "<img src=x onerror=alert(1)> & #1"
LONG_NAME = "a_model_whose_name_is_rather_long_for_a_box"
FLOAT = ("X", "FP32", [1, 1], [0])


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    gated = [Gated(repository, name) for name in ("crowded", "fragile")]
    pipeline(repository, "pipe", MARKUP, "crowded")
    timed.versions(repository, LONG_NAME, 0, 0.09)
    timed.chain(repository, "six", *((LONG_NAME, version) for version in (1, 2, 1, 1, 1, 1)))
    timed.sleeper(repository, "flaky")
    python_model(repository, "broken", timed.BATCHES, "raise ValueError('<script>alert(2)</script>')")
    for number in range(1000):
        timed.sleeper(repository, f"customer_{number}")
    loads = [f"--load-model={name}" for name in ("fragile", "pipe", "six", "flaky", "broken")]
    server = serve_for_module(repository, "--model-control-mode=explicit", "--exit-on-error=false", *loads)
    server.crowded, server.fragile = gated
    server.crowded.server = server.fragile.server = server
    server.page = f"http://{server.http_address}/ui"
    return server


def test_figures_pipeline_and_advice(server, page):
    page.goto(f"{server.page}#/pipe")
    expect(row_of(page, "crowded")).to_contain_text("python, 1 on CPU")
    expect(page.locator("#advice")).to_contain_text("Too few requests")

    def shows_a_crowd():
        crowd(server.crowded, through="pipe")
        has_lines = row_of(page, "crowded").locator("polyline[points]").count() == 2
        return has_lines and "Advice: " in row_of(page, "crowded").inner_text()

    refresh_until(page, shows_a_crowd)
    shows(page, page.locator("#advice pre"), "# crowded/config.pbtxt")
    shows(page, figure(page, "crowded", "Memory"), " MiB")
    expect(page.locator(".graph a")).to_have_text([MARKUP, "crowded"])
    page.locator(".graph a").first.click()
    expect(page.locator("#overview h2")).to_have_text(f"{MARKUP} ready")
    expect(page.locator(".tensors")).to_contain_text("X_OUTINT32[-1, -1]")
    assert (page.locator("img, main script").count(), page.problems) == (0, [])
    assert all(re.match(f"http://{server.http_address}/(ui|v2/status)", url) for url in page.requested)


def test_six_steps_are_readable_on_a_phone_and_the_slow_one_is_marked(server, page):
    assert [server.infer("six", FLOAT).status for _ in range(5)] == [200] * 5
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(f"{server.page}#/six")
    expect(page.locator(".parts .slowest")).to_contain_text(f"2. {LONG_NAME} v2 slowest")
    expect(page.locator(".node.slowest")).to_contain_text("after 1")
    expect(page.locator(".node a")).to_have_text([LONG_NAME] * 6)
    parts = page.locator('.node a, tr[data-key="six"] td:not(.absent)')
    for box in parts.evaluate_all("all => all.map(each => each.getBoundingClientRect().toJSON())"):
        assert box["x"] >= 0 and box["x"] + box["width"] <= 375 and box["height"] >= 14
    assert row_of(page, "crowded").get_by_role("link").bounding_box()["height"] < 25  # one line
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_failures_hangs_and_failed_restarts_say_why(server, page):
    for number in range(100):
        server.infer("flaky", FLOAT, id="wrong" * (number < 79))
    page.goto(f"{server.page}#/broken")
    expect(page.locator("#overview")).to_contain_text("ValueError: <script>alert(2)</script>")
    expect(page.locator("#overview h2")).to_have_text("broken failed")
    expect(page.locator("#trial")).to_be_hidden()

    expect(figure(page, "flaky", "Failed")).to_have_text("79%")
    choose(page, "flaky")
    expect(page.locator("#overview")).to_contain_text(re.compile(r"79 of 100 \(79%\).*AssertionError", re.DOTALL))
    expect(page.locator("#advice")).to_contain_text("Look first at the problem above")

    choose(page, "fragile")
    server.fragile.call("quick")
    held = server.fragile.run("hold-os._exit")
    shows(page, page.locator("#overview"), "fragile stuckVersion 1: python, 1 on CPUA batch has been running for")
    (server.fragile.folder / "broken").touch()
    server.fragile.release("hold-os._exit")
    assert held.result().status == 500
    shows(page, page.locator("#overview"), "the weights are gone")
    expect(row_of(page, "fragile").locator(".state")).to_have_text("down")
    expect(figure(page, "fragile", "Restarts")).to_have_text("1")

    page.goto(f"{server.page}#/nobody")
    expect(page.locator("#overview")).to_contain_text("no model called “nobody”")


def test_a_thousand_models_are_searched_sorted_and_filtered_and_none_is_loaded(server, page):
    for action in ("load", "unload"):
        assert server.post(f"/v2/repository/models/customer_7/{action}").status == 200
    page.goto(server.page)
    names = page.locator("#models a")
    expect(names).to_have_count(100)
    expect(page.locator("#totals")).to_contain_text("7 of 1,008 models loaded")
    page.get_by_role("button", name="Show more").click()
    expect(names).to_have_count(200)

    page.get_by_label("Search").fill("CUSTOMER 99")
    expect(names).to_have_count(19)
    for first in ("customer_99", "customer_999"):
        page.get_by_role("button", name="Model").click()
        expect(names.first).to_have_text(first)
    choose(page, "customer_999")
    expect(page.locator("#overview")).to_contain_text("is not loaded")

    page.get_by_label("Search").fill("")
    shows(page, page.get_by_label("State"), "unloaded (1)")
    page.get_by_label("State").select_option("unloaded")
    expect(names).to_have_text(["customer_7"])
    assert page.locator("#models .bad").count() == 0
    page.get_by_label("State").select_option("loaded")
    expect(names).to_have_count(7)
    assert "customer_999" not in server.log


def test_a_selection_and_a_click_outlast_a_refresh_which_goes_on(server, page):
    page.goto(server.page)
    link = row_of(page, "six").get_by_role("link")
    link.select_text()
    link.hover()

    def refresh():
        before = figure(page, "six", "Latency").locator("polyline").get_attribute("points")
        server.infer("six", FLOAT)
        refresh_until(
            page, lambda: figure(page, "six", "Latency").locator("polyline").get_attribute("points") != before
        )

    refresh()
    assert page.evaluate("String(getSelection())") == "six"
    page.mouse.down()
    refresh()
    page.mouse.up()
    expect(page.locator("#overview h2")).to_have_text("six ready")


def test_a_rollout_is_side_by_side_and_its_shadows_failures_are_not_the_models(serve, tmp_path, page):
    rollout = timed.parameter("version_weights", "1:90,2:10") + timed.parameter("shadow_version", 3)
    timed.versions(tmp_path, "m", 0, 0, 'float("private")')
    with (tmp_path / "m/config.pbtxt").open("a") as config:
        config.write(rollout)
    server = serve(tmp_path)
    assert [server.infer("m", FLOAT).status for _ in range(20)] == [200] * 20
    page.goto(f"http://{server.http_address}/ui#/m")
    shows(page, page.locator('.versions tr[data-key="Copies that failed"]'), "20")
    expect(row_of(page, "m")).to_contain_text("v1 90% · v2 10% · v3 shadowIts shadow, v3: failing")
    expect(page.locator("#overview h2")).to_have_text("m ready")
    expect(figure(page, "m", "Failed")).to_have_text("0%")
    expect(page.locator('.versions tr[data-key="Weight"] td')).to_have_text(["90%", "10%", "shadow"])
    expect(page.locator("#overview")).to_contain_text("ValueError (model.py, line")
    assert "private" not in page.content()
    expect(page.locator(".snippet pre").first).to_contain_text("models/m/infer")
    page.locator(".versions").get_by_role("link", name="v2").click()
    expect(page.locator(".snippet pre").first).to_contain_text("m/versions/2/infer")

    assert server.infer("m/versions/2", ("X", "INT32", [1], [1])).status == 400
    shows(page, row_of(page, "m").locator(".note"), "v2: The request was invalid")


def test_on_demand_only_the_button_loads_a_model(serve, tmp_path, page):
    timed.sleeper(tmp_path, "small")
    timed.sleeper(tmp_path, "huge")
    with (tmp_path / "huge/1/weights").open("wb") as sparse:
        sparse.truncate(2**31)
    server = serve(tmp_path, "--model-control-mode=on-demand", f"--model-memory-limit={2**30}", "--model-idle-secs=3")
    page.goto(f"http://{server.http_address}/ui#/small")
    expect(page.locator("#overview h2")).to_have_text("small not loaded")
    server.get("/v2/models/small/explain")
    assert [each["condition"] for each in server.get("/v2/status").json()["models"]] == ["not_loaded"] * 2
    expect(page.locator("#totals")).to_have_text(re.compile(r"0 of 2 models loaded · memory: \d+ MiB of 1 GiB"))

    page.get_by_role("button", name="Load it").click()
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#answer")).to_contain_text("200 after")

    choose(page, "huge")
    page.get_by_role("button", name="Load it").click()
    shows(page, page.locator("#overview"), "it cannot fit: it needs 2,048 MiB")
    shows(page, row_of(page, "small"), "evicted")
    expect(page.locator("#totals")).to_contain_text("1 with problems")
