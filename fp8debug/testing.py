"""Assertions about numerics. They need no pytest; the `fp8_stats` fixture is a `Recorder`.

A check that fails raises `AssertionError`. One that has nothing to check raises `ValueError`.
"""

import contextlib
import json
import math
import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike

import fp8debug as fd
from fp8debug.config.rules import Config, ConfigRule
from fp8debug.debug.accuracy.api import compiled_against_eager
from fp8debug.display import as_text
from fp8debug.files import stored
from fp8debug.files.stored import Location, locate
from fp8debug.messages import check_name, nearest
from fp8debug.names import LayerId
from fp8debug.numerics.record import Record, each_record
from fp8debug.program.call import Function
from fp8debug.program.processes import from_each_process

__all__ = [
    "Recorder",
    "assert_finite",
    "assert_fits",
    "assert_healthy",
    "assert_jit_agrees",
    "assert_no_drift",
    "assert_same",
    "assert_within",
]

_FORMAT, _VERSION = "fp8debug-baseline", 1
_SHOWN = 20
_UPDATE = "run pytest with --fp8debug-update, or pass update=True"

T = TypeVar("T")
Baseline = dict[str, dict[str, np.ndarray]]  # by place, and then by statistic
Tolerance = float | Mapping[str, float]


def assert_healthy(fn: Function, *args: object, **options: Any) -> None:
    """Asserts that `fd.diagnose` finds nothing wrong with a call.

    Args:
        fn: A model, a loss or a whole train step.
        *args: Its arguments.
        **options: They go to `fd.diagnose`.

    Raises:
        AssertionError: With the findings, and the notes on what was not checked.

    Example:
        >>> import jax.numpy as jnp
        >>> from fp8debug import testing
        >>> testing.assert_healthy(lambda w: w - 1e-3, jnp.ones(8, jnp.float32))
    """
    __tracebackhide__ = True
    if findings := fd.diagnose(fn, *args, **{"progress": False, **options}):
        raise AssertionError(str(findings))


def assert_same(
    reference: Callable[[], object], candidate: Callable[[], object], tolerance: float = 0.02
) -> None:
    """Asserts that two programs are the same mathematics, and that rounding parts them little.

    Args:
        reference: A callable without arguments, in JAX or PyTorch, as for `fd.compare`.
        candidate: Likewise.
        tolerance: The relative L2 error that rounding may cause. The default is what bfloat16
            ordinarily costs. A difference in the mathematics of over 1e-4 fails whatever it is.

    Raises:
        AssertionError: With the verdict and the line, or with what could not be checked and why.
    """
    __tracebackhide__ = True
    findings = fd.compare(reference, candidate, tolerance=tolerance, progress=False)
    if findings:
        raise AssertionError(str(findings))
    if findings.notes:
        raise AssertionError(" ".join(["Not all could be checked.", *findings.notes]))


def assert_finite(fn: Function, *args: object, **options: Any) -> None:
    """Asserts that no output of a call holds a NaN or an Inf.

    Args:
        fn: The function.
        *args: Its arguments.
        **options: They go to `fd.find_nonfinite`.

    Raises:
        AssertionError: With the origin.
    """
    __tracebackhide__ = True
    if origin := fd.find_nonfinite(fn, *args, **options):
        raise AssertionError(str(origin))


def assert_fits(
    fn: Function, *args: object, dtype: DTypeLike = "float16", headroom: float = 1, **options: Any
) -> None:
    """Asserts that every value of a call that matters would fit a dtype.

    Args:
        fn: The function.
        *args: Its arguments.
        dtype: Any float dtype.
        headroom: The values must fit even if they were this many times larger.
        **options: They go to `fd.check_range`.

    Raises:
        AssertionError: With the first operation that overflows, or else the largest.
    """
    __tracebackhide__ = True
    if not headroom >= 1:
        raise ValueError(f"headroom is a factor of at least 1, not {headroom!r}.")
    with warnings.catch_warnings(action="ignore", category=fd.RangeWarning):
        found = fd.check_range(fn, *args, dtype=dtype, **options)
    if found.first or found.nonfinite:
        raise AssertionError(str(found))
    if headroom > 1 and (peak := found.peak) and peak.amax > found.limit / headroom:
        raise AssertionError(
            f"{peak.amax:.6g} at {peak.place} is above {found.limit / headroom:.6g}, the bound "
            f"for {found.dtype} with a headroom of {headroom:g}."
        )


