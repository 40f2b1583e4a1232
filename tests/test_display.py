"""Every result reads the same in a notebook as in a terminal, and a layer's name stays text."""

import functools
import html
import re
from xml.etree import ElementTree

import jax.numpy as jnp
import pytest
from reference import normal

import fp8debug as fd

LAYER = "<img src=x>&amp;\x1b[31m"
PARAMS = {name: normal(i, 32, 32) for i, name in enumerate([LAYER, "b", "c"])}
X = normal(3, 32, 32)


def loss(params, x):
    return jnp.mean((x @ params[LAYER] @ params["b"] @ params["c"]) ** 2)


def records(x):
    return fd.collect(loss, fd.Watch(["cur_amax"]))(PARAMS, x, step=0)[1].records()


RESULTS = {
    "sites": lambda: fd.sites(loss, PARAMS, X),
    "origin": lambda: fd.find_nonfinite(loss, PARAMS, X * 5e37),
    "trace": lambda: fd.trace_ops(loss, PARAMS, X),
    "range": lambda: fd.check_range(loss, PARAMS, X),
    "sensitivity": lambda: fd.sensitivity(loss, PARAMS, X, recipes=["mxfp8"]),
    "plan": functools.cache(
        lambda: fd.plan(loss, PARAMS, X, max_loss_increase=1e9, pin={"<img.*": None})
    ),
    "diff": lambda: fd.diff_runs(records(X), records(2 * X)),
}


@pytest.mark.filterwarnings("ignore")
def test_a_plans_page_marks_the_plan_on_its_trade_off_and_lists_every_layer(tmp_path):
    (plan := RESULTS["plan"]()).write(tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text()
    text = html.unescape(re.sub("<[^>]*>", " ", page))
    assert repr(plan).splitlines()[0] in text and "<img" not in page and "<script" not in page
    assert f"this plan: {plan.loss_increase:.3g} at {plan.bits:.4g}" in text
    assert page.count("<circle") == len(plan.curve) + 1
    assert text.split("Every layer:")[1].split()[-4:] == ["b", "nvfp4", "c", "nvfp4"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", RESULTS)
def test_the_html_has_the_words_of_the_text_and_no_tag_of_the_users(name):
    result = RESULTS[name]()
    page = ElementTree.fromstring(result._repr_html_())
    assert " ".join(page.itertext()).split() == repr(result).split()
    assert r"<img src=x>&amp;\x1b[31m" in repr(result)
    assert {node.tag for node in page.iter()} <= {
        "div",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
