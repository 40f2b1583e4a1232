"""Everything that depends on JAX's internals or on its version."""

import functools
import itertools
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, Self, TypeVar, cast

import jax
import numpy as np
from jax._src import callback as private_callback
from jax._src import config as private_config
from jax._src import core as private_core
from jax._src import debugging as private_debugging
from jax._src import dispatch as private_dispatch
from jax._src import mesh as private_mesh
from jax._src import pjit as private_pjit
from jax._src import pmap as private_pmap
from jax._src import sharding_impls, xla_bridge
from jax._src import source_info_util as private_source_info
from jax._src.interpreters import batching as private_batching
from jax._src.interpreters import partial_eval as private_partial_eval
from jax._src.state.discharge import discharge_state
from jax.core import ShapedArray
from jax.extend import core, source_info_util

NEWEST_TESTED = (0, 12, 1)
if jax.__version_info__[:3] > NEWEST_TESTED:
    warnings.warn(
        "fp8debug reads JAX's programs, and was tested up to JAX {}.{}.{}, ".format(*NEWEST_TESTED)
        + f"not with {jax.__version__}. If something fails, install that version.",
        stacklevel=2,
    )

T = TypeVar("T")
Arrays = list[jax.Array]
Literal = core.Literal
_JAX = os.path.dirname(jax.__file__) + os.sep
DEBUG_EFFECT = private_debugging.debug_effect  # what `jax.effects_barrier` waits for


class Atom(Protocol):
    """A jaxpr's variable or literal. A token's type, unlike an array's, has no shape."""

    aval: ShapedArray


class Eqn(Protocol):
    primitive: core.Primitive
    params: dict[str, Any]
    invars: list[Atom]
    outvars: list[Atom]
    effects: core.Effects
    source_info: private_source_info.SourceInfo
    ctx: private_core.JaxprEqnContext

    def replace(self, *, params: Mapping[str, object]) -> Self: ...


class OpenJaxpr(Protocol):
    constvars: list[Atom]
    invars: list[Atom]
    outvars: list[Atom]
    eqns: list[Eqn]
    debug_info: core.DebugInfo

    def replace(self, **fields: Sequence[Atom | Eqn]) -> Self: ...


class Jaxpr(Protocol):
    """A closed jaxpr: `ClosedJaxpr` in JAX 0.10, and plain `Jaxpr` since."""

    jaxpr: OpenJaxpr
    consts: Arrays
    eqns: list[Eqn]
    in_avals: list[ShapedArray]
    out_avals: list[ShapedArray]
    effects: core.Effects


def closed(jaxpr: Any, consts: Sequence[jax.Array] | None = None) -> Jaxpr:
    """`jaxpr` with constants attached. In JAX 0.10 some containers hold an open one."""
    held = getattr(jaxpr, "consts", []) if consts is None else consts
    return cast(Jaxpr, core.ClosedJaxpr(getattr(jaxpr, "jaxpr", jaxpr), held))


def traced(fn: Callable[..., T], *args: object) -> tuple[Jaxpr, T]:
    """The function's jaxpr, and its result with a `ShapeDtypeStruct` for each array."""
    jaxpr, result = jax.make_jaxpr(fn, return_shape=True)(*args)
    return cast(Jaxpr, jaxpr), result


def numbers_as_written(even_if_exact: bool = False) -> AbstractContextManager[object]:
    """In it, a Python number that 16 bits would change is traced with its cast.

    JAX folds that cast, so that `x * 0.999` is `x * 1` in a jaxpr.
    """
    return _folding_switch()("all" if even_if_exact else "inexact")


@functools.cache
def _folding_switch() -> Any:
    """Made at its first use, since a new kind of context empties JAX's caches."""
    switch, rules = jax.make_user_context(""), private_partial_eval.const_fold_rules
    fold = rules[jax.lax.convert_element_type_p]

    def fold_if_exact(consts: list[Any], *rest: Any) -> list[Any] | None:
        folded: Any = fold(consts, *rest)
        if switch.value and folded and folded[0].dtype in (jax.dtypes.bfloat16, np.float16):
            is_exact = np.array_equal(np.real(consts[0]), np.float64(folded[0]), equal_nan=True)
            return folded if is_exact and switch.value != "all" else None
        return folded

    rules[jax.lax.convert_element_type_p] = fold_if_exact
    return switch


def evaluate(jaxpr: Jaxpr, inputs: Sequence[jax.Array]) -> Arrays:
    """Runs a jaxpr unchanged."""
    return core.jaxpr_as_fun(jaxpr)(*inputs)


def pruned(jaxpr: Jaxpr) -> Jaxpr:
    """Without what no output depends on. Equations that shared a body still do."""
    body = cast(core.Jaxpr, jaxpr.jaxpr)
    used = [True] * len(body.outvars)
    return closed(private_partial_eval.dce_jaxpr(body, used, instantiate=True)[0], jaxpr.consts)


def discharged(jaxpr: Any) -> Jaxpr:
    """With plain arrays in place of the refs that it makes itself."""
    return closed(discharge_state(jaxpr, should_discharge=False, lower=False))


