"""Float64 NumPy references, written from the definitions and sharing no code with the library."""

import ml_dtypes
import numpy as np

TENSORS = ("activation", "weight", "output", "gradient", "dgrad", "wgrad")
E4M3, E5M2, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn


def normal(seed, *shape, scale=1.0):
    return (np.random.default_rng(seed).normal(size=shape) * scale).astype(np.float32)


def cast(v, dtype):
    top = float(ml_dtypes.finfo(dtype).max)
    return np.clip(v, -top, top).astype(np.float32).astype(dtype).astype(np.float32)


def block_amax(x, rows, columns):
    padded = np.pad(np.abs(x), ((0, -len(x) % rows), (0, -x.shape[1] % columns)))
    amax = padded.reshape(len(padded) // rows, rows, -1, columns).max((1, 3))
    return amax.repeat(rows, 0).repeat(columns, 1)[: len(x), : x.shape[1]]


def current(x, dtype=E4M3):
    scale = np.float32(ml_dtypes.finfo(dtype).max) / np.abs(x).max().astype(np.float32)
    return cast(x.astype(np.float32) * scale, dtype) * (np.float32(1) / scale)


def mxfp8(x):
    """Blocks run along the last axis."""
    amax = np.maximum(block_amax(x, 1, 32).astype(np.float64), 2.0**-110)
    scale = np.exp2(np.ceil(np.log2(amax / 448)))
    return cast(x / scale, E4M3) * scale


def nvfp4(x, rows=1):
    x, one = x.astype(np.float32), np.float32(1)
    whole = np.float32(2688) / np.abs(x).max()
    inverse = cast(block_amax(x, rows, 16) * (whole * (one / 6)), E4M3) * (one / whole)
    return cast(x * (one / np.maximum(inverse, np.float32(1e-37))), E2M1) * inverse


def hadamard(x):
    """Rotates the last axis, padded to whole groups of 16."""
    signs = np.array([1 if c == "+" else -1 for c in "+++-+------+-+--"])
    sylvester = np.ones((1, 1))
    for _ in range(4):
        sylvester = np.block([[sylvester, sylvester], [sylvester, -sylvester]])
    padded = np.pad(x, ((0, 0), (0, -x.shape[1] % 16)))
    return (padded.reshape(len(x), -1, 16) * signs @ sylvester / 4).reshape(len(x), -1)


def tanh_net(weights, x):
    """The six tensors of each layer of h = tanh(h @ w), under the loss sum(h^2) / 2."""
    hs, layers = [np.asarray(x, np.float64)], []
    for w in weights:
        hs.append(np.tanh(hs[-1] @ w))
    dh = hs[-1]
    for h, w, out in reversed(list(zip(hs, weights, hs[1:], strict=False))):
        g = dh * (1 - out**2)
        dh = g @ w.T
        layers.insert(0, dict(zip(TENSORS, (h, w, h @ w, g, dh, h.T @ g), strict=True)))
    return layers


def describe(x):
    x = np.asarray(x, np.float64)
    return {"cur_amax": np.abs(x).max(), "l1_norm": np.abs(x).sum()}


def assert_records(records, layers, tensors=TENSORS):
    """`layers` is `{name: {tensor: array}}`: there is one right record for each, and no other."""
    assert sorted((r.layer, r.tensor) for r in records) == sorted(
        (name, tensor) for name in layers for tensor in tensors
    )
    for record in records:
        x = layers[record.layer][record.tensor]
        assert record.count == x.size, record
        for name, value in describe(x).items():
            np.testing.assert_allclose(record.stats[name], value, rtol=1e-4, err_msg=repr(record))
