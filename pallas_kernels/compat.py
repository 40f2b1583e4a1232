"""Everything that depends on JAX's internals or on its version."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax
import numpy as np
from jax._src import config as private_config
from jax._src import core as private_core
from jax._src import custom_partitioning_sharding_rule as private_rules
from jax._src import dispatch as private_dispatch
from jax._src import sharding_impls, xla_bridge
from jax._src import util as private_util
from jax._src.interpreters import mlir as private_mlir
from jax.core import ShapedArray
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.passmanager import PassManager
from jax.interpreters import mlir
from jax.typing import DTypeLike
from jaxlib import xla_client

if TYPE_CHECKING:  # Importing Mosaic is slow, and waits for a GPU kernel.
    from jax._src.pallas.mosaic_gpu.core import SomeLayout as SomeLayout
    from jax.experimental.pallas.mosaic_gpu import RefType

Function = Callable[..., Sequence[jax.Array]]
Lowering = private_mlir.LoweringRuleContext
Value = ir.Value
Results = Sequence[Value]
Types = Sequence[jax.ShapeDtypeStruct]
DEVICES, _PARTITIONED = "devices", "fp8debug_partitioned"
# XLA:GPU schedules from the end backwards. Unless told to take a kernel last, it puts ours at the
# end of the step, to overlap a collective there, and holds every watched tensor until then.
_EARLY = {"scheduler_hint": "force_delay"}


class XlaDevice(Protocol):
    """`jax.Device`. jaxlib ships no types for this class or the next."""

    platform: str


class XlaSharding(Protocol):
    is_tiled: Callable[[], bool]
    tile_assignment_dimensions: Callable[[], list[int]]
    tile_assignment_devices: Callable[[], list[int]]


# A device's program, and how its operands and its result are split.
Partition = tuple[bytes, list[XlaSharding], XlaSharding]


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """Strict settings are for the user's code. Ours mixes booleans, integers and floats."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def ref_type(write: bool) -> "RefType":
    """How inline code uses a reference. Before JAX 0.12 it cannot say, and need not."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    use: dict[str, Any] = {"write": write} if hasattr(plgpu.RefType, "write") else {}
    return plgpu.RefType(**use)


def kernel(body: Callable[..., None], out_type: Types, ctas: int, interpret: bool) -> Function:
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams
    from jax.experimental.pallas import mosaic_gpu as plgpu

    return plgpu.kernel(
        body,
        out_type=list(out_type),
        grid=(ctas,),
        grid_names=("cta",),
        # Every layout is stated, so none need be inferred. No memory is both read and written.
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
        ),
        interpret=InterpretGPUParams(detect_races=True) if interpret else None,
    )


@private_util.cache()
def on_addresses(call: Function, *types: jax.ShapeDtypeStruct) -> Function:
    """`call`, which is one Mosaic kernel, lowered once for these types, and run on any arrays.

    Mosaic's runtime hands a kernel the address of each buffer, and never looks at its shape.
    """
    # With the caller's lines in it, an edit to any of them would miss the compilation cache.
    with private_config.traceback_in_locations_limit(0):
        module, results = Compiler("cuda", None, 1).lower(call, types)
    main = ir.SymbolTable(module.operation)["main"].regions[0].blocks[0]
    launch, _ = main.operations
    assert list(launch.operands) == list(main.arguments)
    config = {
        named.name: getattr(named.attr, "value_bytes", None) or named.attr.value
        for named in launch.attributes["mhlo.backend_config"]
    }
    target = launch.attributes["call_target_name"].value

    def early(*operands: jax.Array) -> Sequence[jax.Array]:
        with set_xla_metadata(**_EARLY):
            return jax.ffi.ffi_call(target, results)(*operands, **config)

    return early


def interpreter_found_a_race() -> bool:
    """Before JAX 0.12 the interpreter only prints a race."""
    from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import get_races

    return get_races().races_found


def run_eagerly(primitive: core.Primitive) -> None:
    private_dispatch.simple_impl(primitive)


def result_type(
    shape: Sequence[int], dtype: DTypeLike, inputs: Sequence[ShapedArray]
) -> ShapedArray:
    """The type of an unsharded result that varies over every mesh axis that an input does."""
    varying = frozenset().union(*(aval.mat.varying for aval in inputs))
    sharding = inputs[0].sharding.update(spec=jax.P(*[None] * len(shape)))
    mat = jax.sharding.ManualAxisType(varying=varying)
    return ShapedArray(tuple(shape), dtype, sharding=sharding, manual_axis_type=mat)


def operand_types(ctx: Lowering) -> list[jax.ShapeDtypeStruct]:
    arrays = (aval for aval in ctx.avals_in if isinstance(aval, ShapedArray))
    return [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]


def target_devices(ctx: Lowering) -> Sequence[XlaDevice]:
    """The devices of the backend that is being compiled for, which need not be the default one."""
    backend = ctx.module_context.backend
    return backend.devices() if backend else []


def cuda_capability(device: XlaDevice) -> float | None:
    """None for all but NVIDIA's GPUs. AMD's have the same attribute, with a name in it."""
    capability = getattr(device, "compute_capability", "")
    return float(capability) if capability[:1].isdigit() else None


def lower_as(function: Function, ctx: Lowering, *operands: Value) -> Results:
    """Lowers a primitive as `function`, which need not know that it is inside a `shard_map`."""
    plain = lambda avals: [a.update(manual_axis_type=jax.sharding.ManualAxisType()) for a in avals]
    ctx = ctx.replace(avals_in=plain(ctx.avals_in), avals_out=plain(ctx.avals_out))
    with private_config._check_vma(False), usual_promotion():
        return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)


def lower_apart(function: Function, ctx: Lowering, *operands: Value) -> Results:
    """`lower_as`, as a unit that XLA optimizes once, however many calls the program makes of it."""
    if not is_one_device_alone(ctx):
        return lower_as(function, ctx, *operands)  # XLA would partition each unit on its own.
    return lower_as_call(function, {"compilation_unit": "fp8debug"}, ctx, *operands)


def lower_as_call(
    function: Function, marks: dict[str, str], ctx: Lowering, *operands: Value
) -> Results:
    """`lower_as`, as a call with these marks, which XLA does not inline."""
    results = lower_as(jax.jit(function), ctx, *operands)
    call = results[0].owner
    assert not isinstance(call, ir.Block)
    _mark(call, marks | {"inlineable": "false"})
    _unlocate_calls(call, ctx.module_context.symbol_table)
    return results


def _unlocate_calls(call: Any, symbols: ir.SymbolTable) -> None:
    """Takes the source lines off the calls inside this one.

    JAX 0.10 leaves their table behind when it splits a unit off, and can then loop for ever while
    it inlines them.
    """

    def visit(operation: ir.Operation) -> ir.WalkResult:
        if operation.name == "func.call":
            operation.location = ir.Location.unknown()
            _unlocate_calls(operation, symbols)
        return ir.WalkResult.ADVANCE

    symbols[call.attributes["callee"].value].operation.walk(visit)


def _mark(call: ir.Operation | ir.OpView, marks: dict[str, str]) -> None:
    call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(
        {name: ir.StringAttr.get(value) for name, value in marks.items()}
    )


def _device_count(ctx: Lowering) -> int | None:
    """None where the program says itself what each device does."""
    return getattr(ctx.module_context.axis_context, "num_devices", None)


def is_one_device_alone(ctx: Lowering) -> bool:
    return _device_count(ctx) == 1


def is_for_one_device(ctx: Lowering) -> bool:
    """Whether what is being lowered is the compiler's to leave whole, as in a `shard_map`."""
    context = ctx.module_context.axis_context
    if isinstance(context, sharding_impls.SPMDAxisContext):
        automatic = set(context.mesh.axis_names) - context.manual_axes
        return all(context.mesh.shape[axis] == 1 for axis in automatic)
    return _device_count(ctx) in (1, None)


