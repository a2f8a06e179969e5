import os
import shutil

import pytest
from selenium import webdriver

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--lang=en-US",
]


def start_chromium():
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.fail("these tests need `apt-get install chromium chromium-driver`")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for flag in FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


class Page:
    def __init__(self, browser):
        self.browser = browser

    def open(self, url, width=1280, scheme="light"):
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        self.browser.get(url)

    def value(self, expression):
        return self.browser.execute_script(f"return {expression}")

    def texts(self, selector):
        """Of the elements that can be seen."""
        found = f"[...document.querySelectorAll({selector!r})].filter((e) => e.checkVisibility())"
        return self.value(f"{found}.map((e) => e.innerText ?? e.textContent)")

    def click(self, selector):
        """As a script does, since the page may replace an element at any time."""
        self.value(f"document.querySelector({selector!r}).click()")

    def submit(self, field, text):
        element = self.browser.find_element("id", field)
        element.clear()
        element.send_keys(text)
        element.find_element("xpath", "ancestor::form//button").click()

    def look_up(self, form, text):
        self.browser.find_element("css selector", f"#form [value={form}]").click()
        self.submit("prompt", text)


@pytest.fixture(scope="session")
def browser():
    with start_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    yield Page(browser)
    browser.get("about:blank")
    # Failed calls are the tests' own doing; anything else is an exception or a blocked resource.
    assert [each for each in browser.get_log("browser") if each["source"] != "network"] == []
