"""Chooses assignments on the host: the best trade-offs by estimate, then one that holds."""

from collections.abc import Callable

import numpy as np

from fp8debug.planning import limits

Holds = Callable[[np.ndarray], bool]  # whether an assignment is within the budget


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
    if len(kept) <= limits.RESOLUTION:
        return kept
    levels = np.linspace(costs[kept[0]], costs[kept[-1]], limits.RESOLUTION)
    return kept[np.unique(np.searchsorted(costs[kept], levels, side="right") - 1)]


def bisected(candidates: np.ndarray, holds: Holds) -> int:
    """The place of one that `holds` accepts while it refuses the next. It accepts the first."""
    good, bad = 0, len(candidates) - 1
    if holds(candidates[bad]):
        return bad
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(candidates[middle]) else (good, middle)
    return good


def cheapest(
    candidates: np.ndarray, cost: np.ndarray, harm: np.ndarray, holds: Holds
) -> np.ndarray:
    """A cheap assignment that `holds` was seen to accept, given that it accepts the first.

    Measured harm is not monotonic along the frontier, and an estimate can be wrong. So after
    bisecting, this looks further ahead, and then spends what is left on single layers.
    """
    if (good := bisected(candidates, holds)) == len(candidates) - 1:
        return candidates[good]
    harms = harm[np.arange(len(harm)), candidates].sum(1)
    reach = max(int(np.searchsorted(harms, 2 * harms[good], side="right")) - 1, good)
    ahead = np.unique(np.linspace(good, reach, limits.LOOK_AHEAD + 1).astype(int))[::-1]
    return _topped_up(next(candidates[i] for i in ahead if holds(candidates[i])), cost, harm, holds)


def _topped_up(best: np.ndarray, cost: np.ndarray, harm: np.ndarray, holds: Holds) -> np.ndarray:
    """Narrows one layer at a time, the least harm for its saving first, and keeps what holds.

    Errors may cancel, so a few that were refused are tried again if others were narrowed since.
    """
    layers = np.arange(len(best))
    for tries in (limits.TOP_UPS, limits.RETRIES):
        start, untried = best, np.isfinite(harm)
        for _ in range(tries):
            saved, added = cost[layers, best, None] - cost, harm - harm[layers, best, None]
            if not len(moves := np.argwhere(usable := untried & (saved > 0))):
                break
            layer, option = moves[np.argmin(added[usable] / saved[usable])]
            untried[layer, option] = False
            if holds(trial := np.where(layers == layer, option, best)):
                best = trial
        if best is start:
            break
    return best


def confirmed(
    best: np.ndarray, candidates: np.ndarray, cost: np.ndarray, holds: Holds, confirms: Holds
) -> np.ndarray:
    """`best`, or else a dearer candidate that `confirms` accepts, or else the first.

    Confirming takes a compilation, so each step back along the frontier is twice the last.
    """
    total, stride = lambda assignments: cost[np.arange(len(cost)), assignments].sum(-1), 1
    while not confirms(best) and (best != candidates[0]).any():
        dearer = np.count_nonzero(total(candidates) > total(best))
        candidates, stride = candidates[: max(dearer + 1 - stride, 1)], 2 * stride
        best = candidates[bisected(candidates, holds)]
    return best


def spread(count: int) -> list[int]:
    """Indices from first to last, at which to draw the trade-off curve."""
    return sorted({round(i) for i in np.linspace(0, count - 1, limits.CURVE_POINTS)})
