"""The page in headless Chromium, driven by a script that is appended to it."""

import html
import json
import math
import re
import shutil
import subprocess

import numpy as np
import pytest
from runs.made import HOSTILE, described, stated

import fp8debug as fd

pytestmark = pytest.mark.browser
WATCH = "<script>const errors = []; onerror = (message) => errors.push(message);</script>"
DRIVE = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const enter = (selector, value) => {
  $(selector).value = value;
  $(selector).dispatchEvent(new Event("input"));
};
const sortBy = (name) => all("#tensors th").find((th) => th.textContent === name).click();
const layers = () => all("#tensors tbody tr").map((row) => row.cells[0].textContent);
const seen = {};
try { %s } catch (error) { errors.push(error.stack); }
const isLost = (e) => [...e.attributes].some((a) => /NaN|Infinity/.test(a.value));
const output = document.createElement("output");
output.textContent = JSON.stringify({
  ...seen, errors, broken: all("svg *").filter(isLost).map((e) => e.outerHTML),
  images: all("img").length, spill: document.documentElement.scrollWidth - innerWidth,
});
document.body.replaceChildren(output);
</script>"""


def drive(tmp_path, records, script):
    browser = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    assert browser, "This test needs chromium or google-chrome on the PATH."
    page = tmp_path / "report.html"
    fd.write_report(records, page)
    page.write_text(page.read_text().replace("<body>", f"<body>{WATCH}") + DRIVE % script)
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    options = ["--headless", "--no-sandbox", "--window-size=1240,900", *offline]
    command = [browser, *options, f"--user-data-dir={tmp_path / 'p'}", "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True).stdout
    seen = json.loads(html.unescape(re.search("<output>(.*)</output>", dom, re.DOTALL)[1]))
    assert (seen["errors"], seen["broken"], seen["images"]) == ([], [], 0)
    assert seen["spill"] <= 0
    return seen


@pytest.mark.parametrize("depth", [5, 500])
def test_the_page_draws_sorts_and_filters(tmp_path, depth):
    x = np.random.default_rng(0).uniform(0.6, 1, (2, 32))
    names = [HOSTILE if i == 3 else f"block{i}/mlp" for i in range(depth)]
    records = [
        described(
            x * (1 + (np.arange(32) == 7) * 4.0**step * (name == HOSTILE)), step, name, rich=True
        )
        for step in range(6)
        for name in names
    ]
    script = """
      const canvas = $("#heat canvas"), box = canvas.getBoundingClientRect();
      const light = (x, y) => canvas.getContext("2d").getImageData(x, y, 1, 1).data[1];
      seen.map = [canvas.width, canvas.height, light(5, 3) < 50, light(5, 2) > 200];
      const at = (row) =>
        ({ clientX: box.right - 2, clientY: box.top + box.height * (row + 0.99) / canvas.height });
      canvas.dispatchEvent(new MouseEvent("mousemove", at(3)));
      seen.tip = $("#tip").textContent;
      canvas.dispatchEvent(new MouseEvent("click", at(1)));
      seen.detail = $("#detail .name").textContent;
      enter("#map-order", "worst");
      seen.worst = $("#heat-layers div").textContent;
      seen.charts = [all(".finding svg").length, all("#histograms svg").length];
      sortBy("cur_amax");
      seen.largest = layers()[0];
      sortBy("cur_amax");
      seen.smallest = layers()[0];
      enter("#table-filter", "block4/ activation");
      seen.filtered = layers();
      for (const filter of ["#map-filter", "#histogram-filter"]) enter(filter, "nothing");
      seen.empty = $("#heat-caption").textContent;
    """
    seen = drive(tmp_path, records, script)
    assert seen["map"] == [6, depth, True, True]
    assert seen["tip"] == f"{HOSTILE}\nstep 5: {x[:, 7].max() * 1025:.3g}"
    assert (seen["worst"], seen["largest"]) == (HOSTILE, HOSTILE)
    assert (seen["detail"], seen["smallest"]) == ("block1/mlp", "block0/mlp")
    assert (seen["charts"], seen["filtered"]) == ([1, min(depth, 6)], ["block4/mlp"])
    assert "No layer matches" in seen["empty"]


def test_nan_inf_and_gaps_are_told_apart(tmp_path):
    values = {"nan": math.nan, "inf": math.inf, "zero": 0}
    records = [stated(0, {"cur_amax": x, "sqnr_db": x}, layer) for layer, x in values.items()]
    records += [described([[0.0]], None, "long" * 100, rich=True), stated(1, {"min": -1}, "gap")]
    script = """
      for (const option of all("#map-stat option")) enter("#map-stat", option.value);
      for (const row of all("#tensors tbody tr")) row.click();
      sortBy("cur_amax");
      seen.cells = all("#tensors tbody tr").map((row) => row.cells[3].textContent);
    """
    assert drive(tmp_path, records, script)["cells"] == ["NaN", "Inf", "0", "0", ""]
