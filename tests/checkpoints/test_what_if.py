import numpy as np
import pytest

import fp8debug as fd
from fp8debug.checkpoints import what_if
from fp8debug.numerics.recipes import RECIPE_NAMES
from fp8debug.numerics.view import View

QUICK = ("fp8_current_scaling", "fp8_weights")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in RECIPE_NAMES
        if not fd.recipe(name).is_delayed
    ],
)
def test_tiles_give_the_figures_of_the_whole_tensor(name):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(300, 400)) * 2.0 ** rng.integers(-20, 0, (300, 400)))
    x[290, 5] = 40
    back = np.asarray(fd.fake_quantize(x, name, tensor="weight"), float)
    mse = np.mean((back - x) ** 2)
    sqnr_db = 10 * np.log10(np.mean(np.float64(x) ** 2) / mse)
    expected = {"mse": mse, "sqnr_db": sqnr_db, "underflows%": 100 * np.mean(back == 0)}
    assert what_if.measure(x, View.of(2), 40, [name])[name] == pytest.approx(expected, rel=1e-4)


def test_all_shapes_and_types_share_one_compilation():
    measure = lambda x: what_if.measure(x, View.of(x.ndim), float(x.max()), QUICK[:1])[QUICK[0]]
    x = np.random.default_rng(0).uniform(0, 1, (130, 7))
    usual, compiled = measure(x), what_if._sums._cache_size()
    measure(np.ones((3, 4, 5), np.float16))
    for factor in (2.0**-100, 2.0**100):
        assert measure(x * factor) == pytest.approx(usual | {"mse": usual["mse"] * factor**2})
    assert what_if._sums._cache_size() == compiled