def inner_jaxprs(eqn: Eqn) -> list[Jaxpr]:
    """Every jaxpr that an equation holds, whatever its primitive."""
    if eqn.primitive.name == "call_hi_primitive":  # It is Python until the program is lowered.
        expand = functools.partial(eqn.primitive.to_lojax, **eqn.params)
        with eqn.ctx.manager:
            return [traced(expand, *(atom.aval for atom in eqn.invars))[0]]
    return [closed(jaxpr) for jaxpr in core.jaxprs_in_params(eqn.params)]


def bind(eqn: Eqn, inputs: Sequence[jax.Array]) -> Arrays:
    """Applies an equation, unchanged, to new inputs."""
    result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


@contextmanager
def context_of(eqn: Eqn) -> Iterator[None]:
    """Gives what is bound inside it the equation's source line, name stack and mesh."""
    info = eqn.source_info
    stack = source_info_util.current_name_stack() + info.name_stack
    with source_info_util.user_context(info.traceback, name_stack=stack), eqn.ctx.manager:
        yield


@functools.cache
def primitives_of_jax() -> frozenset[str]:
    """The names of the primitives that JAX itself defines."""
    modules = [m for name, m in list(sys.modules.items()) if name.startswith("jax._src.")]
    found = (value for module in modules for value in list(vars(module).values()))
    return frozenset(value.name for value in found if issubclass(type(value), core.Primitive))


def is_jit(fn: object) -> bool:
    """Whether `jax.jit` itself made it."""
    return type(fn).__name__ == "PjitFunction"


def jit_options(fn: object) -> dict[str, Any] | None:
    """What a wrapper takes over from a function that `jax.jit` or `nnx.jit` made."""
    if not (info := getattr(getattr(fn, "jitted_fn", fn), "_jit_info", None)):
        return None
    names = "static_argnums", "static_argnames", "donate_argnums", "donate_argnames"
    options = {name: getattr(info, name) for name in names}
    compiler = dict(info.compiler_options_kvs)
    return options | {"compiler_options": compiler} if compiler else options


def pass_for_jit(fn: Callable[..., object], jitted: object) -> None:
    """Gives a plain function the methods of a jitted one, and what `jit_options` reads."""
    for name in ("lower", "trace", "eval_shape", "clear_cache", "jitted_fn", "_jit_info", "_fun"):
        if hasattr(jitted, name):
            setattr(fn, name, getattr(jitted, name))


def nestable(fn: Callable[..., T]) -> Callable[..., T]:
    """`fn` without the compiler options of its jit, which JAX refuses inside another trace."""
    info = getattr(fn, "_jit_info", None)
    if not (info and info.compiler_options_kvs):
        return fn
    return private_pjit._cpp_pjit(fn._fun, info._replace(compiler_options_kvs=()))  # pyright: ignore


def is_transposed(eqn: Eqn) -> bool:
    """Whether reverse-mode differentiation put the equation in the backward pass."""
    return any(
        isinstance(entry, private_source_info.Transform) and entry.name == "transpose"
        for entry in eqn.source_info.name_stack.stack
    )


