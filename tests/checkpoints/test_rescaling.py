"""AWQ and SmoothQuant move factors between tensors. Only those that cancel are allowed for."""

import numpy as np
import pytest
from checkpoints import quantizers as q

SHAPES = {"v": (32, 64), "o": (64, 64), "up": (96, 64), "gate": (96, 64), "down": (64, 96)}


@pytest.fixture
def smoothed(scan, tmp_path):
    """A Llama layer whose two heads of values serve four, with every rescaling that it allows."""

    def smoothed(layout, harm=lambda w: None, status=0, offset=0):
        rng = np.random.default_rng(0)
        original = {name: rng.normal(0, 0.02, shape) for name, shape in SHAPES.items()}
        original |= {name: rng.uniform(0.5, 2, 64) for name in ("norm1", "norm2")}
        w = {name: x.copy() for name, x in original.items()}
        for feeder, *users in (["norm1", "v"], ["v", "o"], ["norm2", "up", "gate"], ["up", "down"]):
            factors = rng.lognormal(0, 0.4, len(w[feeder]))
            w[feeder] = ((w[feeder] + offset * ("norm" in feeder)).T / factors).T
            w[feeder] -= offset * ("norm" in feeder)
            shared = factors.reshape(2, 16).repeat(2, 0).ravel() if feeder == "v" else factors
            for user in users:
                w[user] *= shared
        w["old gate"] = original["gate"]
        harm(w)
        w.pop("old gate", None)
        tensors = {}
        for name, x in w.items():
            parts = layout(x)[0] if x.ndim > 1 else {"": x.astype(q.BF16)}
            tensors |= {f"layers.0.{name}.weight{suffix}": y for suffix, y in parts.items()}
        original = {f"layers.0.{name}.weight": np.float32(x) for name, x in original.items()}
        against = q.save(tmp_path / "o.safetensors", original)
        path = q.save(tmp_path / "q.safetensors", tensors)
        return scan(path, "--json", "--against", against, status=status)

    return smoothed


@pytest.mark.parametrize(
    ("layout", "least", "offset"), [(q.int4, 17, 0), (q.int8_by_row, 36, 1), (q.fp8_by_row, 30, 0)]
)
def test_rescalings_that_cancel_are_no_fault(smoothed, layout, least, offset):
    found = smoothed(layout, offset=offset)
    assert "SmoothQuant: 7 tensors" in found["notes"][-1]
    assert min(float(row["error"]["sqnr_db"]) for row in found["tensors"]) > least


def times(name, factor, where=...):
    def harm(w):
        w[name][where] *= factor

    return harm


@pytest.mark.parametrize(
    ("harm", "blamed"),
    [
        (times("norm2", 3, 5), "norm2"),
        (times("norm1", 2), "v"),
        (times("gate", 1.5), "gate"),
        (lambda w: w.update(gate=w.pop("old gate")), "gate"),
        (times("down", np.linspace(0.5, 2, 64)[:, None]), "down"),
        (times("up", -1, np.s_[7, :32]), "up"),
        (lambda w: w.update(down=w["down"][::-1]), "down"),
    ],
)
@pytest.mark.parametrize("layout", [q.int4, q.int8_by_row])
def test_a_fault_among_them_is_still_found(smoothed, layout, harm, blamed):
    names = {finding["tensor"].split(".")[2] for finding in smoothed(layout, harm, 1)["findings"]}
    assert names and (blamed in names or (blamed == "v" and "o" in names))
