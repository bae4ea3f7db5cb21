"""Opening a page in headless Chromium, and noting what it complains of or reaches for."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tests.support.needs import program


@dataclass
class Visit:
    page: Any
    errors: list[str] = field(default_factory=list)
    """Console errors and uncaught exceptions."""
    requests: list[str] = field(default_factory=list)
    """Every URL but the page's own and data URIs. They are noted, and never sent."""

    def broken_images(self):
        return self.page.evaluate("[...document.images].filter(i => i.complete && !i.naturalWidth).map(i => i.alt)")


@contextmanager
def opened(file, width=1280, height=900):
    from playwright.sync_api import sync_playwright

    executable = program("chromium", "chromium-browser", "google-chrome")
    address = Path(file).resolve().as_uri()
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable) as browser:
        visit = Visit(browser.new_page(viewport={"width": width, "height": height}))

        def intercept(route):
            if route.request.is_navigation_request() and route.request.url.startswith("file:"):
                route.continue_()
            else:
                visit.requests.append(route.request.url)
                route.abort()

        visit.page.route("**/*", intercept)
        visit.page.on("console", lambda message: message.type == "error" and visit.errors.append(message.text))
        visit.page.on("pageerror", lambda error: visit.errors.append(str(error)))
        visit.page.goto(address, wait_until="load")
        yield visit
