import pytest
from playwright.sync_api import expect

from tests.support import browser

expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    """A page whose clock the test can move on, so that it need not wait for each poll."""
    with browser.page(width=1300) as opened:
        opened.clock.install()
        yield opened
