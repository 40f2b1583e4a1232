"""A new layout, with its packing and its zero points, is one entry."""

import functools
import re
import textwrap

import numpy as np
import pytest
from checkpoints import quantizers as q

from fp8debug.checkpoints import layouts
from fp8debug.checkpoints.layouts import ALL, WIDE, Packing, WeightLayout

# Its slabs end inside a word that is packed along the outputs.
W = np.random.default_rng(0).normal(0.01, 0.02, (184, 384)).astype(np.float32)


def asymmetric(w, top, width):
    """Unsigned codes, scales and zero points, and the float64 that they stand for."""
    blocks = w.astype(float).reshape(len(w), -1, width)
    low, high = blocks.min(2, keepdims=True), blocks.max(2, keepdims=True)
    scales = np.float32((high - low) / top)
    points = np.round(-low / scales)
    codes = np.clip(np.round(blocks / scales) + points, 0, top)
    values = ((codes - points) * scales).reshape(w.shape)
    return codes.reshape(w.shape), scales[..., 0], points[..., 0], values


def packed(codes):
    """Eight neighbours of the last axis in each int32."""
    groups = codes.astype(np.uint32).reshape(len(codes), -1, 8)
    return sum(groups[..., i] << 4 * i for i in range(8)).view(np.int32)


def documented(w, offset=1):
    codes, scales, points, values = asymmetric(w, 15, 128)
    parts = {".words": packed(codes).T, ".scales": scales.T, ".zeros": packed(points.T - offset)}
    example = re.search(r"^    WeightLayout\(.*?^    \)", layouts.__doc__, re.DOTALL | re.MULTILINE)
    return eval(textwrap.dedent(example[0]), vars(layouts)), parts, values


def bytes_by_row(w, point_type="int8"):
    codes, scales, points, values = asymmetric(w, 255, w.shape[1])
    layout = WeightLayout(
        name="INT8",
        packings=(Packing("int8"),),
        scale="_scale",
        scale_types=WIDE,
        blocks=((1, ALL),),
        zero_point_packings=(Packing("int8"), Packing("float32")),
    )
    parts = {".weight": np.int8(codes - 128), ".weight_scale": scales}
    return layout, parts | {".weight_zero_point": (points[:, 0] - 128).astype(point_type)}, values


@pytest.fixture
def compared(scan, tmp_path, monkeypatch):
    def compared(layout, parts, status):
        monkeypatch.setattr(layouts, "LAYOUTS", (layout,))
        tensors = {"up" + suffix: x for suffix, x in parts.items()}
        path = q.save(tmp_path / "q.safetensors", tensors)
        original = q.save(tmp_path / "o.safetensors", {"up.weight": W})
        return scan(path, "--json", "--recipes", "mxfp8", "--against", original, status=status)

    return compared


@pytest.mark.parametrize(
    "write",
    [documented, bytes_by_row, functools.partial(bytes_by_row, point_type="float32")],
)
def test_its_values_equal_a_float64_reference(scan, tmp_path, compared, write):
    layout, parts, values = write(W)
    found = compared(layout, parts, status=0)
    (row,) = found["tensors"]
    assert (row["layout"], row["shape"], row["recipes"]) == (layout.name, [184, 384], {})
    assert row["error"]["mse"] == pytest.approx(np.mean((values - W) ** 2), rel=1e-4)
    assert row["amax"] == pytest.approx(abs(values).max()) and not found["skipped"]
    scan(tmp_path / "q.safetensors", status=0)


def test_another_convention_is_named(compared):
    (found,) = compared(*documented(W, offset=0)[:2], status=1)["findings"]
    assert found["kind"] == "zero_point" and "one too high" in found["cause"]


def test_zero_points_that_fit_no_block_are_named(compared):
    layout, parts, _ = documented(W)
    (item,) = compared(layout, parts | {".zeros": parts[".zeros"][:2]}, status=1)["findings"]
    assert item["kind"] == "misshapen_scale" and "up.zeros has shape" in item["cause"]


def test_its_missing_scale_is_named(compared):
    layout, parts, _ = documented(W)
    del parts[".scales"]
    assert "missing (up.scales)" in compared(layout, parts, status=1)["findings"][0]["cause"]
