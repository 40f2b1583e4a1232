import base64
import json
import math
import re
import zlib

import numpy as np
import pytest
from runs.made import HOSTILE, course, described, stated

import fp8debug as fd
from fp8debug.cli import main
from fp8debug.numerics.partials import Partial
from fp8debug.report import limits


def stored(folder, records):
    with fd.RunWriter(folder) as writer:
        writer(records)
    return str(folder)


def data_of(page):
    return json.loads(re.search('"application/json">(.*?)</script>', page.read_text())[1])


def unpacked(text, dtype="<f4"):
    planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    return planes.reshape(np.dtype(dtype).itemsize, -1).T.copy().view(dtype).ravel()


def test_the_command_prints_the_findings_and_its_status_tells(tmp_path, capsys):
    page = tmp_path / "new" / "report.html"
    for name, shares, status, words in [
        ("good", [0, 0], 0, "No findings."),
        ("bad", [0, 50], 1, "1. Activations underflow: fc1 activation, from step 1"),
    ]:
        run = stored(tmp_path / name, course("underflows%", shares))
        assert main(["report", run, "-o", str(page)]) == status
        assert words in capsys.readouterr().out and words.split(":")[0] in page.read_text()
    assert not re.search(r"(src|href)=\"(?!#)|url\(|@import", page.read_text())


def test_bad_input_is_status_2_and_harms_nothing(tmp_path, capsys):
    run = stored(tmp_path, course("max", [1]))
    [file] = tmp_path.glob("*.jsonl")
    for arguments, words in [
        (["report", str(tmp_path / "absent")], "no run at"),
        (["report", run, "-o", str(file)], "Name a file such as report.html"),
        (["diff", run, run, "--rtol", "nan"], "rtol must be"),
        (["diff", run, stored(tmp_path / "b", course("min", [1]))], "no statistic of the same"),
    ]:
        assert main(arguments) == 2
        assert words in capsys.readouterr().err
    assert len(fd.load_run(run)) == 1
    with pytest.raises(ValueError, match="no records to report"):
        fd.write_report([], tmp_path / "report.html")


def test_a_killed_run_is_reported_with_a_note(tmp_path, capsys):
    run = stored(tmp_path, course("max", [1, 1]))
    [file] = tmp_path.glob("*.jsonl")
    file.write_bytes(file.read_bytes()[:-5])
    assert main(["report", run, "-o", str(tmp_path / "r.html")]) == 0
    assert "short" in capsys.readouterr().out and "cut short" in (tmp_path / "r.html").read_text()


def test_names_stay_text(tmp_path, capsys):
    where = {"layer": HOSTILE, "recipe": HOSTILE, "context": {"config": HOSTILE}}
    a = stored(tmp_path / "a", course("underflows%", [99], {"harm": 1, HOSTILE: 1}, **where))
    b = stored(tmp_path / "b", course("underflows%", [0], **where))
    assert main(["report", a, "-o", str(tmp_path / "r.html")]) == main(["diff", a, b]) == 1
    page, printed = (tmp_path / "r.html").read_text(), capsys.readouterr().out
    assert "<img" not in page and "&lt;img" in page and page.count("</script>") == 2
    assert data_of(tmp_path / "r.html")["series"][0][0] == HOSTILE
    assert "\x1b" not in printed and "\\x1b[31m" in printed


@pytest.mark.parametrize(("room", "is_thinned"), [(2000, False), (700, True)])
def test_a_run_that_does_not_fit_keeps_its_worst_steps(tmp_path, monkeypatch, room, is_thinned):
    monkeypatch.setattr(limits, "MAX_CELLS", room)
    values = np.random.default_rng(0).uniform(1, 9, 1000).astype("f4")
    values[[7, 502, 503]] = 99, math.inf, math.nan
    records = [stated(3 * i, {"my": x, "sqnr_db": -x}) for i, x in enumerate(values)]
    fd.write_report(records, tmp_path / "r.html")
    data = data_of(tmp_path / "r.html")
    assert (data["width"] > 1) == is_thinned
    assert sum(len(unpacked(stat["cells"])) for stat in data["stats"]) <= room
    np.testing.assert_array_equal(unpacked(data["times"], "<f8"), 3 * np.arange(1000))
    starts = np.arange(0, 1000, data["width"])
    for stat, sign in zip(data["stats"], (1, -1), strict=True):
        cells = sign * unpacked(stat["cells"])
        np.testing.assert_array_equal(cells, np.maximum.reduceat(values, starts))
        moments = starts + unpacked(stat["offsets"], "<u4") if is_thinned else starts
        np.testing.assert_array_equal(cells, values[moments])


