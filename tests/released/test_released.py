"""What a release offered keeps working: its manual's code and its stored files.

`0.1.0` is commit 43f3c26. A page holds the `python` blocks of one page of that release's docs.
"""

import functools
import pathlib
import pickle
import shutil

import numpy as np
import pytest
import test_manual
from released import stored

import fp8debug as fd
from fp8debug import testing

RELEASES = sorted(path.parent for path in pathlib.Path(__file__).parent.glob("*/pages"))
PAGES = [page for release in RELEASES for page in sorted(release.glob("pages/*.py"))]
records = functools.cache(stored.records)


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def files(request):
    return request.param / "files"


def marked(page):
    mark = pytest.mark.network if page.stem == "tutorial" else pytest.mark.manual
    return pytest.param(page, marks=mark, id=f"{page.parents[1].name}-{page.stem}")


@pytest.mark.parametrize("page", [marked(page) for page in PAGES])
def test_the_manuals_code_runs(page, tmp_path):
    todays = map(test_manual.script, test_manual.PAGES)
    earlier = (other.read_text() for other in PAGES[: PAGES.index(page)])
    if page.read_text() in (*todays, *earlier):
        pytest.skip("The same code runs as a page of today's docs, or of an earlier release.")
    if "from tokenizers" in page.read_text():  # transformers holds it back, so CI runs this apart.
        pytest.importorskip("tokenizers", "1")
    (tmp_path / "examples").symlink_to(test_manual.ROOT / "examples")
    shutil.copy(page, tmp_path / "page.py")  # Under its own name, yaml.py would hide a module.
    test_manual.run(tmp_path, "page.py")


def test_a_run_opens_whole(files):
    run = fd.load_run(files / "run")
    again = [record for step in stored.STEPS for record in records(step)]
    assert len(run) == len(again) == 3 * 4 * 3
    comparison = fd.diff_runs(run, again)
    assert (comparison.compared, comparison.differing) == (len(again), 0)
    head = next(r for r in run if (r.layer, r.tensor) == ("head", "weight"))
    assert head.stats["cur_amax"] == np.abs(stored.arguments()[0]["head"]).max()


def test_a_baseline_still_holds(files):
    testing.assert_no_drift(records(0), files / "baseline.json")
    with pytest.raises(AssertionError):
        testing.assert_no_drift(records(10), files / "baseline.json")


def test_a_plan_and_its_yaml_quantize_the_same_layers(files):
    plan = fd.load_plan(files / "plan.json")
    wanted = {"blocks@0": "mxfp8", "blocks@1": "nvfp4", "head": "mxfp8", "head#1": None}
    assert plan.recipes == wanted
    for config in (plan.config, fd.load_config(files / "plan.yaml")):
        loss, _ = fd.collect(stored.loss, config)(*stored.arguments())
        assert loss == pytest.approx(plan.loss + plan.loss_increase, rel=1e-5)


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda release: release.name)
def test_a_plan_keeps_what_its_remedies_fitted(release):
    plan = fd.load_plan(release / "files" / "plan.safetensors")
    layers = "blocks@0", "blocks@1", "head", "head#1"
    assert plan.recipes == dict.fromkeys(layers, "nvfp4_serving")
    assert plan.remedies == dict.fromkeys(layers, stored.REMEDIES)
    loss, _ = fd.collect(stored.loss, plan.config)(*stored.arguments())
    increase = loss - stored.loss(*stored.arguments())
    assert increase == pytest.approx(plan.validation_loss_increase, rel=1e-3)


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda release: release.name)
def test_a_pickled_quantized_array_opens(release):
    loaded = pickle.loads((release / "files" / "quantized.pickle").read_bytes())
    for name, fresh in stored.quantized_arrays(narrow_range=True).items():
        np.testing.assert_array_equal(loaded[name].dequantize(), fresh.dequantize(), name)
        np.testing.assert_array_equal(loaded[name].scale_inv, fresh.scale_inv, name)


def test_a_dump_opens(files):
    (path,) = files.glob("tensor_dumps/**/*.safetensors")
    dump, head = fd.load_dump(path), stored.arguments()[0]["head"]
    assert (dump.layer, dump.tensor, dump.step) == ("head", "weight", 3)
    np.testing.assert_array_equal(dump.high_precision, head)
    np.testing.assert_allclose(dump.rowwise.dequantize(), head, atol=np.abs(head).max() / 16)


def test_a_guards_inputs_open(files):
    (path,) = files.glob("inputs/*")
    params, x = stored.arguments()
    loaded = fd.load_inputs(path, like=fd.random_inputs((params, x, 1.0)))
    np.testing.assert_array_equal(loaded[0]["blocks"], params["blocks"])
    np.testing.assert_array_equal(loaded[1], x)
    assert loaded[2] == 0