def assert_jit_agrees(fn: Function, *args: object, **options: Any) -> None:
    """Asserts that a call gives the same results compiled as eager.

    Args:
        fn: The function.
        *args: Its arguments.
        **options: `tolerance`, `params_argnum` and `params`, as for `fd.check_accuracy`.

    Raises:
        AssertionError: With each output's error, and the first operation that diverges.
    """
    __tracebackhide__ = True
    if not (comparison := compiled_against_eager(fn, *args, **options)).ok:
        raise AssertionError(str(comparison))


def assert_within(
    records: Iterable[Record],
    *,
    at_most: Mapping[str, float] | None = None,
    at_least: Mapping[str, float] | None = None,
    layers: str = "",
    tensors: str | Sequence[str] | None = None,
) -> None:
    """Asserts that each statistic is within its bound, in every record that has it.

    A statistic that is NaN or unavailable is out of bounds.

    Args:
        records: Those of a `Recorder`, a snapshot or a stored run.
        at_most: Upper bounds by statistic, as in `{"underflows%": 1.0}`.
        at_least: Lower bounds by statistic.
        layers: A regular expression for the layers to check. By default, all.
        tensors: The tensors to check, such as "gradient". By default, all.

    Raises:
        AssertionError: With the layer, tensor and step of each fault, worst first.
        ValueError: If there is no bound, or no record for one.
    """
    __tracebackhide__ = True
    chosen = _narrowed(_merged(records), layers, tensors)
    bounds = [(name, bound, "most") for name, bound in (at_most or {}).items()]
    bounds += [(name, bound, "least") for name, bound in (at_least or {}).items()]
    if not bounds:
        raise ValueError("Give a bound, as in at_most={'underflows%': 1.0}.")
    faults = []
    for name, bound, side in bounds:
        if not isinstance(bound, numbers.Real) or math.isnan(bound):
            raise ValueError(f"The bound of {name!r} must be one number, not {bound!r}.")
        check_name("statistic", name, (n for r in chosen for n in (*r.stats, *r.unavailable)))
        wanted = f"must be at {side} {bound:.6g}"
        for record in chosen:
            if name in record.unavailable:
                faults.append((math.inf, f"{_place(record)}: {name} is unavailable, but {wanted}"))
            elif name in record.stats:
                value = float((np.max if side == "most" else np.min)(record.stats[name]))
                if not (value <= bound if side == "most" else value >= bound):
                    message = f"{_place(record)}: {name} is {value:.7g}, but {wanted}"
                    faults.append((_excess(abs(value - float(bound)), abs(float(bound))), message))
    _fail(faults, "Statistics are out of bounds")