def can_partition(ctx: Lowering) -> bool:
    """Whether this process will compile the program, with no axis of its mesh manual."""
    is_automatic = isinstance(ctx.module_context.axis_context, sharding_impls.ShardingContext)
    return is_automatic and not ctx.module_context.lowering_parameters.for_export


def partitioned_call(
    ctx: Lowering, operands: Sequence[Value], name: str, rule: str, early: bool
) -> Results:
    """A call that the registered partitioner replaces. `rule` says which axes split alike."""
    (result,) = ctx.avals_out
    types: list[ir.Type] = [
        ir.RankedTensorType.get(result.shape, mlir.dtype_to_ir_type(result.dtype))
    ]
    call = private_mlir.custom_call(
        _PARTITIONED, result_types=types, operands=operands, backend_config=name
    )
    call.attributes["sdy.sharding_rule"] = private_rules.sdy_sharding_rule_to_mlir(
        private_rules.str_to_sdy_sharding_rule(rule), [x.type for x in operands], types
    )
    if early:  # What replaces the call inherits its marks, and loses its own.
        _mark(call, _EARLY)
    return call.results


def register_partitioner(partition: Callable[[bytes, XlaSharding], Partition]) -> None:
    """`partition` gets a call's name, and the sharding of its first operand."""
    register = functools.partial(
        xla_client.register_custom_call_partitioner,
        _PARTITIONED,
        lambda sharding, _shape, _name: sharding,
        lambda _shapes, shardings, _result, _sharding, name: partition(name, shardings[0]),
        lambda _shapes, shardings, _result, name: partition(name, shardings[0])[2],
    )
    register()
    xla_bridge.register_plugin_callbacks(register)


