"""What the browser tests share."""

from axe_playwright_python.sync_playwright import Axe

PHONE = {"width": 360, "height": 740}
READERS = [
    {"locale": "en-US", "color_scheme": "light"},
    {"locale": "zh-CN", "color_scheme": "dark"},
    {"locale": "zh-CN", "viewport": PHONE},
]


def axe_violations(page):
    found = Axe().run(page).response["violations"]
    return [(violation["id"], violation["nodes"][0]["html"]) for violation in found]
