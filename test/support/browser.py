"""Inspection of an HTML page in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

# Report pages forbid scripts, so this parent page reads their DOM and returns the values as its own title.
PROBE_PAGE = """<iframe src="page.html" width="WIDTH" height="800"></iframe><script>onload = () => {
  const page = frames[0].document;
  document.title = JSON.stringify({
    text: page.body.innerText,
    images: [...page.images].map(image => image.naturalWidth),
    links: [...page.querySelectorAll("[src],[href]")].map(node => (node.src || node.href).slice(0, 5)),
    overview_bottom_px: page.querySelector("#next")?.getBoundingClientRect().bottom,
    overflow: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  });
}</script>"""
CHROMIUM_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-sync",
    "--dump-dom",
    "--disable-background-networking",
    "--disable-component-update",
    "--allow-file-access-from-files",
)


def inspect_page(page_path, work_directory, width=1100):
    """Return the values of PROBE_PAGE for the page at `width` pixels. `work_directory` must not exist yet."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("Chromium is not installed")
    work_directory.mkdir()
    shutil.copy(page_path, work_directory / "page.html")  # in isolation, so that it can load no sibling file
    probe_path = work_directory / "probe.html"
    probe_path.write_text(PROBE_PAGE.replace("WIDTH", str(width)))
    root_flags = ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [chromium, *CHROMIUM_FLAGS, *root_flags, f"--user-data-dir={work_directory}/profile", probe_path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search("<title>(.*)</title>", dom, re.DOTALL)[1]))
