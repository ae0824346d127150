"""Writes report.png, which the README shows, from the report that `mindllm quickstart` leaves. It needs chromium."""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

if __name__ == "__main__":
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 510})
        page.goto(Path(sys.argv[1]).resolve().as_uri())
        page.screenshot(path=Path(__file__).with_name("report.png"))
