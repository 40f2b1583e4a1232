"""Where a picture puts its values. tests/report/test_browser.py looks at the drawn pages."""

import itertools
import math

import numpy as np
import pytest

from fp8debug.pages.pictures import AxisScale, Bar, Bars


@pytest.mark.parametrize("is_log", [False, True])
def test_an_axis_holds_every_value_in_order_between_a_few_ticks(is_log):
    random = np.random.default_rng(0)
    for _ in range(300):
        values = 10 ** random.uniform(*sorted(random.uniform(-40, 40, 2)), 5)
        values = sorted(values * random.choice([1, 1, 1, 0, -1], 5))
        scale = AxisScale.of([*values, None, math.nan, math.inf], is_log)
        assert 2 <= len(scale.ticks) <= 7
        assert scale.ticks[0] <= values[0] and values[-1] <= scale.ticks[-1]
        assert all(0 <= scale.at(a) <= scale.at(b) <= 100 for a, b in itertools.pairwise(values))


def test_a_log_axis_has_a_place_for_zero_and_puts_nan_at_its_end():
    scale = AxisScale.of([0, 1e-4, 1], is_log=True)
    assert [scale.at(x) for x in (0, 1e-4, 1e-2, 1, math.nan)] == [0, 8, 54, 100, 100]


@pytest.mark.parametrize("value", [31.5, -31.5, 0])
def test_a_nearly_constant_series_is_flat(value):
    scale = AxisScale.of([value, value * (1 + 1e-7)], is_log=False)
    assert scale.at(value) == scale.at(value * (1 + 1e-7))


@pytest.mark.parametrize("is_log", [False, True])
@pytest.mark.parametrize("largest", [0.21, 100, 115])
def test_the_longest_bar_fills_its_row(largest, is_log):
    scale = Bars("Error", (Bar("a", (largest, 0)), Bar("b", (math.inf,))), is_log=is_log).scale
    assert (scale.at(0), scale.at(largest)) == (0, 100)
