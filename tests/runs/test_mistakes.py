"""A new user's slips get an error that says what to do instead."""

import pytest
from runs.made import course

import fp8debug as fd
from fp8debug.cli import main

RECORDS = course("cur_amax", [1, 2])
TAKERS = {
    "RunWriter": lambda given: fd.RunWriter("run")(given),
    "MetricWriter": lambda given: fd.MetricWriter(print)(given),
    "Tee": lambda given: fd.Tee(print)(given),
    "prefixed": lambda given: fd.prefixed("teacher", print)(given),
    "merge": fd.merge,
    "flatten": fd.flatten,
    "write_report": lambda given: fd.write_report(given, "report.html"),
    "diff_runs": lambda given: fd.diff_runs(RECORDS, given),
}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", TAKERS)
def test_what_is_not_records(name):
    with pytest.raises(TypeError, match=r"Pass fd.load_run\('run'\)"):
        TAKERS[name]("run")
    for given in (object(), {"loss": 1.0}):
        with pytest.raises(TypeError, match=r"such as snapshot.records\(\)"):
            TAKERS[name](given)


def test_a_path_near_the_run(tmp_path, capsys):
    with fd.RunWriter("runs/first") as writer:
        writer(RECORDS)
    assert main(["report", "runs/first"]) == 0
    for arguments, words in [
        (["runs"], "such as runs/first"),
        (["report.html"], "not a file of an fd.RunWriter"),
        (["runs/first", "-o", "pages/"], "pages/ is a folder"),
    ]:
        assert main(["report", *arguments]) == 2
        assert words in capsys.readouterr().err
    assert not (tmp_path / "pages").exists()


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (course("cur_amax", [1] * 5)[3:], "A 2 from step 0 to step 1, and B 2 from step 3"),
        (course("cur_amax", [1, 2], layer="up"), "other names, such as 'fc1' and 'up'"),
        ([], "B has no records"),
    ],
)
def test_runs_with_nothing_in_common(other, words):
    with pytest.raises(ValueError, match=words):
        fd.diff_runs(RECORDS, other)
