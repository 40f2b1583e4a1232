"""Runs a whole function: its kernels as PTX, and the float arithmetic around them in NumPy.

JAX's CPU backend would flush subnormals there, and a GPU does not.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from kernel import offline
from kernel.ptx import compiler, machine, memory

from pallas_kernels import dispatch, mosaic_shell, quotient, sharded

_IN_NUMPY = {
    **{name: getattr(np, name) for name in ("add", "abs", "sqrt", "log", "log2", "exp2", "square")},
    **{"sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "eq": np.equal, "ne": np.not_equal},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"shift_left": np.left_shift, "shift_right_arithmetic": np.right_shift},
}
_CALLS = {
    "jit": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
_MOVES = {
    *("bitcast_convert_type", "broadcast_in_dim", "concatenate", "pad", "slice"),
    *("split", "squeeze", "stack", "transpose", "unstack"),
}


def on_gpu(fn, *arrays):
    """`fn(*arrays)` in NumPy arrays, with every kernel run as Mosaic compiles it for Hopper."""
    jaxpr, types = jax.make_jaxpr(fn, return_shape=True)(*arrays)
    with np.errstate(all="ignore"):
        results = _evaluate(jaxpr, [np.asarray(a) for a in jax.tree.leaves(arrays)])
    return jax.tree.unflatten(jax.tree.structure(types), results)


def forget_kernels():
    """For after a change to the kernels' code or constants."""
    compiled.cache_clear()
    jax.clear_caches()


@functools.cache
def compiled(body, shape, tree, types, mapped=0):
    """The kernel, and the types of its outputs. `mapped` counts the axes that `vmap` added."""

    def call(*operands):
        arrays, scalars = operands[: len(body.inputs)], operands[len(body.inputs) :]
        return mosaic_shell.run(body, shape, arrays, tree.unflatten(scalars), "this shape")

    lowered = offline.lower_for(offline.gpus(90), _vmap(call, mapped), types)
    return compiler.compile_kernel(lowered), lowered.out_info


def _vmap(fn, times):
    return _vmap(jax.vmap(fn), times - 1) if times else fn


def _run_kernel(operands, work):
    """The shell hands its operands to the kernel as they are, but for the basis, and so do we."""
    body, basis, impl, mapped = work.body, work.basis, work.impl, work.mapped
    assert impl in ("auto", "mosaic"), f"A GPU would not run Mosaic for implementation={impl!r}."
    if body.totals and not mapped:
        whole = functools.partial(work.run_on, dispatch.CompileTarget("cuda"))
        with jax.default_device(offline.gpus(90)[0]):
            jaxpr = jax.make_jaxpr(whole)(*operands)
        return _evaluate(jaxpr, operands)
    arrays, scalars = operands[: len(body.inputs)], operands[len(body.inputs) :]
    arrays = [np.expand_dims(x, mapped) if x.ndim == mapped + 2 else x for x in arrays]
    operands = [*(on_gpu(_vmap(basis.enter, mapped), x) for x in arrays), *scalars]
    tree = jax.tree.structure(work.outline)
    results = _launch(*compiled(body, work.shape, tree, _types(operands), mapped), operands)
    if body.totals:
        return [on_gpu(_vmap(lambda parts: body.pool(parts, work.across, True), mapped), results)]
    return [on_gpu(_vmap(basis.leave, mapped), y) for y in results]


def _run_call(equation, operands):
    """A kernel that serves many shapes, as the program calls it."""
    call = functools.partial(equation.primitive.bind, **equation.params)
    lowered = offline.lower_for(offline.gpus(90), call, _types(operands))
    return _launch(compiler.compile_kernel(lowered), lowered.out_info, operands)


def _types(arrays):
    return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)


def _launch(kernel, results, operands):
    buffers = [memory.Writable(math.prod(r.shape) * r.dtype.itemsize) for r in results]
    machine.launch(kernel, [*map(memory.Input, operands), *buffers])
    if not all(buffer.is_written.all() for buffer in buffers):
        raise memory.Fault("part of an output was never written")
    return [b.data.view(r.dtype).reshape(r.shape) for b, r in zip(buffers, results, strict=True)]


def _apply(equation, x):
    name, params = equation.primitive.name, equation.params
    if equation.primitive is dispatch.kernel_p:
        return _run_kernel(x, **params)
    if equation.primitive is sharded.pass_p:
        on_one_gpu = params["work"].for_each_member(params["work"].on_one_device)
        return _evaluate(jax.make_jaxpr(on_one_gpu)(*x), x)
    if equation.primitive is quotient.quotient_p:
        return [params["numerator"] / x[0].astype(np.float64)]
    if name == "ffi_call":
        return _run_call(equation, x)
    if name in _CALLS:
        return _evaluate(params[_CALLS[name]], x)
    if name in ("stop_gradient", "optimization_barrier"):
        return x
    if name == "reshape" and params["dimensions"] is None:
        return [x[0].reshape(params["new_sizes"])]
    if name == "reduce_sum":
        return [x[0].sum(params["axes"], x[0].dtype)]
    if name == "round":
        return [np.round(x[0])]
    if name in _IN_NUMPY:
        return [_IN_NUMPY[name](*x)]
    if name == "div" and x[0].dtype.kind == "f":
        return [x[0] / x[1]]
    if name == "integer_pow":
        return [x[0] ** params["y"]]
    if name == "select_n" and x[0].dtype == bool:
        return [np.where(x[0], x[2], x[1])]
    if name == "convert_element_type":
        return [x[0].astype(params["new_dtype"])]
    if name == "bitcast_convert_type" and x[0].itemsize == params["new_dtype"].itemsize > 1:
        return [x[0].view(params["new_dtype"])]
    # The CPU backend is faithful where it only moves floats, or has none.
    has_floats = any(jnp.issubdtype(a.dtype, jnp.floating) for a in x)
    if (has_floats and name not in _MOVES) or any(core.jaxprs_in_params(params)):
        raise NotImplementedError(f"{name} has no rule here, and on the CPU it might differ.")
    primitive = equation.primitive
    results = primitive.bind(*x, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def _evaluate(jaxpr, arguments):
    constants, jaxpr = getattr(jaxpr, "consts", []), getattr(jaxpr, "jaxpr", jaxpr)
    values = {}

    def get(atom):
        is_literal = isinstance(atom, core.Literal)
        return np.asarray(atom.val, atom.aval.dtype) if is_literal else values[atom]

    def assign(variables, results):
        for variable, result in zip(variables, results, strict=True):
            is_key = jnp.issubdtype(variable.aval.dtype, jax.dtypes.prng_key)
            values[variable] = result if is_key else np.asarray(result, variable.aval.dtype)

    assign([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments])
    for equation in jaxpr.eqns:
        assign(equation.outvars, _apply(equation, [get(atom) for atom in equation.invars]))
    return [get(atom) for atom in jaxpr.outvars]
