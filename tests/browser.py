"""Opens a page in headless Chromium, for tests marked `slow`."""

import os
import shutil
from contextlib import contextmanager

import pytest

DESKTOP, PHONE = (1280, 900), (375, 740)


@contextmanager
def chromium():
    """Without a browser the test is skipped, but in CI it fails."""
    missing = pytest.fail if os.environ.get("CI") else pytest.skip
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        missing("chromium is not on PATH; `make test-slow` installs it")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("playwright is not installed; `make test-slow` installs it")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@contextmanager
def opened(browser, file, size=DESKTOP, scheme="light"):
    """A Playwright page. On leaving, it must have logged nothing, asked for nothing but its own
    file, opened no dialog, and be no wider than its window."""
    viewport = dict(zip(("width", "height"), size, strict=True))
    with browser.new_context(viewport=viewport, color_scheme=scheme, offline=True) as context:
        page, complaints, requests = context.new_page(), [], []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= size[0]
        assert complaints == [], complaints
        assert requests == [file.as_uri()], requests
