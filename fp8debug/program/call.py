"""`Call`: a function traced on its arguments. Everything that fp8debug does starts from one."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax.core import Tracer

from fp8debug import compat
from fp8debug.compat import Arrays, Atom, Eqn, Jaxpr
from fp8debug.program.casts.recognizer import Cast
from fp8debug.program.ir import containers
from fp8debug.program.ir.containers import Control, Path
from fp8debug.program.ir.graph import ARGUMENT, Graph
from fp8debug.program.ir.primitives import PARTS, Nature, named
from fp8debug.program.ir.tracing import Signature, is_ref, trace
from fp8debug.program.ir.walker import walk
from fp8debug.program.matmuls.gemm import Gemm
from fp8debug.program.matmuls.inventory import Matmuls
from fp8debug.program.matmuls.parameters import Argnums, Parameters
from fp8debug.program.processes import in_step

Function = Callable[..., object]


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A jaxpr with its inputs. Each view of it is worked out when it is first asked for."""

    jaxpr: Jaxpr
    inputs: Arrays
    parameters: Parameters = dataclasses.field(default_factory=Parameters)
    signature: Signature = dataclasses.field(default_factory=Signature)
    gradients: tuple[int, ...] = ()  # the inputs whose gradients follow the function's own outputs
    at: Path = ()  # where the jaxpr lies, if it is a part of a larger program
    device: str | None = None  # the platform whose matmuls it is judged with, if not this one

    @classmethod
    def of(
        cls, fn: Function, args: Sequence[object], kwargs: Mapping[str, object] | None = None
    ) -> Self:
        jaxpr, inputs, signature = trace(fn, args, kwargs)
        return cls(jaxpr, inputs, signature=signature)

    def with_weights(self, params_argnum: Argnums | None, params: object = None) -> Self:
        """The call, with the parameters after which its layers are named."""
        found = Parameters.of(self.jaxpr, self.inputs, self.signature, params_argnum, params)
        return dataclasses.replace(self, parameters=found)

    def with_values(self, inputs: Sequence[jax.Array], consts: Arrays | None = None) -> Self:
        """The same program on other arrays of the same types. What was worked out is kept."""
        other = copy.copy(self)
        jaxpr = self.jaxpr if consts is None else compat.closed(self.jaxpr, consts)
        vars(other).update(jaxpr=jaxpr, inputs=list(inputs))
        return other

    def retraced(self, run: Callable[[Self], Arrays]) -> Self:
        """The call whose program is what `run` does with this one."""
        jaxpr, _ = compat.traced(lambda *inputs: run(self.with_values(inputs)), *self.inputs)
        return dataclasses.replace(self, jaxpr=jaxpr)

    def without_refs(self) -> Self:
        """With arrays for the refs that it makes, so that what they hold can be followed."""
        if not self.graph.named({"new_ref", "empty_ref"}):
            return self
        for node in self.graph.nodes.values():  # JAX would drop a custom derivative's rule.
            is_custom = any(caller.primitive.name.startswith("custom_") for caller in node.callers)
            if is_custom and any(map(is_ref, node.in_avals)):
                raise TypeError(f"Use an array, not a Ref, in a custom derivative: {node.source}.")
        return dataclasses.replace(self, jaxpr=compat.discharged(self.jaxpr))

    def lifted(self) -> Self:
        """The call with its closed-over weights and tracers as further inputs, after its own."""
        consts, count = self.jaxpr.consts, len(self.inputs)
        leaves = [self.parameters.by_identity.get(id(const)) for const in consts]
        lifted = [i for i, const in enumerate(consts) if leaves[i] or isinstance(const, Tracer)]
        if not lifted:
            return self

        def run(call: Call) -> Arrays:
            given = dict(zip(lifted, call.inputs[count:], strict=True))
            closed = [given.get(i, const) for i, const in enumerate(consts)]
            return call.with_values(call.inputs[:count], closed).run()

        places = {count + n: leaves[i] for n, i in enumerate(lifted)}
        parameters = dataclasses.replace(
            self.parameters,
            by_input=self.parameters.by_input | {i: leaf for i, leaf in places.items() if leaf},
            closed_over=frozenset(i for i, leaf in places.items() if not leaf),
        )
        inputs = [*self.inputs, *(consts[i] for i in lifted)]
        return dataclasses.replace(self, inputs=inputs, parameters=parameters).retraced(run)

    def run(self) -> Arrays:
        """The outputs, with nothing changed."""
        return compat.evaluate(self.jaxpr, self.inputs)

    def execute(self, donates: bool = False) -> Arrays:
        """The same from the host, with the executables that calling the function would use."""

        def visit(_: int, eqn: Eqn, inputs: Arrays) -> Arrays:
            is_call = containers.control_of(eqn) in (Control.CALL, Control.CUSTOM)
            if is_call and eqn.primitive.name != "jit":
                return walk(containers.bodies(eqn)[0], inputs, visit)
            if not donates and (donated := eqn.params.get("donated_invars")):
                pairs = zip(inputs, donated, strict=True)
                inputs = [jnp.copy(x) if is_donated else x for x, is_donated in pairs]
            if mesh and any(map(_is_on_a_mesh, eqn.outvars)):
                with jax.set_mesh(mesh), compat.context_of(eqn):
                    return in_step(compat.bind_compiled(eqn, inputs))
            return in_step(compat.bind_compiled(eqn, inputs))

        mesh = self.missing_mesh()
        return walk(self.jaxpr, self.inputs, visit)

    def missing_mesh(self) -> jax.sharding.Mesh | None:
        """The arguments' mesh, if it must be set for operations to run one by one.

        A jit takes its devices from its arguments, but a lone operation may have none to ask.
        """
        arrays = (x for x in self.inputs if isinstance(x, jax.Array) and not isinstance(x, Tracer))
        meshes = (getattr(array.sharding, "mesh", None) for array in arrays)
        mesh = next((mesh for mesh in meshes if mesh and mesh.explicit_axes), None)
        return mesh if jax.sharding.get_abstract_mesh().empty else None

    @functools.cached_property
    def arguments(self) -> list[str]:
        """The path of each input, such as `args[0]['w']`."""
        return self.signature.input_paths

    @functools.cached_property
    def outputs(self) -> list[str]:
        """What each output is called."""
        gradients = (f"the gradient of {self.arguments[i]}" for i in self.gradients)
        return [*self.signature.output_paths, *gradients]

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph(self.jaxpr, self.device)

    @functools.cached_property
    def matmuls(self) -> Matmuls:
        return Matmuls.of(self.jaxpr, self.parameters)

    @functools.cached_property
    def casts(self) -> list[Cast]:
        """The program's own casts to 8 bits or fewer, in its order."""
        wirings = self.matmuls.expressions.equations.values()
        results = dict.fromkeys(wiring.outputs[0] for wiring in wirings if wiring.outputs)
        return [cast for codes in results if (cast := Cast.of(codes))]

    @functools.cached_property
    def latest_gemm(self) -> dict[Path, Gemm]:
        """For each operation, its own GEMM of a weight, or else the latest one upstream of it."""
        found: dict[Path, Gemm] = {}
        for path, node in self.graph.nodes.items():
            if gemm := self.matmuls.of_weights.get(path):
                found[path] = gemm
            elif before := [found[source] for source in node.sources if source in found]:
                found[path] = max(before, key=lambda gemm: gemm.path)
        return found

    def layer(self, path: Path) -> str | None:
        """An operation's own layer, or else, in the forward pass, the latest one upstream of it."""
        gemm = self.latest_gemm.get(path)
        is_late = path in self.graph.transposed or path in self.graph.optimizer
        return gemm.layer() if gemm and (gemm.path == path or not is_late) else None

    def argument_behind(self, path: Path) -> str | None:
        """The argument that an operation's result is, but for scaling, clipping and layout."""
        while (node := self.graph.nodes.get(path)) and node.name in _RESCALES:
            if len(sources := node.operands[self.graph.main_operand(path)]) != 1:
                return None
            (path,) = sources
        return self.arguments[path[1]] if path[0] == ARGUMENT else None


def _is_on_a_mesh(var: Atom) -> bool:
    return hasattr(var.aval, "sharding") and not var.aval.sharding.mesh.empty


_RESCALES = PARTS | named(Nature.SCALE, Nature.CLIP, Nature.ROUND) | {"bitcast_convert_type"}
