"""Chooses assignments on the host: the best trade-offs by estimate, then one that holds."""

from collections.abc import Callable

import numpy as np

RESOLUTION = 2048  # the frontier keeps one assignment for each of this many levels of cost
CURVE_POINTS = 5


def frontier(cost: np.ndarray, harm: np.ndarray) -> np.ndarray:
    """The assignments that no other beats in both total cost and total harm, dearest first.

    Both arguments are `[layer, option]`, and an infinite harm forbids an option. This is the
    multiple-choice knapsack, solved layer by layer for every budget at once. Unlike a greedy
    fill, it weighs a layer's size, and finds the small layers that fit in what a large one leaves.
    """
    costs, harms, steps = np.zeros(1), np.zeros(1), []
    for layer_cost, layer_harm in zip(cost, harm, strict=True):
        costs, harms = (costs[:, None] + layer_cost).ravel(), (harms[:, None] + layer_harm).ravel()
        steps.append(kept := _undominated(costs, harms))
        costs, harms = costs[kept], harms[kept]
    points, options = np.arange(len(costs))[::-1], []
    for kept in reversed(steps):
        points, option = np.divmod(kept[points], cost.shape[1])
        options.append(option)
    return np.stack(options[::-1], axis=1)


def _undominated(costs: np.ndarray, harms: np.ndarray) -> np.ndarray:
    order = np.lexsort((harms, costs))
    best_before = np.minimum.accumulate(np.r_[np.inf, harms[order][:-1]])
    kept = order[harms[order] < best_before]
    if len(kept) <= RESOLUTION:
        return kept
    levels = np.linspace(costs[kept[0]], costs[kept[-1]], RESOLUTION)
    return kept[np.unique(np.searchsorted(costs[kept], levels, side="right") - 1)]


def last_that_holds(count: int, holds: Callable[[int], bool]) -> int:
    """Bisects for a late index that holds, given that index 0 does.

    Measured harm is not monotonic along the frontier, so only an index that was tried is returned.
    """
    good, bad = 0, count - 1
    if holds(bad):
        return bad
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return good


def spread(count: int) -> list[int]:
    """Indices from first to last, at which to draw the trade-off curve."""
    return sorted({round(i) for i in np.linspace(0, count - 1, CURVE_POINTS)})
