import pytest
from runs.made import stated

import fp8debug as fd
from fp8debug.cli import main


def records(steps, value=1):
    return [stated(step, {"max": value}) for step in steps]


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (range(50), [0], "B stopped after step 0, and A went on to step 49. Only 1 of 50 logged"),
        ([None], [None] * 3, "A stopped after call 0, and B went on to call 2. Only 1 of 3"),
        ([0, 1, 2], [0, 2], "The runs logged different steps: A 3 from step 0 to step 2, and B 2"),
    ],
)
def test_steps_that_only_one_run_has_are_told_first(tmp_path, capsys, a, b, words):
    folders = [str(tmp_path / name) for name in "ab"]
    for folder, steps in zip(folders, (a, b), strict=True):
        with fd.RunWriter(folder) as writer:
            writer(records(steps))
    assert main(["diff", *folders]) == 0
    assert capsys.readouterr().out.startswith(words)
    assert main(["diff", *folders, "--same-steps"]) == 1
    assert main(["diff", folders[0], folders[0], "--same-steps"]) == 0
    assert str(fd.diff_runs(records(a), records(b, 2))).startswith(words)
