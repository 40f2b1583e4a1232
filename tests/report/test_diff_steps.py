import pytest
from runs.made import course, stated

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
def test_steps_that_only_one_run_has_are_told_with_the_verdict(tmp_path, capsys, a, b, words):
    folders = [str(tmp_path / name) for name in "ab"]
    for folder, steps in zip(folders, (a, b), strict=True):
        with fd.RunWriter(folder) as writer:
            writer(records(steps))
    assert main(["diff", *folders]) == 0
    verdict, steps, *_ = capsys.readouterr().out.splitlines()
    assert verdict.endswith("but their steps differ.") and steps.startswith(words)
    assert main(["diff", *folders, "--same-steps"]) == 1
    assert main(["diff", folders[0], folders[0], "--same-steps"]) == 0
    verdict, steps, *_ = str(fd.diff_runs(records(a), records(b, 2))).splitlines()
    assert verdict.startswith("The runs part") and steps.startswith(words)


def layers(*names):
    return [stated(0, {"max": 1}, layer) for layer in names]


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (records(range(50)), records(range(49, 99)), "Only 1 of 99 logged steps"),
        (layers(*"abc"), layers(*"axy"), "1 of A's 3 records .* b activation, they share no rec"),
        (layers("a"), layers(*"axy"), "1 of B's 3 records"),
        (course("max", [1], {"nan_count": 0}), course("min", [9], {"nan_count": 0}), "counts of 0"),
        (course("overflows%", [0, 0]), course("overflows%", [0, 0]), "counts of 0"),
    ],
)
def test_runs_with_next_to_nothing_in_common_do_not_agree(a, b, words):
    with pytest.raises(ValueError, match=f"too little in common.*{words}"):
        fd.diff_runs(a, b)


def test_one_shared_record_is_enough_to_differ():
    assert fd.diff_runs(layers(*"abc"), [stated(0, {"max": 2}, "a")]).first.layer == "a"


def test_steps_that_a_run_went_back_from_are_not_compared(tmp_path):
    with fd.RunWriter(tmp_path) as writer:
        writer([*records(range(2)), *records(range(2, 9), 5), *records([2, 3])])
    comparison = fd.diff_runs(fd.load_run(tmp_path), records(range(9)))
    assert (comparison.first, comparison.compared) == (None, 4)
    assert comparison.unshared.startswith("A stopped after step 3")
