"""The page in headless Chromium, used with a real mouse and keyboard."""

import itertools
import math
import shutil

import numpy as np
import pytest
from runs.made import HOSTILE, course, described, stated

import fp8debug as fd

pytestmark = pytest.mark.browser
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
KINDS = ("self_attn/q_proj", "self_attn/k_proj", "mlp/up_proj")
NAMES = [f"model/decoder/layers_{i}/{kind}" for i in range(100) for kind in KINDS]
FINE = {"underflows%": 0, "overflows%": 0, "sqnr_db": 31}
FLAWS = """() => ({
  images: document.images.length,
  spill: Math.max(document.documentElement.scrollWidth - innerWidth, 0),
  lost: [...document.querySelectorAll("svg *, [style]")].flatMap((e) => [...e.attributes])
    .filter((a) => a.name !== "title" && /NaN|Infinity/.test(a.value)).map((a) => a.value),
})"""
# Each pixel of a row of the heat map, as red, green, blue and alpha.
PIXELS = """(c, row) => [...c.getContext("2d").getImageData(0, row, c.width, 1).data]"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    assert program, "This test needs chromium or google-chrome on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, or the report of some records. At the end, it must have no flaw."""
    pages, errors = [], []

    def show(source, width=1280, scheme="light"):
        if isinstance(source, list):
            fd.write_report(source, source := tmp_path / f"{len(pages)}.html")
        page = browser.new_page(viewport={"width": width, "height": 900}, color_scheme=scheme)
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("request", lambda r: r.url.startswith("file:") or errors.append(r.url))
        page.goto(source.as_uri())
        page.wait_for_selector("[data-ready]")
        pages.append(page)
        return page

    yield show
    flaws = [page.evaluate(FLAWS) for page in pages]
    for page in pages:
        page.close()
    assert errors == []
    assert flaws == [{"images": 0, "spill": 0, "lost": []}] * len(pages)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """300 layers and 200 steps of noisy statistics, with two values that are known."""
    values = np.random.default_rng(0).uniform(8, 16, (200, len(NAMES), 3))
    values[101, 45, 0], values[150, 46, 0] = 9.58, 1_234_567
    records = [
        stated(10 * step, dict(zip(("cur_amax", "std", "my"), stats, strict=True)), name)
        for step, layers in enumerate(values.tolist())
        for name, stats in zip(NAMES, layers, strict=True)
    ]
    for i, name in enumerate(NAMES):
        records += [described([[1.0, 2.0]], 0, name, "weight", rich=True)]
        records += [stated(0, {"harm": i, "cur_amax": 1}, name, "gradient")]
    fd.write_report(records, path := tmp_path_factory.mktemp("large") / "report.html")
    return path


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def point_at(page, selector, across):
    target = page.locator(selector).first
    box = target.bounding_box()
    target.hover(position={"x": across * box["width"], "y": box["height"] / 2})


def pixels(page, row):
    return np.reshape(page.eval_on_selector("#heat canvas", PIXELS, row), (-1, 4))


def test_a_step_is_read_exactly(show, large):
    page = show(large)
    page.fill("[name=filter]", "layers_15/self_attn/q")
    point_at(page, "#heat-plot", 101.5 / 200)
    assert texts(page, "#tip") == [f"{NAMES[45]}\nstep 1010: 9.58"]
    page.fill("[name=filter]", "layers_15/self_attn/k")
    page.fill("[name=from]", "1490")
    page.fill("[name=to]", "1510")
    point_at(page, "#detail svg", 0.6)
    assert texts(page, "#detail output")[0] == "step 1500: 1,234,567"
    assert all(text.startswith("step 1500: ") for text in texts(page, "#detail output"))
    page.fill("[name=table]", "layers_15/self_attn/k activation")
    assert "1,234,567" in texts(page, "#tensors td")


def test_a_thinned_run_names_the_step_of_each_value(show, monkeypatch):
    monkeypatch.setattr("fp8debug.report.limits.MAX_COLUMNS", 2)
    page = show(course("std", [1, 2, 3, 4, 9, 5], {"nan_count": 0}))
    assert texts(page, "#detail output") == ["step 4: 9, the highest of step 3 to step 5"]
    assert "highest of 3 logged steps" in texts(page, "#heat-caption")[0]