def assert_no_drift(
    records: Iterable[Record],
    path: str | os.PathLike[str],
    *,
    rtol: Tolerance = 0.01,
    atol: Tolerance = 0.0,
    update: bool = False,
) -> None:
    """Asserts that the records match a stored baseline, within `atol + rtol * abs(baseline)`.

    A record or a statistic that is on one side only is a failure.

    Args:
        records: Those of a `Recorder`, a snapshot or a stored run.
        path: The baseline, a JSON file.
        rtol: The relative tolerance: one number, or one for each statistic named.
        atol: The absolute tolerance, in the same form.
        update: Whether to write the baseline instead.

    Raises:
        AssertionError: With each statistic that drifted, or if there is no baseline yet.
    """
    __tracebackhide__ = True
    found, path = _by_place(_merged(records)), locate(path)
    names = {name for stats in found.values() for name in stats}
    if not names:
        raise ValueError("Every statistic is unavailable. Watch one that is not, such as cur_amax.")
    rtols, atols = _per_statistic(rtol, names, 0.01), _per_statistic(atol, names, 0.0)
    if update:
        return _write_baseline(found, path)
    if not path.exists():
        raise AssertionError(f"There is no baseline at {path}. To store one, {_UPDATE}.")
    stored = _read_baseline(path)
    faults = []
    for place in stored | found:
        old, new = stored.get(place, {}), found.get(place, {})
        for side, lacks in ("the baseline", new.keys() - old), ("this run", old.keys() - new):
            if lacks:
                faults.append((math.inf, f"{place}: {side} lacks {', '.join(sorted(lacks))}"))
        for name in (name for name in old if name in new):
            if drift := _drift(old[name], new[name], rtols[name], atols[name]):
                faults.append((drift[0], f"{place}: {name}{drift[1]}"))
    _fail(faults, f"Statistics drifted from {path}", f"If that is intended, {_UPDATE}.")


class Recorder:
    """A sink that keeps its records, with the assertions about them.

    Under `jax.distributed`, all processes make an assertion, and it covers the records of all.

    Args:
        baseline: The file that `assert_no_drift` compares with.
        update: Whether `assert_no_drift` writes that file instead.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> from fp8debug import testing
        >>> recorder = testing.Recorder()
        >>> model = recorder.instrument(lambda w, x: x @ w, fd.Watch(["max"]))
        >>> _ = model(jnp.eye(2), jnp.ones((1, 2)))
        >>> recorder.assert_within(at_most={"max": 1.0})
    """

    def __init__(self, baseline: str | os.PathLike[str] | None = None, update: bool = False):
        self._records: list[Record] = []
        self._baseline, self._update = baseline, update

    def __call__(self, records: Iterable[Record]) -> None:
        """Keeps the records, as a sink."""
        self._records.extend(records)

    def instrument(
        self, fn: Callable[..., T], config: Config | ConfigRule | None = None, **options: Any
    ) -> Callable[..., T]:
        """Instruments a function, with this recorder as its sink.

        Args:
            fn: The function.
            config: The rules, as `fd.instrument` takes them.
            **options: They go to `fd.instrument`.

        Returns:
            The instrumented function.
        """
        return fd.instrument(fn, config, sink=self, **options)

    @property
    def records(self) -> list[Record]:
        """All so far, merged, once the callbacks under way have arrived."""
        jax.effects_barrier()
        return fd.merge(self._records)

    def assert_within(self, **options: Any) -> None:
        """Runs `testing.assert_within` on the records so far.

        Args:
            **options: `at_most`, `at_least`, `layers` and `tensors`.
        """
        __tracebackhide__ = True
        assert_within(self._of_all_processes(), **options)

    def assert_no_drift(self, **options: Any) -> None:
        """Runs `testing.assert_no_drift` on the records so far, against this recorder's baseline.

        Args:
            **options: `rtol`, `atol` and `update`.
        """
        __tracebackhide__ = True
        if self._baseline is None:
            raise ValueError("This recorder has no baseline. Make it with Recorder(path).")
        options = {"update": self._update, **options}
        assert_no_drift(self._of_all_processes(), self._baseline, **options)

    def _of_all_processes(self) -> list[Record]:
        return [r for own in from_each_process(self.records, jax.devices()) for r in own]


def _merged(records: Iterable[Record]) -> list[Record]:
    jax.effects_barrier()  # `records` may be a list that a sink is still filling
    if merged := fd.merge(each_record(records)):
        return merged
    raise ValueError(
        "There are no records to check. Call the instrumented function on a step that it logs."
        + " Another process may have them: assert with a Recorder." * (jax.process_count() > 1)
    )


