"""A GEMM: a site, a role, the views of its operands, and a way to multiply."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8debug import compat
from fp8debug.compat import Arrays
from fp8debug.config.rules import GEMMS
from fp8debug.names import LayerId
from fp8debug.numerics.view import View
from fp8debug.program.ir.containers import Path
from fp8debug.program.ir.expressions import Expression
from fp8debug.program.matmuls import geometry
from fp8debug.program.matmuls.audit import Audit
from fp8debug.program.matmuls.forms import Convolution
from fp8debug.program.matmuls.geometry import FORWARD, Tensor
from fp8debug.program.matmuls.matmul import Iteration, Loop, Matmul
from fp8debug.program.matmuls.pairing import Role

Operands = Mapping[str, jax.Array]
RESULTS = {"fprop": "output", "dgrad": "dgrad", "wgrad": "wgrad"}


@dataclasses.dataclass(frozen=True, eq=False)
class Gemm:
    matmul: Matmul  # its own equation
    site: Matmul  # the forward product that it is, or belongs to
    role: Role
    side: int  # which operand is the role's second: the weight, or a wgrad's activation
    site_loops: Mapping[Path, int]  # which of its own loops stands for each of the site's
    reports: tuple[str, ...] = ()  # the tensors that are measured here, and at no other GEMM
    audit: Audit | None = None
    # The site's forward inputs, where a backward GEMM can reach them: some probes need all three.
    forward_inputs: tuple[Expression, ...] = ()

    @classmethod
    def of(cls, site: Matmul, role: Role = "fprop") -> Self:
        """A GEMM in the site's own equation."""
        loops = {loop.path: i for i, loop in enumerate(site.loops)}
        return cls(site, site, role, site.side, loops, FORWARD)

    @property
    def path(self) -> Path:
        return self.matmul.path

    @property
    def loops(self) -> tuple[Loop, ...]:
        return self.matmul.loops

    @property
    def sides(self) -> dict[str, int]:
        return dict(zip(GEMMS[self.role], (1 - self.side, self.side), strict=True))

    @property
    def result(self) -> str:
        return RESULTS[self.role]

    def iterations(self) -> Iterator[Iteration]:
        return self.matmul.iterations()

    def at(self, iteration: Sequence[int]) -> dict[Path, int]:
        """The site's iteration that one of its own stands for."""
        return {path: iteration[own] for path, own in self.site_loops.items()}

    def is_first_shard(self, iteration: Sequence[int]) -> bool:
        """Among the shards that share a layer: all of them, or those of one stage of a pipeline."""
        shards = (loop.shard(i) for loop, i in zip(self.loops, iteration, strict=True))
        places = (item for shard in shards for item in shard.items())
        return not any(place.start for axis, place in places if axis not in self.site.stage_axes)

    def id(self, iteration: Sequence[int] | None = None) -> LayerId:
        """The layer at one iteration of `loops`; with None, the stack."""
        return self.site.id(None if iteration is None else self.at(iteration))

    def layer(self, iteration: Sequence[int] | None = None) -> str:
        return str(self.id(iteration))

    def names(self, iteration: Sequence[int]) -> tuple[str, str, str]:
        """Those on which a rule's pattern is tried: the leaf's, the stack's and the layer's."""
        return self.id().path, self.layer(), self.layer(iteration)

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Its own three as it has them, and the site's other three as the forward product does."""
        tensors = geometry.tensors_of(self.site)
        avals = [self.matmul.operand(side).aval for side in self.sides.values()]
        avals.append(self.matmul.eqn.outvars[0].aval)
        own = zip((*self.sides, self.result), avals, strict=True)
        for (name, aval), view in zip(own, self._views(tensors), strict=True):
            tensors[name] = tensors[name].held_as(aval.shape, aval.dtype, view)
        return tensors

    def _views(self, forward: Mapping[str, Tensor]) -> Sequence[View]:
        form, second = self.matmul.form, [*self.sides][1]
        assert form
        shape = self.matmul.operand(self.side).aval.shape
        is_unchanged = shape == forward[second].type.shape
        if isinstance(form, Convolution) and is_unchanged:
            return [forward[name].view for name in (*self.sides, self.result)]
        views = form.views(self.side)
        assert views
        like = forward[second].view
        if self.role == "wgrad" and is_unchanged and set(views.second.columns) == set(like.rows):
            views = form.views(self.side, like.order) or views
        first = views.first.T if self.role == "wgrad" else views.first
        return first, views.second if self.role == "fprop" else views.second.T, views.result

    def as_forward(self, name: str) -> tuple[Tensor, tuple[int, ...] | None]:
        """A tensor in the forward product's layout if a transposition gives that, and this."""
        own, forward = self.tensors[name], geometry.tensors_of(self.site)[name]
        lengths = lambda t: [
            [t.type.shape[i] for i in g] for g in (t.view.batch, t.view.rows, t.view.columns)
        ]
        if own.view == forward.view or lengths(own) != lengths(forward):
            return own, None
        order = np.array(own.view.order)[np.argsort(forward.view.order)]
        return forward.held_as(forward.type.shape, own.type.dtype, forward.view), tuple(
            order.tolist()
        )

    def operands(self, inputs: Sequence[jax.Array]) -> dict[str, jax.Array]:
        assert self.matmul.form
        return {name: inputs[self.matmul.form.operands[side]] for name, side in self.sides.items()}

    def offsets(self, inputs: Sequence[jax.Array]) -> jax.Array | None:
        """In a grouped product, the first row of each expert, and then the end of the last."""
        form = self.matmul.form
        return form.offsets(inputs) if form and form.offsets else None

    @property
    def is_kernel(self) -> bool:
        return bool(self.matmul.form and self.matmul.form.is_opaque)

    def multiply(self, operands: Operands, inputs: Sequence[jax.Array]) -> Arrays:
        """The equation's outputs, with these in place of its operands.

        If they are wider than the program's, the product is exact but for its last rounding.
        """
        eqn, form, inputs = self.matmul.eqn, self.matmul.form, list(inputs)
        assert form
        is_wider = False
        for name, side in self.sides.items():
            inputs[form.operands[side]] = operands[name]
            is_wider |= operands[name].dtype != self.matmul.operand(side).aval.dtype
        if not is_wider:
            return compat.bind(eqn, inputs)
        for position in form.operands:
            inputs[position] = inputs[position].astype(jnp.float32)
        exact = {
            "precision": (lax.Precision.HIGHEST,) * 2,
            "preferred_element_type": np.dtype("float32"),
        }
        return compat.bind(eqn.replace(params=eqn.params | exact), inputs)

    def forward(self) -> "Gemm":
        return Gemm.of(self.site)

    def derivative(self, role: Role) -> "Gemm":
        """A backward GEMM of the site that no equation holds. It takes the forward one's inputs."""
        return _Derivative.of(self.site, role)


class _Derivative(Gemm):
    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        return geometry.tensors_of(self.site)

    def multiply(self, operands: Operands, inputs: Sequence[jax.Array]) -> Arrays:
        forward, (_, given) = self.forward(), self.sides
        wanted = "activation" if given == "weight" else "weight"
        at = forward.operands(inputs)[wanted]
        if any(x.dtype != self.tensors[name].type.dtype for name, x in operands.items()):
            at = at.astype(jnp.float32)
        product = lambda x: forward.multiply({wanted: x, given: operands[given]}, inputs)[0]
        y, pull = jax.vjp(product, at)
        return list(pull(operands["gradient"].astype(y.dtype)))
