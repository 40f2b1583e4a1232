"""The XLA shell's temporaries on a TPU v5e, without one: python benchmarks/tpu_memory.py

"compiled" is the TPU compiler's own figure, and needs `pip install "jax[tpu]"`. "unfused" needs
nothing: it is the most that one turn of the shell's loop holds if no two operations fuse and each
array is padded to whole 8x128 tiles. It leaves out any copy that the compiler chooses to make.
"""

import os

# Before libtpu loads: it would ask a cloud's metadata server which TPU this machine has.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"

import functools
import importlib.util
import math
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jax.extend import core

import fp8debug as fd
from fp8debug.config.rules import DEFAULT_STATS
from fp8debug.display import Table
from pallas_kernels import xla_shell
from pallas_kernels.tile import round_up

X = jax.ShapeDtypeStruct((8192, 8192), jnp.bfloat16)


def cases():
    """(name, function, argument)."""
    yield "default statistics", functools.partial(fd.stats, stats=DEFAULT_STATS), X
    for orientation, suffix in (("rowwise", ""), ("columnwise", "_columnwise")):
        options = {"recipe": "nvfp4", "orientation": orientation}
        quantize = functools.partial(fd.quantize, **options)
        names = [f"nvfp4_underflows%{suffix}", f"nvfp4_mse{suffix}"]
        label = f"nvfp4 {orientation}"
        yield f"underflows%, mse {label}", functools.partial(fd.stats, stats=names), X
        yield f"quantize {label}", quantize, X
        yield f"dequantize {label}", fd.QuantizedArray.dequantize, jax.eval_shape(quantize, X)
        yield f"fake_quantize {label}", functools.partial(fd.fake_quantize, **options), X


def padded_bytes(aval):
    *leading, rows, columns = 1, 1, *aval.shape
    return math.prod(leading) * round_up(rows, 8) * round_up(columns, 128) * aval.dtype.itemsize


def most_held(jaxpr):
    """The most bytes that are live at once, when each equation writes out its results."""
    last_use = {id(v): i for i, eqn in enumerate(jaxpr.eqns) for v in eqn.invars}
    last_use |= {id(v): len(jaxpr.eqns) for v in jaxpr.outvars}
    live, most = {}, 0
    for i, eqn in enumerate(jaxpr.eqns):
        if eqn.primitive.name != "dynamic_update_slice":  # It writes the output, in place.
            live |= {id(v): padded_bytes(v.aval) for v in eqn.outvars}
        inner = max(map(most_held, core.jaxprs_in_params(eqn.params)), default=0)
        most = max(most, sum(live.values()) + inner)
        live = {v: size for v, size in live.items() if last_use.get(v, i) > i}
    return most


def unfused_bytes(fn, argument):
    held, run = [], xla_shell.run

    def counted(body, shape, arrays, scalars, *rest):
        jaxpr = jax.make_jaxpr(lambda *values: run(body, shape, *values, *rest))(arrays, scalars)
        loops = [eqn.params["jaxpr"] for eqn in jaxpr.eqns if eqn.primitive.name == "scan"]
        held.append(most_held((loops[0] if loops else jaxpr).jaxpr))
        return run(body, shape, arrays, scalars, *rest)

    with mock.patch.object(xla_shell, "run", counted):
        jax.jit(fn).trace(argument).lower(lowering_platforms=("tpu",))
    return max(held)


def compiled_bytes(fn, argument, device):
    on_device = jax.NamedSharding(jax.sharding.Mesh([device], "chip"), jax.P())
    compiled = jax.jit(fn, in_shardings=on_device).lower(argument).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def main():
    measures = {"unfused": unfused_bytes}
    if importlib.util.find_spec("libtpu"):
        device = topologies.get_topology_desc("v5e:2x2", "tpu").devices[0]
        measures["compiled"] = functools.partial(compiled_bytes, device=device)
    tensor_bytes = X.size * X.dtype.itemsize
    rows = [
        (name, *(f"{measure(fn, argument) / tensor_bytes:.2f}x" for measure in measures.values()))
        for name, fn, argument in cases()
    ]
    print(f"Temporaries over the bytes of an 8192x8192 bfloat16 tensor, JAX {jax.__version__}")
    print(Table(("TPU v5e", *measures), rows))
    if "compiled" not in measures:
        print('Nothing was compiled for a TPU. For that, pip install "jax[tpu]".')


if __name__ == "__main__":
    main()
