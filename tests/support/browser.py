"""Headless Chromium, which talks to nothing but this machine."""

import shutil
from contextlib import asynccontextmanager

from tests.support.missing import missing

_TIMEOUT_MS = 120_000
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@asynccontextmanager
async def browser_page(**options):
    from playwright.async_api import async_playwright, expect

    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("needs chromium on PATH")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=_FLAGS)
        page = await browser.new_page(**{"viewport": {"width": 1360, "height": 860}} | options)
        page.set_default_timeout(_TIMEOUT_MS)
        expect.set_options(timeout=_TIMEOUT_MS)
        yield page
        await browser.close()


@asynccontextmanager
async def opened(url, **options):
    """Yield a page that has opened `url`. Fail if its scripts raise an error, or break its content security policy."""
    async with browser_page(**options) as page:
        problems = []
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
        await page.goto(url)
        try:
            yield page
        finally:
            assert problems == []
