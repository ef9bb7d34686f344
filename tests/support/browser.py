"""Headless Chromium, which talks to nothing but this machine."""

import shutil
from contextlib import asynccontextmanager

from tests.support.missing import missing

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
    from playwright.async_api import async_playwright

    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("needs chromium on PATH")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=_FLAGS)
        page = await browser.new_page(**{"viewport": {"width": 1360, "height": 860}} | options)
        page.set_default_timeout(120_000)
        yield page
        await browser.close()