def _narrowed(
    records: list[Record], layers: str, tensors: str | Sequence[str] | None
) -> list[Record]:
    rule = ConfigRule(layers=layers)
    bare = lambda name: LayerId.parse(name).path
    chosen = [record for record in records if rule.selects([bare(record.layer), record.layer])]
    if not chosen:
        offer = nearest(layers, (record.layer for record in records))
        raise ValueError(f"layers={layers!r} matches no record. {offer}")
    tensors = [tensors] if isinstance(tensors, str) else tensors
    for tensor in tensors or ():
        check_name("recorded tensor", tensor, (record.tensor for record in chosen))
    return [record for record in chosen if tensors is None or record.tensor in tensors]


def _place(record: Record) -> str:
    step = "no step" if record.step is None else f"step {record.step}"
    return f"layer {record.layer!r}, {record.tensor}, {step}"


def _excess(distance: float, scale: float) -> float:
    """How bad a fault is, to put the worst first."""
    return distance / scale if scale and math.isfinite(distance / scale) else math.inf


def _fail(faults: list[tuple[float, str]], title: str, *advice: str) -> None:
    __tracebackhide__ = True
    if faults:
        worst = sorted(faults, key=lambda fault: -fault[0])[:_SHOWN]
        lines = [f"{title} ({len(faults)}, worst first):", *(f"  {text}" for _, text in worst)]
        lines += [f"  ... and {len(faults) - _SHOWN} more"] * (len(faults) > _SHOWN)
        raise AssertionError(as_text([*lines, *advice]))


def _per_statistic(given: Tolerance, names: set[str], default: float) -> dict[str, float]:
    values = dict(given) if isinstance(given, Mapping) else dict.fromkeys(names, given)
    for name, value in values.items():
        check_name("statistic", name, names)
        if not isinstance(value, numbers.Real) or not float(value) >= 0:
            raise ValueError(f"A tolerance is a number, 0 or more, not {value!r}.")
    return dict.fromkeys(names, default) | values


def _by_place(records: list[Record]) -> Baseline:
    """Calls without a step are told apart by their order."""
    found, calls = {}, dict[str, int]()
    for record in records:
        place = _place(record)
        calls[place] = calls.get(place, 0) + 1
        place += f" (call {calls[place]})" if calls[place] > 1 else ""
        found[place] = {name: np.asarray(value, float) for name, value in record.stats.items()}
    return found


def _drift(old: np.ndarray, new: np.ndarray, rtol: float, atol: float) -> tuple[float, str] | None:
    if old.shape != new.shape:
        return math.inf, f" has shape {new.shape}, but the baseline has {old.shape}"
    drifted = ~np.isclose(new, old, rtol, atol, equal_nan=True)
    if not drifted.any():
        return None
    index = int(np.argmax(drifted))
    was, now = old.item(index), new.item(index)
    allowed = f" +- {atol + rtol * abs(was):.3g}" if math.isfinite(was) else ""
    element = f"[{index}]" if old.ndim else ""
    message = f"{element} is {now:.7g}, but the baseline is {was:.7g}{allowed}"
    return _excess(abs(now - was), abs(was)), message


def _write_baseline(found: Baseline, path: Location) -> None:
    """Strict JSON, a statistic a line, so that an update reads well as a diff."""
    spelt = lambda x: list(map(spelt, x)) if x.ndim else float(x) if np.isfinite(x) else str(x)
    records = {place: {k: spelt(v) for k, v in stats.items()} for place, stats in found.items()}
    document = {"format": _FORMAT, "version": _VERSION, "records": records}
    text = json.dumps(document, indent=1, sort_keys=True, allow_nan=False) + "\n"
    stored.write(path, text.encode())


def _read_baseline(path: Location) -> Baseline:
    with _damage_named(path):
        document = json.loads(path.read_bytes())
        if document["format"] != _FORMAT:
            raise ValueError(f"its format is {document['format']!r}")
        version = document["version"]
    stored.check_version(path, "baseline", version, _VERSION)
    with _damage_named(path):
        return {
            place: {name: np.asarray(value, float) for name, value in stats.items()}
            for place, stats in document["records"].items()
        }


@contextlib.contextmanager
def _damage_named(path: Location) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is damaged, or is no baseline ({error}). To replace it, {_UPDATE}."
        ) from None
