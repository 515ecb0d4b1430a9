"""Finds things on the status page."""

from tests.support.server import wait_for


def row_of(page, name):
    return page.locator("#models tr", has=page.get_by_role("link", name=name, exact=True))


def figure(page, name, column):
    return row_of(page, name).locator(f'td[data-label="{column}"]')


def choose(page, name):
    row_of(page, name).get_by_role("link").click()


def refresh_until(page, condition):
    """Has the page poll, without its pauses, until the condition holds."""

    def holds():
        page.clock.fast_forward(2000)
        page.wait_for_timeout(50)
        return condition()

    wait_for(holds, "the page to change", seconds=30)


def shows(page, locator, text):
    refresh_until(page, lambda: text in "".join(locator.all_text_contents()))