def device_grid(sharding: XlaSharding, rank: int, devices: int) -> np.ndarray:
    """The devices of a compiler's sharding: an axis for each of the array's, and one for copies."""
    if not sharding.is_tiled():
        return np.arange(devices).reshape(*[1] * rank, -1)
    shards = sharding.tile_assignment_dimensions()[:rank]
    return np.reshape(sharding.tile_assignment_devices(), (*shards, -1))


def grid_sharding(grid: np.ndarray) -> XlaSharding:
    """The inverse of `device_grid`."""
    if grid.shape[-1] == grid.size:
        return xla_client.HloSharding.replicate()
    copies = [xla_client.OpSharding.Type.REPLICATED]
    return xla_client.HloSharding.subgroup_with_device_ordering(np.array(grid, np.int64), copies)


class Compiler(NamedTuple):
    """What a partitioner must remember of a lowering, since it is called after that has ended."""

    platform: str
    backend: Any  # an `xla_client.Client`, or None
    devices: int

    @classmethod
    def of(cls, ctx: Lowering, platform: str) -> "Compiler":
        return cls(platform, ctx.module_context.backend, _device_count(ctx) or 1)

    def lower(self, function: Function, types: Types) -> tuple[ir.Module, Types]:
        """One device's module, and its results. Its collectives go over the axis `DEVICES`."""
        mesh: Any = jax.sharding.AbstractMesh((self.devices,), (DEVICES,))
        # The compiler calls this wherever it runs: under the user's mesh it would gain constraints.
        with (
            jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
            private_core.extend_axis_env_nd([(DEVICES, self.devices)]),
            usual_promotion(),
        ):
            jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*types)
            module = private_mlir.build_mlir_module_helper(
                jaxpr,
                name=_PARTITIONED,
                platforms=(self.platform,),
                backend=self.backend,
                axis_context=sharding_impls.SPMDAxisContext(mesh, frozenset([DEVICES])),
            )
        return module, results

    def device_program(self, function: Function, types: Types) -> bytes:
        """What each device runs after partitioning."""
        module, _ = self.lower(function, types)
        with module.context:  # Its source lines would not be in the table of the program around it.
            PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        return private_mlir.module_to_bytecode(module)
