"""Real Chromium, for the pages that Despina serves or writes."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

from tests.support.installing import require


@contextlib.contextmanager
def page(width=1200, height=800, **options):
    """`.problems` has the page's errors, and `.requested` every URL that it asked for."""
    require("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])
        with contextlib.closing(browser):
            opened = browser.new_page(viewport={"width": width, "height": height}, **options)
            opened.problems, opened.requested = [], []
            opened.on("pageerror", lambda error: opened.problems.append(str(error)))
            opened.on("console", lambda said: said.type == "error" and opened.problems.append(said.text))
            opened.on("request", lambda request: opened.requested.append(request.url))
            yield opened
