"""A function's `Call` on each of some batches, and the numbers of its layers."""

import dataclasses
import functools
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Self

import jax
import numpy as np
from jax.typing import ArrayLike

from fp8debug.compat import Jaxpr
from fp8debug.messages import typed
from fp8debug.planning.arguments import Batch
from fp8debug.program import te_layers
from fp8debug.program.call import Call, Function
from fp8debug.program.ir.containers import Control, Path
from fp8debug.program.ir.dtypes import is_float
from fp8debug.program.ir.tracing import Input, is_array, is_nnx_object
from fp8debug.program.matmuls import reasons, sites
from fp8debug.program.matmuls.gemm import Gemm
from fp8debug.program.matmuls.matmul import Iteration
from fp8debug.program.matmuls.parameters import Argnums
from fp8debug.program.matmuls.reasons import Reason


@dataclasses.dataclass(frozen=True, eq=False)
class Numbering:
    """The layers of one program that can be scored."""

    names: tuple[str, ...]
    flops: np.ndarray  # of each layer's forward product
    gemms: Mapping[Path, Gemm]
    numbers: Mapping[Path, np.ndarray]  # the layer that a site is at each iteration of its loops

    @classmethod
    def of(cls, call: Call, order: tuple[str, ...], which: str) -> Self:
        """With an `order` of names, the call must have the same layers, and numbers them alike."""
        unfit = {gemm.site: reason for gemm in call.matmuls.sites if (reason := _why_unfit(gemm))}
        matmuls = call.matmuls.skipping(unfit)
        sites.check(matmuls, lambda message: warnings.warn(message, stacklevel=2))
        flops = {layer: site.flops for site in sites.describe(matmuls) for layer in site.layers}
        check_same_layers(names := order or tuple(flops), flops, which)

        def numbered(gemm: Gemm) -> np.ndarray:
            found = np.array([names.index(gemm.layer(i)) for i in gemm.iterations()], np.int32)
            return found.reshape([loop.length for loop in gemm.loops])

        gemms = {gemm.path: gemm for gemm in matmuls.sites}
        numbers = {path: numbered(gemm) for path, gemm in gemms.items()}
        return cls(names, np.array([flops[name] for name in names], float), gemms, numbers)

    def runs(self, path: Path) -> Iterator[tuple[Iteration, int]]:
        """Each iteration of a site with its layer. Shards agree, so the first stands for all."""
        every = np.ndenumerate(self.numbers[path])
        return ((at, int(layer)) for at, layer in every if self.gemms[path].is_first_shard(at))

    @functools.cached_property
    def places(self) -> list[tuple[Gemm, Iteration]]:
        """For each layer, where it first runs."""
        runs = [(k, (gemm, at)) for path, gemm in self.gemms.items() for at, k in self.runs(path)]
        first = dict(reversed(runs))
        return [first[layer] for layer in range(len(self.names))]

    @functools.cached_property
    def groups(self) -> list[list[int]]:
        """The layers that multiply one and the same activation, as q, k and v do."""
        groups: dict[Hashable, list[int]] = {}
        for layer, (gemm, at) in enumerate(self.places):
            x, tensors = gemm.matmul.operand(gemm.sides["activation"]), gemm.tensors
            key = x.number, gemm.loops, at, tensors["activation"], tensors["weight"].shape[2]
            groups.setdefault(key, []).append(layer)
        return list(groups.values())


@dataclasses.dataclass(frozen=True, eq=False)
class Calls:
    """Of a loss or of logits. Batches of one shape share a jaxpr, and all number layers alike."""

    fn: Function
    params_argnum: Argnums
    arguments: Mapping[str, Sequence[object]]  # by the batch's name, the parameters first
    batches: Mapping[str, Call]
    numberings: Mapping[Jaxpr, Numbering]

    @classmethod
    def of(
        cls,
        fn: Function,
        params: object,
        batches: Mapping[str, Batch],
        params_argnum: Argnums = 0,
        loss: "Calls | None" = None,
    ) -> Self:
        """Beside the calls of a `loss`, `fn` gives logits, and must have the same layers."""
        keyword, order = ("logits_fn", loss.layers.names) if loss else ("loss_fn", ())
        if not callable(fn):
            raise TypeError(
                f"{keyword} must be a function of (params, *batch), not {type(fn).__name__}."
            )
        seen: list[tuple[object, Call]] = []
        calls, numberings = {}, {}
        for name, batch in batches.items():
            leaves, tree = jax.tree.flatten(batch, is_leaf=is_nnx_object)
            kind = tree, [jax.typeof(x) if is_array(x) else (type(x), x) for x in leaves]
            if not (call := next((call for other, call in seen if other == kind), None)):
                call = Call.of(fn, (params, *batch))
                _check_result(call.signature.result, is_logits=bool(loss))
                call = te_layers.opened(call.with_weights(params_argnum))
                which = "All batches" if seen else f"loss_fn and {keyword}"
                numberings[call.jaxpr] = Numbering.of(call, order, which)
                order = numberings[call.jaxpr].names
                seen.append((kind, call))
            placed = zip(tree.flatten_up_to(call.signature.args[1:]), leaves, strict=True)
            own = {place.index: leaf for place, leaf in placed if isinstance(place, Input)}
            calls[name] = call.with_values([own.get(i, x) for i, x in enumerate(call.inputs)])
        arguments = {name: (params, *batch) for name, batch in batches.items()}
        return cls(fn, params_argnum, arguments, calls, numberings)

    def only(self, batches: Iterable[str]) -> Self:
        return dataclasses.replace(self, batches={name: self.batches[name] for name in batches})

    def numbering(self, batch: str) -> Numbering:
        return self.numberings[self.batches[batch].jaxpr]

    @property
    def layers(self) -> Numbering:
        """As the first batch has them."""
        return self.numbering(next(iter(self.batches)))

    def check_finite(self, value: ArrayLike, batch: str) -> None:
        """`value` is the batch's loss, or a number that is finite if its logits are."""
        if not np.isfinite(value):
            what = "A logit" if self.batches[batch].jaxpr.out_avals[0].shape else "The loss"
            raise ValueError(
                f"{what} is not finite ({np.asarray(value).item()}) on {batch}, with nothing "
                "quantized. fd.find_nonfinite tells where that starts."
            )


def check_same_layers(first: Iterable[str], second: Iterable[str], which: str) -> None:
    if odd := sorted(set(first) ^ set(second)):
        raise ValueError(
            f"{which} must have the same layers, but only one has {', '.join(map(repr, odd[:5]))}."
        )


def _check_result(result: object, is_logits: bool) -> None:
    shape = result.shape if isinstance(result, jax.ShapeDtypeStruct) and is_float(result) else None
    found = jax.tree.map(lambda leaf: typed(leaf.dtype, leaf.shape), result)
    if not is_logits and shape != ():
        raise TypeError(
            f"loss_fn must return one floating-point scalar, not {found}. "
            "Take the mean, and drop any auxiliary outputs."
        )
    if is_logits and (not shape or shape[-1] < 2):
        raise TypeError(
            "logits_fn must return one floating-point array with two or more classes along "
            f"its last axis, not {found}."
        )


def _why_unfit(gemm: Gemm) -> Reason | None:
    scope, weight = gemm.site.scope, gemm.site.weight
    if (gemm.audit and gemm.audit.is_quantized) or (weight and weight.is_stored_narrow):
        return reasons.QUANTIZED
    if scope.within(Control.WHILE):
        return reasons.IN_WHILE
    return reasons.IN_CUSTOM_RULE if gemm.is_kernel or scope.within(Control.CUSTOM) else None
