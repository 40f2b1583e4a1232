"""Writers that share a folder, and are no resumption of each other."""

import pytest
from runs.made import described

import fp8debug as fd


@pytest.fixture(params=["", "local://"])
def folder(request, tmp_path):
    return f"{request.param}{tmp_path}"


def step(number, weight=1.0, x=1.0, layer="fc1", **facts):
    return [
        described([x], number, layer, **facts),
        described([weight], number, layer, "weight", constant=True),
    ]


def store(folder, *calls, **options):
    with fd.RunWriter(folder, **options) as writer:
        for records in calls:
            writer(records)


@pytest.mark.parametrize(
    ("other", "words"),
    [(step(0, 2.0), "other weights"), (step(0, recipe="nvfp4", quantized=True), "another recipe")],
)
def test_another_experiment_is_refused_and_replaces_nothing(folder, other, words):
    store(folder, step(0), step(1))
    with pytest.raises(ValueError, match=f"another experiment, in which 'fc1' has {words}"):
        store(folder, other)
    assert len(fd.load_run(folder).headers) == 1


def test_a_job_may_start_again_or_resume_with_changes(folder):
    store(folder, step(0), step(5))
    store(folder, step(0, x=3.0), process=0, processes=1)
    for weight, recipe in (2.0, "nvfp4"), (4.0, "mxfp8"):
        store(folder, step(5, weight, recipe=recipe, quantized=True))
    assert [record.stats["cur_amax"] for record in fd.load_run(folder)] == [3, 1, 1, 4]


def test_ranks_that_run_one_after_another_are_no_restart(folder):
    microbatches = step(0), step(0, x=2.0)
    store(folder, *microbatches)
    store(folder, *microbatches)
    with pytest.raises(ValueError, match=r"began on other data.*process=rank"):
        store(folder, step(0, x=3.0))
    assert [(r.stats["cur_amax"], r.count) for r in fd.load_run(folder)] == [(2, 2), (1, 1)]


def test_two_writers_of_the_same_tensors_at_once_are_refused(folder):
    with pytest.raises(ValueError, match="process=rank"), fd.RunWriter(folder) as first:
        first(step(0))
        first._attempt._log.flush()
        store(folder, step(0))
        first(step(1))


def test_writers_of_other_tensors_or_after_the_last_record_are_not(folder):
    with fd.RunWriter(folder) as first:
        first(step(0))
        first._attempt._log.flush()
        store(folder, step(0, 2.0, layer="other"))
        first(step(1))
        store(folder, step(1, 3.0))
    weights = [record.stats["cur_amax"] for record in fd.load_run(folder) if record.constant]
    assert weights == [1, 2, 3]
