"""The pages as a user sees them, in Chromium and in Firefox."""

import dataclasses
import itertools
import math

import browsers
import jax.numpy as jnp
import numpy as np
import pytest
from runs.made import HOSTILE, course, described, stated

import fp8debug as fd
from fp8debug.numerics.partials import Partial
from fp8debug.pages.pictures import Bar, Bars, Dot, Line, Lines
from fp8debug.pages.writer import write_page
from fp8debug.runs.rows import Builder
from fp8debug.runs.run import Run

pytestmark = pytest.mark.browser
KINDS = ("self_attn/q_proj", "self_attn/k_proj", "mlp/up_proj")
NAMES = [f"model/decoder/layers_{i}/{kind}" for i in range(100) for kind in KINDS]
FINE = {"underflows%": 0, "overflows%": 0, "sqnr_db": 31}
STATS = ["cur_amax", "std", *(f"my{i}" for i in range(34))]  # as many as 12 of three tensors


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    with browsers.launched(request.param) as page:
        yield page


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, or the report of some records. At the end, it must have no flaw."""
    numbers = itertools.count()

    def show(source, width=1280):
        if isinstance(source, list):
            fd.write_report(source, source := tmp_path / f"{next(numbers)}.html")
        return browser.open(source.as_uri(), width)

    yield show
    browser.open("about:blank")


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """300 layers with long names, histograms and harm."""
    records = [stated(step, {"cur_amax": 9, "std": 1}, name) for step in (0, 1) for name in NAMES]
    for i, name in enumerate(NAMES):
        records += [described([[1.0, 2.0]], 0, name, "weight", rich=True)]
        records += [stated(0, {"harm": i, "cur_amax": 1}, name, "gradient")]
    fd.write_report(records, path := tmp_path_factory.mktemp("large") / "report.html")
    return path


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    """300 layers and 200 steps of noisy statistics, and their values."""
    values = np.random.default_rng(0).uniform(8, 16, (200, len(NAMES), len(STATS))).astype("f4")
    values[150, 46, 0] = 1_234_567
    builder = Builder()  # Making 60,000 records would take longer than the rest of the test.
    _, _, layout, count, *_ = builder.encoded(stated(0, dict.fromkeys(STATS, 0)))
    for step, layers in enumerate(values):
        for name, stats in zip(NAMES, layers.tolist(), strict=True):
            builder.add((10 * step, (name, "activation"), layout, count, stats, ()))
    fd.write_report(Run(builder.merged()), path := tmp_path_factory.mktemp("dense") / "r.html")
    return path, values


def chosen(page):
    return page.texts("#readout")[0]


def heat(page, row=0, rows=1):
    """The colours along a row of the heat map, clear of the frame around the chosen cell."""
    image = page.pixels("#heat-plot")
    return image[int((row + 0.5) * len(image) / rows)]


def is_magenta(rgb):
    return (rgb[..., 0] > 180) & (rgb[..., 1] < 80) & (rgb[..., 2] > 180)


def test_any_step_of_many_statistics_is_read_exactly(show, dense):
    path, values = dense
    page = show(path)
    page.fill("filter", "_15/self_attn/q")
    for step in 100, 101:
        page.point_at("#heat-plot", (step + 0.5) / 200)
        assert page.texts("#tip") == [f"{NAMES[45]}\nstep {10 * step}: {values[step, 45, 0]:.7g}"]
    page.fill("filter", "_15/self_attn/k")
    page.fill("from", "1490")
    page.fill("to", "1510")
    page.point_at("#detail svg", 0.6)
    assert page.texts("#detail output") == [
        f"step 1500: {x:,.7g}" for x in values[150, 46].tolist()
    ]
    page.fill("table", "_15/self_attn/k")
    assert "1,234,567" in page.texts("#tensors td")


def test_a_thinned_run_names_the_step_of_each_value(show, monkeypatch):
    monkeypatch.setattr("fp8debug.report.limits.MAX_COLUMNS", 2)
    page = show(course("std", [1, 2, 3, 4, 9, 5], {"nan_count": 0}))
    assert page.texts("#detail output") == ["step 4: 9, the highest of step 3 to step 5"]
    assert "highest of 3 logged steps" in page.texts("#heat-caption")[0]


@pytest.mark.parametrize("bad", [50, 98, 99, 3000])
def test_time_is_to_scale_and_a_nan_marks_its_own_step(show, bad):
    steps = [*range(100), *range(1000, 10_000, 1000)]
    page = show([stated(s, {"std": math.nan if s == bad else s, "nan_count": 0}) for s in steps])
    marked = is_magenta(row := heat(page))
    assert 2 <= marked.sum() <= 4 and abs(marked.argmax() - len(row) * bad / 10_000) <= 2
    page.point_at("#heat-plot", 0.55)
    assert page.texts("#tip") == ["fc1\nstep 5000: 5,000"]
    [path] = page.each("#detail .course", "e.getAttribute('d')")
    x = [float(point.split()[0]) for point in path.replace("M", "L").split("L")[1:]]
    finite = np.array([step for step in steps if step != bad])
    np.testing.assert_allclose(x, x[0] + (x[-1] - x[0]) * finite / 9000, atol=0.15)


def test_the_charts_follow_the_map(show, large):
    page = show(large)
    title = lambda: page.texts("#detail h4")[0].split(" ·")[0]
    page.fill("filter", "_7/")
    assert title() == f"{NAMES[21]} activation"
    page.select("tensor", "weight")
    assert title() == f"{NAMES[21]} weight"
    page.fill("filter", "")
    page.click(f"#heat-layers [title='{NAMES[250]}']")
    assert title() == f"{NAMES[250]} weight"
    assert page.texts("#histograms .name")[0] == NAMES[250]
    assert page.boxes("#heat-plot")[0]["height"] >= 16 * len(NAMES)
    page.click(f"#harm button[title='{NAMES[298]}']")
    assert chosen(page) == f"{NAMES[298]} gradient, harm at step 0: 298"
    page.select("order", "worst")
    assert page.each("#heat-layers div", "e.title")[0] == NAMES[-1]
    page.fill("filter", "no")
    assert "No layer matches" in page.texts("#heat-caption")[0] and not page.texts("#detail h4")


def test_the_url_holds_the_view_and_back_returns_to_the_one_before(show):
    stats = lambda i, step: {"cur_amax": 2, "sqnr_db": 30 + i + step / 10}
    page = show([stated(s, stats(i, s), f"l{i}") for s in range(5) for i in range(40)])
    first = chosen(page)
    page.select("stat", "sqnr_db")
    page.click("#heat-layers div", "l1")
    page.click("#detail svg", across=0.57)
    page.point_at("#detail svg", 0.2)  # Only to look, which chooses nothing.
    page.point_at("#readout")
    picked = chosen(page)
    assert picked == "l1 activation, sqnr_db at step 2: 31.2"
    on_map = page.driver.current_url
    page.click("nav a", "Table")
    on_table = page.driver.current_url
    page.click("#tensors th button", "sqnr_db")
    page.click("#tensors td button", "l30")
    assert chosen(page) == "l30 activation, sqnr_db at step 0: 60" and page.is_seen("#readout")

    def back(until):
        page.driver.back()
        page.wait(until)

    back(lambda: chosen(page) == picked)
    assert page.is_seen(page.find("#tensors td button", "l30"))
    back(lambda: not page.all("[aria-sort=ascending]"))
    back(lambda: page.is_seen("#map h2"))
    back(lambda: chosen(page) == "l1 activation, sqnr_db at step 4: 31.4")
    back(lambda: chosen(page).startswith("l0 activation, sqnr_db"))
    back(lambda: chosen(page) == first)
    for url, section, other in (on_map, "#map", "#table"), (on_table, "#table", "#map"):
        page.open(url)
        assert chosen(page) == picked
        assert page.is_seen(f"{section} h2") and not page.is_seen(f"{other} h2")
    page.open(on_map.split("#")[0] + "#stat=unknown&order=x&from=y&layer=z&sort=w&step=v&section=u")
    assert chosen(page) == first


@pytest.mark.parametrize("width", [1280, 390])
def test_a_name_in_a_finding_opens_its_statistic_at_its_step(show, width):
    lost = lambda step, since: {"underflows%": 60 + step if step >= since else 0}
    records = [stated(step, {"cur_amax": 1}, layer) for step in range(12) for layer in "abc"]
    records += [stated(s, lost(s, 4), "b", "weight") for s in range(0, 10, 2)]
    records += [stated(s, lost(s, 3), "c", "weight") for s in range(0, 7, 3)]
    records += [stated(s, {"nan_count": s == 7}, "a", "gradient") for s in range(9)]
    page = show(records, width)
    page.fill("from", "10")
    page.click("#findings summary")
    for name, shown in [
        ("b", "b weight, underflows% at step 4: 64"),
        ("a", "a gradient, nan_count at step 7: 1"),
        ("c", "c weight, underflows% at step 3: 63"),
    ]:
        page.click(".finding button", name)
        assert chosen(page) == shown and page.is_seen("#detail output")
        assert shown.endswith(f"{page.texts('#detail b')[1]} at {page.texts('#detail output')[0]}")


def test_the_worst_layer_is_by_harm_or_error_and_recipes_share_a_scale(show):
    layers = {"flushed": (2, 31, 1), "noisy": (0, 26, 2), "harmful": (1, 30, 8)}
    records = []
    for layer, (lost, sqnr, harm) in layers.items():
        own = {"underflows%": lost, "sqnr_db": sqnr, "harm": harm}
        what_if = {"nvfp4_underflows%": lost, "nvfp4_sqnr_db": sqnr - 10, "mxfp4_harm": 4 * harm}
        records.append(stated(0, own | what_if, layer, "gradient"))
    page = show(records)
    assert page.texts("#recipes td.name") == ["harmfulby harm", "noisyby nvfp4_sqnr_db"]
    widths = np.array([box["width"] for box in page.boxes("#harm .bar i")])
    np.testing.assert_allclose(widths, np.array([8, 2, 1, 32, 8, 4]) * widths.max() / 32, atol=1)
    page.click("#recipes button", "noisy")
    assert chosen(page) == "noisy gradient, nvfp4_sqnr_db at step 0: 16"


def test_a_filter_matches_names_alone_and_exactly_in_quotes(show):
    names = ["fp8", "fc1", "fc10", "weight"]
    page = show([stated(0, {"cur_amax": 1}, n, t) for n in names for t in ("activation", "weight")])
    for text, found in {"fp8": ["fp8"], "weight": ["weight"], "fc1": ["fc1", "fc10"]}.items():
        page.fill("table", text)
        assert page.texts("#tensors td.name")[::2] == found
    page.fill("table", '"fc1"')
    page.select("table-tensor", "weight")
    assert page.texts("#tensors td")[:2] == ["fc1", "weight"] and len(page.all("#tensors tr")) == 2
    page.fill("filter", '"fc1"')
    assert page.texts("#heat-layers div") == ["fc1"]


@pytest.mark.parametrize("has_ratio", [True, False])
def test_top_channel_is_ranked_by_its_ratio(show, has_ratio):
    def record(step, layer, channel, ratio):
        channels = (np.where(np.arange(64) == channel, ratio, 1.0),)
        partials = {n: Partial(n, channels) for n in ["top_channel", "top_channel_ratio"]}
        partials = dict(list(partials.items())[: 1 + has_ratio])
        plain = stated(step, {"cur_amax": 1}, layer)
        return dataclasses.replace(plain, partials=plain.partials | partials)

    rows = [(0, "a", 60, 2), (1, "a", 61, 1.5), (0, "b", 3, 50), (1, "b", 40, 3), (0, "c", 20, 9)]
    page = show([record(*row) for row in rows])
    page.click("#tensors th button", "top_channel")
    assert page.texts("#tensors td.name") == ["b", "c", "a"]
    assert page.texts("#tensors td:nth-child(5)") == ["3", "20", "60"]
    page.select("stat", "top_channel")
    page.select("order", "worst")
    assert page.texts("#heat-layers div") == ["b", "c", "a"]
    darkness = [-heat(page, row, 3)[50].sum() for row in range(3)]
    assert darkness == sorted(darkness, reverse=True)


def test_on_a_phone_names_stay_in_view_and_a_tooltip_closes(show):
    page = show([stated(s, dict.fromkeys(STATS[:9], 1) | FINE, NAMES[0]) for s in range(4)], 390)
    for table, name in ("#tensors", "td button"), ("#recipes", "td.recipe span"):
        page.reveal(f"{table} {name}")
        scroll = (
            "const e = arguments[0].closest('.scroll'); e.scrollLeft = 1e4; return e.scrollLeft"
        )
        assert page.run(scroll, page.find(f"{table} td")) > 100
        assert page.is_seen(f"{table} {name}")
    assert page.reveal("#tensors td:last-child") and page.is_seen("#tensors td:last-child")
    page.tap("#heat-plot", 0.3)
    assert page.texts("#tip") == [f"{NAMES[0]}\nstep 1: 1"]
    page.tap("#heat-plot", 0.6)
    assert page.texts("#tip") == [f"{NAMES[0]}\nstep 2: 1"]
    page.tap("#heat-caption", scroll=False)
    assert page.texts("#tip") == [None]
    page.tap("#detail svg", 0.99)
    page.tap("#heat-caption", scroll=False)
    assert page.texts("#tip") == [None] and chosen(page).endswith("step 3: 1")


def test_a_nearly_constant_series_is_a_flat_line(show):
    page = show(course("sqnr_db", [31.5 + 4e-6 * (step % 2) for step in range(20)]))
    page.point_at("#readout")
    image = page.pixels("#detail svg")
    assert 1 <= (image[..., 2] - image[..., 0] > 90).any(axis=1).sum() <= 4
    labels = page.texts("#detail svg text")[:3]
    assert len(set(labels)) == 3 and labels[1] == "31.5"


@pytest.mark.parametrize("width", [1280, 390])
@pytest.mark.parametrize(
    "steps",
    [range(0, 1_300_000, 100_000), [2**53], [2**53 - 2, 2**53 - 1, 2**53], [2**31, 2**53 - 1]],
)
def test_large_steps_keep_their_value_and_whole_labels(show, steps, width):
    page = show([stated(step, {"cur_amax": 1_234_567}) for step in steps], width)
    assert chosen(page).endswith(f"step {steps[-1]}: 1,234,567")
    for labels, frame in ("#heat-steps span", "#map .card"), ("#detail svg text", "#detail svg"):
        boxes, [frame] = page.boxes(labels), page.boxes(frame)
        assert boxes and all(  # Firefox pads the box of a text.
            frame["x"] - 4 <= b["x"] < b["right"] <= frame["right"] + 4 for b in boxes
        )
        along = [box for box in boxes if abs(box["y"] - boxes[-1]["y"]) < 1]
        assert all(a["right"] <= b["x"] for a, b in itertools.pairwise(along))
    page.fill("to", str(steps[-1]))
    assert page.each("[name=to]", "e.scrollWidth <= e.clientWidth") == [True]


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
            if page.run("return document.activeElement.matches(arguments[0])", selector):
                return page.press(*keys)
            page.press("TAB")

    press("[name=tensor]", "ARROW_DOWN")
    press("#heat", "ARROW_DOWN", "ARROW_LEFT")
    assert chosen(page) == "b weight, mean at step 1: 111"
    press("#detail svg", "HOME")
    assert page.texts("#detail output") == ["step 0: 110"]
    press("#tensors th:last-child button", "ENTER")
    assert page.texts("#tensors td:last-child")[0] == "212"
    page.press("ENTER")
    assert page.texts("#tensors td:last-child")[0] == "2"
    press("#tensors td button", "ENTER")
    assert chosen(page) == "a activation, mean at step 2: 2"


@pytest.mark.parametrize("width", [1280, 390])
def test_long_names_can_be_told_apart_and_all_are_listed(show, large, width):
    page = show(large, width)
    for names in ("#heat-layers div", "#harm button"):
        assert sorted(page.texts(names)) == sorted(n.removeprefix("model/decoder/") for n in NAMES)
    for names in ("#heat-layers div", "#harm button", "#tensors td button"):
        assert not any(
            page.each(names, "e.scrollWidth > e.clientWidth || e.scrollHeight > e.clientHeight")
        )
        assert page.boxes(names)[0]["right"] < width
    for _ in range(3):
        page.click("#histogram-more")
    assert sorted(page.texts("#histograms .name")) == sorted(NAMES)
    assert page.texts("#histogram-more") == [None]


def assert_only_a_finding_looks_alarming(page, folder, is_dark):
    def show(last):
        def records():
            for step, i in itertools.product(range(8), range(5)):
                amax = last if (i, step) == (3, 7) else 3 + i + step / 9
                stats = FINE | {"cur_amax": amax, "underflows%": 100 * (step == 0)}
                yield stated(step, stats, f"fc{i}", "gradient", "fp8_delayed_scaling:e5m2")

        fd.write_report(records(), path := folder / f"{last}.html")
        page.open(path.as_uri())
        image = page.pixels("#heat-plot")
        cells = image[
            len(image) // 10 :: len(image) // 5, image.shape[1] // 16 :: image.shape[1] // 8
        ]
        return cells, (cells[..., 0] > cells[..., 2]).sum(axis=1).tolist()

    cells, warm = show(7)
    assert "No findings" in page.texts("#findings")[0] and not page.all(".bad")
    assert "0 of 5" in page.texts("#recipes td") and warm == [0] * 5
    heading = page.pixels("#map h2").mean(axis=2)
    paper, ink = np.median(heading), heading.max() if is_dark else heading.min()
    assert (paper < 40 and ink > 200) if is_dark else (paper > 200 and ink < 50)
    assert abs(cells[4].mean() - paper) < 50
    assert show(100_000)[1] == [0, 0, 0, 1, 0]
    page.open("about:blank")


def test_only_a_finding_looks_alarming(browser, tmp_path):
    assert_only_a_finding_looks_alarming(browser, tmp_path, is_dark=False)


def test_the_same_holds_in_the_dark(browser, tmp_path):
    name = "firefox" if browser.driver.name == "firefox" else "chromium"
    with browsers.launched(name, is_dark=True) as page:
        assert_only_a_finding_looks_alarming(page, tmp_path, is_dark=True)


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
    columns = (page.texts(f"#tensors td:nth-child({n})") for n in (1, 3, 5))
    assert list(zip(*columns, strict=True)) == [
        ("all_nan", "mxfp8:e4m3", "NaN"),
        ("what_if", "none", ""),
        ("bare", f"none (what if {default})", "1"),
        ("changed", "nvfp4:e2m1, then mxfp8:e4m3 from step 1", "2"),
        ("a`b", "mxfp8:e4m3", "80"),
    ]
    page.select("stat", "underflows%")
    assert page.texts("#heat-layers div") == ["all_nan", "bare", "changed", "a`b"]
    page = show(course("gradient_error", [0.5] * 2, {"gradient_error%": 100}, layer="a`b"))
    assert "fd.Quantize(None, layers='^a`b$')" in page.texts(".finding code")


def test_a_name_is_never_markup(show):
    x = np.random.default_rng(0).uniform(0.6, 1, (2, 32))
    grown = lambda step: x * (1 + (np.arange(32) == 7) * 4.0**step)
    records = [described(grown(step), step, HOSTILE, rich=True) for step in range(6)]
    page = show([*records, stated(0, {"harm": math.inf, HOSTILE: 1}, HOSTILE, "gradient")])
    page.point_at("#heat-plot", 0.99)
    assert page.texts("#tip") == [f"{HOSTILE}\nstep 5: {x[:, 7].max() * 1025:,.7g}"]
    assert page.texts("#histograms .name") == page.texts("#harm button") == [HOSTILE]
    page.select("stat", HOSTILE)
    page.driver.refresh()
    assert page.ready().value("stat") == HOSTILE and page.driver.title == "fp8debug report"


def test_nan_inf_and_gaps_are_told_apart(show):
    values = {"nan": math.nan, "inf": math.inf, "zero": 0}
    records = [stated(0, {"cur_amax": x, "sqnr_db": x}, layer) for layer, x in values.items()]
    records += [described([[0.0]], None, "long" * 100, rich=True), stated(1, {"min": -1}, "gap")]
    page = show(records)
    for stat in page.each("[name=stat] option", "e.value"):
        page.select("stat", stat)
    for name in page.all("#tensors td button"):
        page.click(name)
        assert "not logged" not in chosen(page)
    page.click("#tensors th button", "cur_amax")
    assert page.texts("#tensors td:nth-child(4)") == ["NaN", "Inf", "0", "0", ""]


@pytest.fixture(scope="session")
def diagnosed(tmp_path_factory):
    params = {name: np.ones(8, jnp.bfloat16) for name in [*NAMES[:8], HOSTILE]}
    findings = fd.diagnose(lambda params: {name: w - 1e-3 for name, w in params.items()}, params)
    findings.write(path := tmp_path_factory.mktemp("diagnosed") / "findings.html")
    return path


@pytest.mark.parametrize("width", [1280, 390])
def test_the_page_of_diagnose_has_a_picture_and_every_place(show, diagnosed, width):
    page = show(diagnosed, width)
    assert page.is_seen(".verdict") and page.texts(".track span")[0] == "100%"
    assert page.texts("article code")[0].startswith("findings = fd.diagnose(lambda params: {")
    page.click("summary", "All 9 places", across=0.1)
    places = " ".join(page.texts("details td.name"))
    assert all(name in places for name in NAMES[:8]) and "</script><img" in places
    assert page.is_seen(page.reveal("details tr:last-child td.name"))


@pytest.mark.parametrize("width", [1280, 390])
def test_a_picture_draws_its_values_to_scale(show, tmp_path, width):
    bars = [Bar(HOSTILE, (1e-4, None)), Bar("b", (1e-2, 1), True), Bar("c", (math.nan, 0))]
    picture = Bars("Error", tuple(bars), ("x", HOSTILE), is_log=True, is_percent=True)
    write_page(tmp_path / "bars.html", HOSTILE, HOSTILE, [HOSTILE], picture)
    page = show(tmp_path / "bars.html", width)
    small, middle, large, broken, zero = (box["width"] for box in page.boxes(".track i"))
    assert middle - small == pytest.approx(large - middle, abs=1) and zero == 1 < small < middle
    assert page.texts(".track span") == ["0.01%", "1%", "100%", "NaN", "0%"] and broken == large
    assert is_magenta(page.pixels(page.all(".track i")[3])).mean() > 0.7

    line = Line(HOSTILE, (Dot(0, 1), Dot(1, 10), Dot(4, 100)))
    picture = Lines("Loss", (line,), (Dot(1, 10, "chosen"),), is_log_y=True)
    write_page(tmp_path / "lines.html", "plan", "It fits.", (), picture)
    page = show(tmp_path / "lines.html", width)
    *dots, ring = (
        (b["x"] + b["width"] / 2, b["y"] + b["height"] / 2) for b in page.boxes("circle")
    )
    (x0, y0), (x1, y1), (x2, y2) = dots
    assert (x2 - x0, y0 - y2, *ring) == pytest.approx((4 * (x1 - x0), 2 * (y0 - y1), x1, y1), abs=1)
    assert y2 < y0 and "1 chosen: 10 at 1" in page.texts("figure p")
    assert all(box["x"] >= 0 and box["right"] <= width for box in page.boxes("svg text"))
