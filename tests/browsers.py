"""What the browser tests share."""

import pytest
from axe_playwright_python.sync_playwright import Axe

PHONE = {"width": 360, "height": 740}
READERS = [
    {"locale": "en-US", "color_scheme": "light"},
    pytest.param({"locale": "zh-CN", "color_scheme": "dark"}, marks=pytest.mark.slow),
    pytest.param({"locale": "zh-CN", "viewport": PHONE}, marks=pytest.mark.slow),
]


def axe_violations(page):
    found = Axe().run(page).response["violations"]
    return [(violation["id"], violation["nodes"][0]["html"]) for violation in found]