def scan_split(eqn: Eqn, inputs: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """A scan's inputs as its constants, its carry and its stacked arrays."""
    params, items = eqn.params, list(inputs)
    if "ft_in" in params:
        consts, carry = map(len, params["ft_in"].unpack()[:2])
    else:
        consts, carry = params["num_consts"], params["num_carry"]
    return items[:consts], items[consts : consts + carry], items[consts + carry :]


def while_split(eqn: Eqn, inputs: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """A while loop's inputs as its condition's constants, its body's constants and its carry."""
    first, items = eqn.params["cond_nconsts"], list(inputs)
    second = first + eqn.params["body_nconsts"]
    return items[:first], items[first:second], items[second:]


def varying_axes(aval: ShapedArray) -> frozenset[str]:
    """The `shard_map` axes over which a type varies. Empty under `check_vma=False`."""
    return frozenset(aval.mat.varying) if hasattr(aval, "mat") else frozenset()


def manual_axes() -> tuple[str, ...]:
    """The axes of the `shard_map`s around the current trace."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def pmap_axes() -> tuple[str, ...]:
    """Those of them that a `pmap` made, which only the Python stack tells from the others."""
    if not (axes := manual_axes()) or tracks_varying_axes():
        return ()
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return axes if any(frame.f_globals is vars(private_pmap) for frame in frames) else ()


def is_from_pmap(eqn: Eqn) -> bool:
    frames = eqn.source_info.traceback.frames if eqn.source_info.traceback else []
    return any(frame.file_name == private_pmap.__file__ for frame in frames)


def tracks_varying_axes() -> bool:
    """Whether the `shard_map` around the current trace has `check_vma=True`."""
    return bool(private_config._check_vma.value)


def barrier_of_this_thread() -> Callable[[], None]:
    """This thread's `jax.effects_barrier`, for another to call: JAX keeps one for each."""
    state = vars(private_dispatch.runtime_tokens)

    def wait() -> None:
        for token in list(state["output_runtime_tokens"].values()):
            token.block_until_ready()

    return wait


def frames_of(eqn: Eqn) -> list[tuple[str, int, int]]:
    """(file, line, column) of each frame outside JAX and Flax, innermost first."""
    frames = private_source_info.user_frames(eqn.source_info.traceback)
    return [(frame.file_name, frame.start_line, frame.start_column) for frame in frames]


def entry_of(eqn: Eqn) -> str:
    """The function of JAX that other code called to make an equation, such as "einsum"."""
    frames = eqn.source_info.traceback.frames if eqn.source_info.traceback else ()
    inside = [*itertools.takewhile(lambda frame: frame.file_name.startswith(_JAX), frames)]
    return inside[-1].function_name if inside else ""


def maker_of(eqn: Eqn) -> str:
    """The innermost file outside JAX that made an equation, be it one of Flax's hidden ones."""
    codes = eqn.source_info.traceback.raw_frames()[0] if eqn.source_info.traceback else ()
    return next((code.co_filename for code in codes if not code.co_filename.startswith(_JAX)), "")


def scopes_of(eqn: Eqn) -> list[str]:
    """The names on an equation's name stack, those of transforms such as `jvp` included."""
    return [entry.name for entry in eqn.source_info.name_stack.stack]


def file_of(jaxpr: Jaxpr) -> str:
    """The file that defines the function a jaxpr was traced from, or an empty string."""
    return jaxpr.jaxpr.debug_info.func_filename or ""


def kernel_name(eqn: Eqn) -> str:
    """That of a Pallas kernel's call or function, or of a primitive that JAX expands late."""
    if eqn.primitive.name == "pallas_call":
        return eqn.params.get("name") or eqn.params["jaxpr"].debug_info.func_name
    return type(eqn.params["_prim"]).__name__ if "_prim" in eqn.params else ""


def bind_compiled(eqn: Eqn, inputs: Sequence[jax.Array]) -> Arrays:
    """`bind` that finds a jit's existing executable: JAX 0.10 tells no mesh from an empty one."""
    if jax.__version_info__ >= (0, 11) or not jax.sharding.get_abstract_mesh().empty:
        return bind(eqn, inputs)
    setting = private_config.abstract_mesh_context_manager
    previous = setting.swap_local(private_config.config_ext.unset)
    try:
        return bind(eqn, inputs)
    finally:
        setting.set_local(previous)


def is_eager() -> bool:
    """Whether no transformation is under way, so that every array is concrete."""
    return private_core.trace_ctx.is_top_level()


def is_staging() -> bool:
    """Whether a program is being built, as under `jit`, and not run, as under a bare `grad`."""
    trace = private_core.trace_ctx.trace
    while trace is not None and not isinstance(trace, private_partial_eval.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


@contextmanager
def without_mesh() -> Iterator[None]:
    """Leaves the mesh that `jax.set_mesh` set, for a program that runs on one device."""
    with (
        sharding_impls._internal_use_concrete_mesh(private_mesh.empty_concrete_mesh),
        jax.sharding.use_abstract_mesh(private_mesh.empty_abstract_mesh),
    ):
        yield


def has_cpu_device() -> bool:
    """It has none under `JAX_PLATFORMS=cuda`."""
    return "cpu" in xla_bridge.backends()


def lower_bare_callback(
    ctx: Any, callback: Callable[..., None], operands: Sequence[Any]
) -> Sequence[object]:
    """What `jax.debug.callback` lowers to, except that the callback is given NumPy's arrays."""
    return private_callback.emit_python_callback(
        ctx,
        lambda *arrays: callback(*arrays) or (),
        None,
        list(operands),
        ctx.avals_in,
        [],
        has_side_effect=True,
        returns_token=False,
        sharding=private_callback._callback_op_sharding(ctx.module_context.axis_context, None, []),
    )[0]


def _vmap_trace() -> private_batching.BatchTrace | None:
    trace = private_core.trace_ctx.trace
    return trace if isinstance(trace, private_batching.BatchTrace) else None


def is_vmapping() -> bool:
    """Whether a `vmap` is the innermost transformation."""
    return _vmap_trace() is not None


def mapped_inputs(inputs: Sequence[jax.Array]) -> list[int]:
    """Those that a `vmap` maps, if that is the innermost transformation."""
    trace = _vmap_trace()
    return [i for i, x in enumerate(inputs) if trace and trace.to_batch_info(x)[1] is not None]


def outside_vmap(run: Callable[[Jaxpr, Arrays], Arrays], jaxpr: Any, inputs: Arrays) -> Arrays:
    """Applies the innermost `vmap` to a jaxpr, and has `run` evaluate that for the whole batch."""
    trace = _vmap_trace()
    assert trace
    values, axes = zip(*map(trace.to_batch_info, inputs), strict=True)
    batched, axes = private_batching.batch_jaxpr2(jaxpr, trace.axis_data, axes)
    with private_core.set_current_trace(trace.parent_trace):
        outputs = zip(run(cast(Jaxpr, batched), list(values)), axes, strict=True)
    return [
        x if axis is None else private_batching.BatchTracer(trace, x, axis) for x, axis in outputs
    ]
