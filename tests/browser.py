"""Opens a page in headless Chromium, for tests marked `slow`."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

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
def opened(browser, address, size=DESKTOP, scheme="light", **options):
    """A Playwright page, of a file or of a URL on loopback. On leaving, it must have logged nothing,
    asked for nothing but its own file or server, opened no dialog, and be no wider than its window."""
    viewport, is_file = dict(zip(("width", "height"), size, strict=True)), isinstance(address, Path)
    options |= {"viewport": viewport, "color_scheme": scheme, "offline": is_file}
    with browser.new_context(**options) as context:
        page, complaints, requests = context.new_page(), [], []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address.as_uri() if is_file else address)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= size[0]
        assert complaints == [], complaints
        if is_file:
            assert requests == [address.as_uri()], requests
        else:
            assert {urlsplit(each)[:2] for each in requests} == {urlsplit(address)[:2]}, requests
