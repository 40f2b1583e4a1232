"""What a release offered keeps working: its manual's code and its stored files."""

import pathlib
import shutil
import subprocess
import sys

import numpy as np
import pytest
from released import stored

import fp8debug as fd
from fp8debug import testing

RELEASES = sorted(path.parent for path in pathlib.Path(__file__).parent.glob("*/pages"))
PAGES = [page for release in RELEASES for page in sorted(release.glob("pages/*.py"))]


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def files(request):
    return request.param / "files"


@pytest.mark.manual
@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parents[1].name}-{page.stem}")
def test_the_manuals_code_runs(page, tmp_path):
    shutil.copy(page, tmp_path / "page.py")  # Under its own name, yaml.py would hide a module.
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("folder", ["run", "run-version-2"])
def test_a_run_opens_whole(files, folder):
    run = fd.load_run(files / folder)
    again = [record for step in stored.STEPS for record in stored.records(step)]
    assert len(run) == len(again) == 3 * 4 * 3
    comparison = fd.diff_runs(run, again)
    assert (comparison.compared, comparison.differing) == (len(again), 0)
    head = next(r for r in run if (r.layer, r.tensor) == ("head", "weight"))
    assert head.stats["cur_amax"] == np.abs(stored.arguments()[0]["head"]).max()


def test_a_baseline_still_holds(files):
    testing.assert_no_drift(stored.records(0), files / "baseline.json")
    with pytest.raises(AssertionError):
        testing.assert_no_drift(stored.records(10), files / "baseline.json")


def test_a_plan_and_its_yaml_quantize_the_same_layers(files):
    plan = fd.load_plan(files / "plan.json")
    wanted = {"blocks@0": "mxfp8", "blocks@1": "nvfp4", "head": "mxfp8", "head#1": None}
    assert plan.recipes == wanted
    for config in (plan.config, fd.load_config(files / "plan.yaml")):
        loss, _ = fd.collect(stored.loss, config)(*stored.arguments())
        assert loss == pytest.approx(plan.loss + plan.loss_increase, rel=1e-5)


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