def test_time_is_to_scale(show):
    steps = [*range(100), *range(1000, 10_000, 1000)]
    page = show(
        [stated(step, {"std": math.nan if step == 50 else step, "nan_count": 0}) for step in steps]
    )
    point_at(page, "#heat-plot", 0.55)
    assert texts(page, "#tip") == ["fc1\nstep 5000: 5,000"]
    path = page.get_attribute("#detail .course", "d")
    x = [float(point.split()[0]) for point in path.replace("M", "L").split("L")[1:]]
    finite = np.array([step for step in steps if step != 50])
    np.testing.assert_allclose(x, x[0] + (x[-1] - x[0]) * finite / 9000, atol=0.15)
    # Nine steps share a pixel, and the bad one shows.
    row = pixels(page, 0)
    assert np.flatnonzero(row[:, 1] < 60).tolist() == [len(row) * 50 // 10_000]


def test_the_charts_follow_the_map(show, large):
    page = show(large)
    chosen = lambda: texts(page, "#detail h4")[0].split(" ·")[0]
    page.fill("[name=filter]", "layers_7/")
    assert chosen() == f"{NAMES[21]} activation"
    page.select_option("[name=tensor]", "weight")
    assert chosen() == f"{NAMES[21]} weight"
    page.fill("[name=filter]", "")
    page.click(f"#heat-layers [title='{NAMES[250]}']")
    assert chosen() == f"{NAMES[250]} weight"
    assert texts(page, "#histograms .name")[0] == NAMES[250]
    assert page.locator("#heat-plot").bounding_box()["height"] >= 16 * len(NAMES)
    page.click(f"#harm button[title='{NAMES[298]}']")
    assert chosen() == f"{NAMES[298]} gradient"
    page.select_option("[name=stat]", "harm")
    page.select_option("[name=order]", "worst")
    assert page.get_attribute("#heat-layers div", "title") == NAMES[-1]
    page.fill("[name=filter]", "nothing")
    assert "No layer matches" in texts(page, "#heat-caption")[0] and not texts(page, "#detail h4")


def test_the_url_holds_the_view(show, tmp_path):
    page = show(
        [stated(0, {"cur_amax": 2, "sqnr_db": 30 + i}, name) for i, name in enumerate("ab")]
    )
    page.select_option("[name=stat]", "sqnr_db")
    page.click("#heat-layers [title=b]")
    page.click("#tensors th button:text('sqnr_db')")
    page.click("nav a:text('Table')")
    url = page.url
    (other := tmp_path / "other.html").write_text("elsewhere")
    page.goto(other.as_uri())
    for arrive in (page.go_back, page.reload):
        arrive()
        page.wait_for_selector("[data-ready]")
        assert (page.url, page.input_value("[name=stat]")) == (url, "sqnr_db")
        assert texts(page, "#readout") == ["b activation, sqnr_db at step 0: 31"]
        assert texts(page, "[aria-sort=ascending]") == ["sqnr_db"]
    page.goto(url.split("#")[0] + "#stat=unknown&order=x&from=y&layer=z&sort=w")
    page.wait_for_function("() => document.querySelector('[name=stat]').value === 'cur_amax'")
    assert texts(page, "#readout") == ["a activation, cur_amax at step 0: 2"]


def test_the_keyboard_alone_is_enough(show):
    page = show(
        [
            stated(step, {"mean": 100 * i + 10 * j + step}, layer, tensor)
            for step in range(3)
            for i, layer in enumerate("abc")
            for j, tensor in enumerate(("activation", "weight"))
        ]
    )

    def press(selector, *keys):
        for _ in range(40):
            if not page.evaluate("(s) => document.activeElement.matches(s)", selector):
                page.keyboard.press("Tab")
        for key in keys:
            page.keyboard.press(key)

    press("[name=tensor]", "ArrowDown")
    press("#heat", "ArrowDown", "ArrowLeft")
    assert texts(page, "#readout") == ["b weight, mean at step 1: 111"]
    press("#detail svg", "Home")
    assert texts(page, "#detail output") == ["step 0: 110"]
    press("#tensors th:last-child button", "Enter")
    assert texts(page, "#tensors td:last-child")[0] == "212"
    page.keyboard.press("Enter")
    assert texts(page, "#tensors td:last-child")[0] == "2"
    press("#tensors td button", "Enter")
    assert texts(page, "#readout") == ["a activation, mean at step 0: 0"]


@pytest.mark.parametrize("width", [1280, 390])
def test_long_names_can_be_told_apart_and_all_are_listed(show, large, width):
    page = show(large, width)
    is_cut = "(e) => e.scrollWidth > e.clientWidth || e.scrollHeight > e.clientHeight"
    for names in ("#heat-layers div", "#harm button"):
        assert sorted(texts(page, names)) == sorted(n.removeprefix("model/decoder/") for n in NAMES)
    for names in ("#heat-layers div", "#harm button", "#tensors td button"):
        assert not page.eval_on_selector_all(names, f"(all) => all.some({is_cut})")
        box = page.locator(names).first.bounding_box()
        assert box["x"] + box["width"] < width
    while page.is_visible("#histogram-more"):
        page.click("#histogram-more")
    assert sorted(texts(page, "#histograms .name")) == sorted(NAMES)


@pytest.mark.parametrize(("scheme", "is_dark"), [("light", False), ("dark", True)])
def test_only_a_finding_looks_alarming(show, scheme, is_dark):
    def records(last):
        for step in range(8):
            for i in range(5):
                amax = last if (i, step) == (3, 7) else 3 + i + step / 9
                stats = FINE | {"cur_amax": amax, "underflows%": 100 * (step == 0)}
                yield stated(step, stats, f"fc{i}", "gradient", "fp8_delayed_scaling:e5m2")

    is_warm = lambda page, row: (lambda rgb: rgb[:, 0] > rgb[:, 2])(pixels(page, row))
    healthy, faulty = (show(list(records(last)), scheme=scheme) for last in (7, 1e5))
    assert "No findings" in texts(healthy, "#findings")[0] and not texts(healthy, ".bad")
    assert "0 of 5" in texts(healthy, "#recipes td")
    assert not any(is_warm(healthy, row).any() for row in range(5))
    assert [round(8 * is_warm(faulty, row).mean()) for row in range(5)] == [0, 0, 0, 1, 0]
    colours = (
        "(e) => ['backgroundColor', 'color'].map((c) => getComputedStyle(e)[c].match(/\\d+/g))"
    )
    paper, ink = np.array(healthy.eval_on_selector("body", colours), int).mean(1)
    assert (paper < 40 and ink > 200) if is_dark else (paper > 200 and ink < 50)
    assert abs(pixels(healthy, 4)[:, :3].mean() - paper) < 50


def test_things_are_shown_as_they_are(show):
    default = "fp8_current_scaling:e4m3"
    page = show(
        [
            *course("cur_amax", [math.nan] * 2, {"underflows%": 0}, layer="all_nan"),
            *course("nvfp4_underflows%", [7, 7], layer="what_if", recipe=default, quantized=False),
            *course("underflows%", [1, 1], layer="bare", recipe=default, quantized=False),
            stated(0, {"underflows%": 1}, "changed", recipe="nvfp4:e2m1"),
            stated(1, {"underflows%": 2}, "changed"),
            *course("underflows%", [80, 80], layer="a`b"),
        ]
    )
    rows = [row.split("\t") for row in page.locator("#tensors tbody tr").all_inner_texts()]
    assert [(row[0].strip(), row[2], row[4]) for row in rows] == [
        ("all_nan", "mxfp8:e4m3", "NaN"),
        ("what_if", "none", ""),
        ("bare", f"none (what if {default})", "1"),
        ("changed", "nvfp4:e2m1, then mxfp8:e4m3 from step 1", "2"),
        ("a`b", "mxfp8:e4m3", "80"),
    ]
    page.select_option("[name=stat]", "underflows%")
    assert texts(page, "#heat-layers div") == ["all_nan", "bare", "changed", "a`b"]
    assert texts(page, ".finding code")[-1] == "fd.Quantize(None, layers='^a`b$')"


def test_a_name_is_never_markup(show):
    x = np.random.default_rng(0).uniform(0.6, 1, (2, 32))
    grown = lambda step: x * (1 + (np.arange(32) == 7) * 4.0**step)
    records = [described(grown(step), step, HOSTILE, rich=True) for step in range(6)]
    page = show([*records, stated(0, {"harm": math.inf, HOSTILE: 1}, HOSTILE, "gradient")])
    point_at(page, "#heat-plot", 0.99)
    assert texts(page, "#tip") == [f"{HOSTILE}\nstep 5: {x[:, 7].max() * 1025:,.7g}"]
    assert texts(page, "#histograms .name") == texts(page, "#harm button") == [HOSTILE]
    page.select_option("[name=stat]", HOSTILE)
    page.reload()
    page.wait_for_selector("[data-ready]")
    assert page.input_value("[name=stat]") == HOSTILE and page.title() == "fp8debug report"


def test_nan_inf_and_gaps_are_told_apart(show):
    values = {"nan": math.nan, "inf": math.inf, "zero": 0}
    records = [stated(0, {"cur_amax": x, "sqnr_db": x}, layer) for layer, x in values.items()]
    records += [described([[0.0]], None, "long" * 100, rich=True), stated(1, {"min": -1}, "gap")]
    page = show(records)
    for stat in texts(page, "[name=stat] option"):
        page.select_option("[name=stat]", stat)
    for name in page.locator("#tensors td button").all():
        name.click()
    page.click("#tensors th button:text('cur_amax')")
    assert texts(page, "#tensors td:nth-child(4)") == ["NaN", "Inf", "0", "0", ""]


@pytest.mark.parametrize("steps", [[2**53], [2**53 - 2, 2**53 - 1, 2**53], [2**31 + 1, 2**53 - 1]])
def test_large_steps_keep_their_value(show, steps):
    page = show([stated(step, {"cur_amax": 1}) for step in steps])
    assert f"step {steps[-1]}: 1" in page.inner_text("body")
    boxes = [tick.bounding_box() for tick in page.query_selector_all("#heat-steps span")]
    assert boxes and all(a["x"] + a["width"] <= b["x"] for a, b in itertools.pairwise(boxes))
