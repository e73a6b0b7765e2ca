"""Load a page in headless Chromium."""

import re
import subprocess


def read_title_in_browser(page):
    """Return the title of the HTML file `page` after its scripts have run."""
    browser = ["chromium", "--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    command = [*browser, f"--user-data-dir={page.parent}/data", page.as_uri()]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    return re.search("<title>(.*?)</title>", process.stdout)[1]