def test_too_many_tensors_keep_those_with_findings_and_say_so(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SERIES", 2)
    records = [stated(0, {"nan_count": i == 4}, layer=str(i)) for i in range(5)]
    fd.write_report(records, tmp_path / "r.html")
    assert [layer for layer, *_ in data_of(tmp_path / "r.html")["series"]] == ["0", "4"]
    assert "show 2 of 5 tensors" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("seed", range(20))
def test_any_values_make_a_report(tmp_path, seed):
    rng = np.random.default_rng(seed)
    names = [*fd.Watch().stats, "top_channel_ratio", "kurtosis", "scale_inv_max", "harm", "max"]
    values = [0, 0, 1, 1, 2, 50, 1e-40, 1e300, -1, math.inf, -math.inf, math.nan][: 6 + seed % 7]
    recipes = ["", "Mine", "program:e5m2", "fp8_delayed_scaling:e4m3", "nvfp4:e2m1", "fp16:fp16"]
    records = [fd.Record(0, "none", "weight", {"exponent_histogram": Partial("empty")}, 0)]
    for layer, recipe in enumerate(recipes):
        chosen, tensor = rng.choice(names, 6).tolist(), ["gradient", "activation"][rng.integers(2)]
        for step in [*range(rng.integers(9)), None]:
            stats = {name: rng.choice(values) for name in chosen}
            records.append(stated(step, stats, str(layer), tensor, recipe))
    records.append(described([[0.0]], 1, "zeros", rich=True))
    found = fd.write_report(records, tmp_path / "r.html")
    assert len(data_of(tmp_path / "r.html")["findings"]) == len(found)
    assert all(re.search(r"\bnan\b", f.detail) is None for f in found)


def pass_of(step, changed=(), by=1.5):
    """A step's records, which arrive in another order than they were computed in."""
    context = {"sites": [{"name": name} for name in "abc"]}
    return [
        stated(
            step, {"max": by if (layer, tensor) in changed else 1}, layer, tensor, context=context
        )
        for layer in "bca"
        for tensor in ("gradient", "activation", "weight")
    ]


@pytest.mark.parametrize(
    "changed",
    [
        [("b", "activation"), ("c", "activation"), ("a", "gradient")],
        [("c", "gradient"), ("b", "gradient"), ("a", "gradient")],
        [("c", "weight"), ("c", "activation")],
    ],
)
def test_diff_names_what_was_computed_first(changed):
    a = [record for step in range(3) for record in pass_of(step)]
    b = [*pass_of(0), *pass_of(1, changed), *pass_of(2, [("a", "activation")])]
    first = fd.diff_runs(a, b).first
    assert (first.step, first.layer, first.tensor, first.a, first.b) == (1, *changed[0], 1, 1.5)


def test_diff_tolerance_and_values_that_are_not_finite():
    a = course("max", [math.nan, math.inf, 1, 1, 1, 1])
    b = course("max", [math.nan, math.inf, 1 + 1e-6, 1.002, 1.002, math.nan])
    assert [d.step for d in fd.diff_runs(a, b).milestones] == [3, 5]
    assert [fd.diff_runs(a, b, rtol=rtol).first.step for rtol in (0, 0.1)] == [2, 5]
    # A percentage is compared as a share of all values.
    assert fd.diff_runs(*(course("underflows%", x) for x in ([0, 0], [0.001, 1]))).first.step == 1


def test_diff_sees_histograms():
    a, b = (
        [fd.Record(0, "a", "weight", {"h": Partial("histogram", (np.array(counts),))}, 4)]
        for counts in ([1.0, 3.0], [2.0, 2.0])
    )
    assert fd.diff_runs(a, a).first is None
    assert "(array)" in str(fd.diff_runs(a, b))


def test_the_diff_command_says_what_it_could_not_compare(tmp_path, capsys):
    a = stored(tmp_path / "a", course("max", [1, 1, 1], {"min": 0}))
    assert main(["diff", a, stored(tmp_path / "b", course("max", [1, 1]))]) == 0
    printed = capsys.readouterr().out
    assert "agree" in printed and "activation at step 2" in printed and "Only A has min" in printed
    assert main(["diff", a, stored(tmp_path / "c", course("max", [1, 2]))]) == 1
    assert "The runs part at step 1, in fc1 activation." in capsys.readouterr().out
