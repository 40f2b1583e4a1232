"""Measures what an *assignment* does: for each layer, 0 for full precision or 1 + an option.

A search runs many, so it takes them all from one compilation. That program is not the user's: XLA
fuses it otherwise, a last bit that differs flips a code, and each later layer flips more. So the
figures of a plan come from `collect`, with the plan's config.
"""

import copy
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from fp8debug import compat
from fp8debug.compat import Arrays, Jaxpr
from fp8debug.config.rules import Config
from fp8debug.display import progress_bar
from fp8debug.numerics.recipes import AnyRecipe
from fp8debug.planning import limits, passes
from fp8debug.planning.calls import Calls, Numbering
from fp8debug.program.call import Call
from fp8debug.program.ir.containers import Path, is_one_jit
from fp8debug.program.rewrite import Replacing, Step, rewrite
from fp8debug.watch import kv_cache, stages
from fp8debug.watch.api import collect
from fp8debug.watch.remedies.fitted import FittedRecipe, FittedRecipes
from fp8debug.watch.stages import GemmCall, State

Assignment = tuple[int, ...]
Options = Sequence[Sequence[FittedRecipe]]  # [option, layer]
Runner = Callable[[Calls, str, Assignment], jax.Array]  # gives the result on one batch


def product(call: GemmCall, fitted: FittedRecipes) -> jax.Array:
    return stages.run([fitted], call).outputs[0]


def switching(options: Options, cache: AnyRecipe | None = None) -> Runner:
    """Runs any assignment from one compilation, in which each site is a switch over the options."""
    table = [[FittedRecipe(None)] * len(options[0]), *options]
    multiply = passes.by_site(product)

    @passes.by_model
    def switched(call: Call, layers: Numbering, states: dict[Path, State]) -> jax.Array:
        cached = kv_cache.products(call, cache) if cache else {}

        def replace(step: Step[State], inputs: Arrays) -> Arrays:
            if step.path in cached:
                return cached[step.path](inputs)
            own = [option[layer] for layer in layers.numbers[step.path].flat for option in table]
            site = GemmCall(layers.gemms[step.path], inputs, step.lane)
            return [multiply(site, FittedRecipes.of(own))]

        return rewrite(call, Replacing(replace, [*states, *cached]), states)[0][0]

    def run(calls: Calls, batch: str, assignment: Assignment) -> jax.Array:
        chosen, sites = np.array(assignment, np.int32), calls.numbering(batch).numbers.items()
        index = lambda numbers: passes.iterations(numbers) * len(table) + chosen[numbers]
        return switched(calls, batch, {path: State(fitted_index=index(k)) for path, k in sites})

    return run


def collecting(config_of: Callable[[Assignment], Config]) -> Runner:
    """Runs an assignment as the user will: through `collect`, and jitted if the function is."""
    programs: dict[tuple[Jaxpr, Assignment], Jaxpr] = {}

    @functools.cache
    def wrapped(calls: Calls, assignment: Assignment) -> Callable[..., jax.Array]:
        collected = collect(calls.fn, config_of(assignment), calls.params_argnum)
        return lambda *args: jnp.asarray(collected(*args)[0])

    def run(calls: Calls, batch: str, assignment: Assignment) -> jax.Array:
        call, args, fn = calls.batches[batch], calls.arguments[batch], wrapped(calls, assignment)
        with warnings.catch_warnings():  # What cannot be quantized has been said.
            warnings.filterwarnings("ignore", module="fp8debug")
            if is_one_jit(call.jaxpr.eqns):
                donates = any(call.jaxpr.eqns[0].params["donated_invars"])
                return fn(*(copy.deepcopy(args) if donates or call.signature.changed else args))
            # The same operations as in a call, but a loop is not compiled again for each batch.
            # Pruned as the other passes are, it finds what they compiled.
            if (call.jaxpr, assignment) not in programs:
                programs[call.jaxpr, assignment] = compat.pruned(Call.of(fn, args).jaxpr)
        return Call(programs[call.jaxpr, assignment], call.inputs).execute()[0]

    return run


@dataclasses.dataclass(frozen=True)
class Impact:
    """The rise of a loss, or the KL divergence of logits. Each assignment runs once on a batch."""

    calls: Calls
    run: Runner
    plain: Runner | None = None  # where `run` changes more than the layers
    _kept: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    _measured: dict[tuple[str, Assignment], float] = dataclasses.field(default_factory=dict)

    def __call__(self, assignment: np.ndarray, batches: Iterable[str]) -> np.ndarray:
        """For each batch. What is not finite counts as infinite."""
        values = np.array([self._on(batch, tuple(assignment.tolist())) for batch in batches])
        return np.where(np.isfinite(values), values, np.inf)

    def exact(self, batch: str) -> jax.Array:
        """The result with nothing quantized."""
        if batch in self._kept:
            return self._kept[batch]
        result = (self.plain or self.run)(self.calls, batch, (0,) * len(self.calls.layers.names))
        self.calls.check_finite(divergence(result, result) if result.ndim else result, batch)
        size = result.nbytes + sum(kept.nbytes for kept in self._kept.values())
        if size <= limits.KEPT_BYTES or not self._kept:
            self._kept[batch] = result
        return result

    def _on(self, batch: str, assignment: Assignment) -> float:
        if (batch, assignment) not in self._measured:
            before = self.exact(batch)
            is_changed = any(assignment) or self.plain
            after = self.run(self.calls, batch, assignment) if is_changed else before
            change = divergence(before, after) if after.ndim else float(after) - float(before)
            self._measured[batch, assignment] = float(change)
        return self._measured[batch, assignment]


def each_alone(
    calls: Calls, options: Options, layers: Sequence[int] | None = None, progress: bool = False
) -> np.ndarray:
    """`[batch, option, layer]`: the impact of quantizing one layer, for these layers or for all."""
    run, every = switching(options), np.arange(len(options[0]))
    alone = [every == layer for layer in layers or every]
    harm = np.zeros((len(calls.batches), len(options), len(alone)))
    with progress_bar("Measuring each layer", harm.size, progress) as advance:
        for own, batch in zip(harm, calls.batches, strict=True):
            impact = Impact(calls, run)  # It keeps the logits of this batch alone.
            for option, i in np.ndindex(own.shape):
                (own[option, i],) = impact(alone[i] * (option + 1), [batch])
                advance()
    return harm


@jax.jit
def divergence(logits: jax.Array, changed: jax.Array) -> jax.Array:
    """The mean of KL(softmax(logits), softmax(changed)) over all axes but the last, in nats."""
    log_p, log_q = (jax.nn.log_softmax(z.astype(jnp.float32)) for z in (logits, changed))
    p, shift = jnp.exp(log_p), log_q - log_p
    # Adding q - p, which sums to zero, makes each term positive, so that nothing cancels.
    terms = jnp.where(shift < 1, p * (jnp.expm1(shift) - shift), jnp.exp(log_q) - p * (1 + shift))
    return jnp.where(log_p == -jnp.inf, jnp.exp(log_q), terms).sum(-1).mean()


def standard_error(values: np.ndarray) -> float | None:
    if len(values) < 2 or not np.isfinite(values).all():
        return None
    return float(values.std(ddof=1) / math.sqrt(len(values)))


def bound(values: np.ndarray, confidence: float) -> float:
    """What one more batch stays under with this probability, if such values are normal."""
    margin = (standard_error(values) or 0) * math.sqrt(len(values) + 1)
    quantile = scipy.special.stdtrit(max(len(values) - 1, 1), confidence)
    return float(values.mean() + (quantile * margin if confidence > 0.5 else 0))
