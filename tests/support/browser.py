"""Headless Chromium, kept off the network, and tabs that record whatever goes wrong in them."""

import contextlib
import os
import shutil
import subprocess

from playwright.sync_api import expect, sync_playwright

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PATIENCE_MS = 60_000


def _program():
    if not shutil.which("chromium") and os.geteuid() == 0 and shutil.which("apt-get"):
        # A third party's source may be out of reach; the installation says whether that mattered.
        subprocess.run(["apt-get", "-qq", "update"], check=False)
        install = ["apt-get", "-qq", "install", "-y", "--no-install-recommends", "chromium"]
        subprocess.run(install, check=True, env={**os.environ, "DEBIAN_FRONTEND": "noninteractive"})
    program = shutil.which("chromium")
    assert program, "The browser tests need `chromium` on PATH: on Debian, `sudo apt-get install chromium`."
    return program


@contextlib.contextmanager
def chromium():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=_program(), args=OFFLINE)
        try:
            yield browser
        finally:
            browser.close()


class Tab:
    """`problems` collects exceptions, dialogs and breaches of the page's policy; `requests` every URL asked for."""

    def __init__(self, browser, url, width=1280, height=900, **options):
        self.problems, self.requests = [], []
        self.page = browser.new_page(viewport={"width": width, "height": height}, **options)
        self.page.set_default_timeout(PATIENCE_MS)
        self.page.on("pageerror", lambda error: self.problems.append(str(error)))
        self.page.on("dialog", lambda dialog: (self.problems.append(f"dialog: {dialog.message}"), dialog.dismiss()))
        self.page.on("console", self._note)
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.goto(url)

    def _note(self, message):
        # A daemon that is down is a state of the page, and no fault of it.
        if message.type == "error" and "net::ERR_" not in message.text:
            self.problems.append(message.text)
