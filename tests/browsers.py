"""Headless Chromium and Firefox, used with a real mouse, keyboard and finger.

Selenium drives the builds that a system has. Playwright needs a Firefox of its own.
"""

import contextlib
import io
import shutil

import numpy as np

FLAWS = """return {
  images: document.images.length,
  spill: Math.max(document.documentElement.scrollWidth - innerWidth, 0),
  lost: [...document.querySelectorAll("svg *, [style]")].flatMap((e) => [...e.attributes])
    .filter((a) => a.name !== "title" && /NaN|Infinity/.test(a.value)).map((a) => a.value),
  fetched: performance.getEntriesByType("resource").map((entry) => entry.name),
}"""
# Whether all of its width is on the screen, and nothing lies over its middle.
IS_SEEN = """const e = arguments[0], box = e.getBoundingClientRect();
const top = document.elementFromPoint(box.x + box.width / 2, box.y + Math.min(box.height / 2, 9));
return box.width > 0 && box.x >= 0 && box.right <= innerWidth && e.contains(top)"""


def _program(name):
    assert shutil.which(name), f"This test needs {name} on the PATH."
    return shutil.which(name)


@contextlib.contextmanager
def launched(name, is_dark=False):
    """Given its driver's path, Selenium downloads nothing. The browser resolves no host."""
    from selenium import webdriver

    if name == "chromium":
        options = webdriver.ChromeOptions()
        options.binary_location = _program("chromium")
        for flag in "--headless", "--no-sandbox", "--disable-background-networking":
            options.add_argument(flag)
        options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
        options.add_argument(f"--blink-settings=preferredColorScheme={int(not is_dark)}")
        start, service = webdriver.Chrome, webdriver.ChromeService(_program("chromedriver"))
    else:
        options = webdriver.FirefoxOptions()
        options.add_argument("-headless")
        options.set_preference("network.dns.disabled", True)
        options.set_preference("layout.css.prefers-color-scheme.content-override", int(not is_dark))
        options.set_preference("general.smoothScroll", False)
        start, service = webdriver.Firefox, webdriver.FirefoxService(_program("geckodriver"))
    options.enable_bidi = True
    with start(options, service) as driver:
        yield Page(driver)


class Page:
    """A target is a CSS selector, or an element that `find` gave."""

    def __init__(self, driver):
        self.driver, self.run, self.errors = driver, driver.execute_script, []
        driver.script.add_javascript_error_handler(lambda entry: self.errors.append(entry.text))

    def open(self, url, width=1280):
        self.check()
        self.driver.get("about:blank")
        viewport = {"width": width, "height": 900}
        tab = self.driver.current_window_handle
        self.driver.browsing_context.set_viewport(context=tab, viewport=viewport)
        self.driver.get(url)
        return self.ready()

    def ready(self):
        self.wait(
            lambda: self.run("return !document.scripts.length || 'ready' in document.body.dataset")
        )
        return self

    def wait(self, condition):
        from selenium.webdriver.support.wait import WebDriverWait

        WebDriverWait(self.driver, 120, 0.05).until(lambda _: self.errors or condition())
        assert self.errors == []

    def check(self):
        errors, self.errors[:] = list(self.errors), []
        assert errors == []
        if self.driver.current_url.startswith("file:"):
            assert self.run(FLAWS) == {"images": 0, "spill": 0, "lost": [], "fetched": []}

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def find(self, target, text=None):
        if not isinstance(target, str):
            return target
        return self.all(target)[0 if text is None else self.texts(target).index(text)]

    def each(self, selector, expression):
        script = f"return [...document.querySelectorAll(arguments[0])].map((e) => {expression})"
        return self.run(script, selector)

    def texts(self, selector):
        """Of the elements that are laid out, which those of a closed `details` are not."""
        return self.each(selector, "e.checkVisibility() ? e.textContent : null")

    def boxes(self, selector):
        return self.each(selector, "e.getBoundingClientRect().toJSON()")

    def is_seen(self, target):
        return self.run(IS_SEEN, self.find(target))

    def reveal(self, target):
        self.run("arguments[0].scrollIntoView({block: 'center'})", element := self.find(target))
        self.driver.execute_async_script("requestAnimationFrame(() => setTimeout(arguments[0]))")
        return element

    def point_at(self, target, across=0.5, press=False, kind="mouse", scroll=True):
        from selenium.webdriver.common.actions.action_builder import ActionBuilder
        from selenium.webdriver.common.actions.pointer_input import PointerInput

        element = self.reveal(target) if scroll else self.find(target)
        box = self.run("return arguments[0].getBoundingClientRect().toJSON()", element)
        actions = ActionBuilder(self.driver, mouse=PointerInput(kind, kind), duration=0)
        x, y = box["x"] + across * box["width"], box["y"] + box["height"] / 2
        actions.pointer_action.move_to_location(int(x), int(y))
        if press:
            actions.pointer_action.pointer_down().pointer_up()
        actions.perform()

    def click(self, target, text=None, across=0.5):
        self.point_at(self.find(target, text), across, press=True)

    def tap(self, target, across=0.5, scroll=True):
        self.point_at(target, across, press=True, kind="touch", scroll=scroll)

    def press(self, *keys):
        """Each is a key's name, such as "ARROW_LEFT"."""
        from selenium.webdriver import ActionChains, Keys

        ActionChains(self.driver).send_keys(*(getattr(Keys, key) for key in keys)).perform()

    def fill(self, name, text):
        from selenium.webdriver import Keys

        field = self.reveal(f"[name={name}]")
        field.send_keys(Keys.CONTROL, "a")
        field.send_keys(text or Keys.BACKSPACE)

    def select(self, name, value):
        options = f"[name={name}] option"
        self.all(options)[self.each(options, "e.value").index(value)].click()

    def value(self, name):
        return self.each(f"[name={name}]", "e.value")[0]

    def pixels(self, target):
        """A screenshot of it, as rows of red, green and blue."""
        from PIL import Image

        image = Image.open(io.BytesIO(self.reveal(target).screenshot_as_png))
        return np.asarray(image.convert("RGB"), int)
