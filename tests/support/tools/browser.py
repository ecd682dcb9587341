"""Chromium, as the tests and the screenshots drive it."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

PHONE = {"width": 360, "height": 740}
DESK = {"width": 1280, "height": 800}
# The shell has no address bar to draw for each window, and so takes far less CPU.
_PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, _PROGRAMS)), None)
    if path is None:
        raise RuntimeError("The console's pages are tested in Chromium, and none is on PATH. Try: apt install chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET)
        yield browser
        browser.close()


def sign_in(page, token):
    """From the sign-in page."""
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def overflow(page):
    """Pixels by which the page is wider than the window."""
    return page.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth")
