"""What Mosaic's lowering makes of the bodies, checked without the GPU compiler."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax._src.pallas.mosaic_gpu import lowering
from jax.experimental.mosaic import gpu as mgpu

import fp8debug as fd
from pallas_kernels import mosaic_shell
from pallas_kernels.summary import Summarize
from pallas_kernels.terms import Term

pytestmark = pytest.mark.jax_internals
STATS = ["min", "kurtosis", "dynamic_range", "max_blockwise_dynamic_range", "nan_count", "mse"]
STATS += ["underflows%", "subnormals%", "dead_blocks%", "scale_inv_min", "scale_inv_max"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        fd.recipe("fp8_block_scaling", power_2_scale=False, format="e4m3fnuz"),
        fd.recipe("fp8_block_scaling", block=(128, 128)),
        fd.recipe("mxfp8", format="e2m3"),
        fd.recipe("nvfp4"),
    ],
    ids=str,
)
def test_mosaic_takes_no_signed_integer_for_unsigned(recipe, monkeypatch):
    """Mosaic tracks signedness apart from JAX, and can lose it. Only a bitcast may get such."""
    seen, mistyped = set(), set()

    def checked(primitive, rule):
        def check(ctx, *operands, **params):
            for operand, aval in zip(operands, ctx.avals_in, strict=False):
                if isinstance(operand, mgpu.FragmentedArray) and aval.dtype == jnp.int32:
                    (seen if operand.is_signed else mistyped).add(primitive)
            return rule(ctx, *operands, **params)

        return check

    for rules in lowering.mosaic_lowering_rules.values():
        for primitive, rule in list(rules.items()):
            monkeypatch.setitem(rules, primitive, checked(primitive, rule))

    def every_body(x):
        rounded = fd.fake_quantize(x, recipe, key=jax.random.key(0))
        return rounded, fd.quantize(x, recipe).dequantize(), fd.stats(x, STATS, recipe)

    x = jax.ShapeDtypeStruct((61, 83), jnp.float32)
    jax.jit(every_body).trace(x).lower(lowering_platforms=("cuda",))
    assert lax.shift_right_arithmetic_p in seen
    assert mistyped <= {lax.bitcast_convert_type_p}


def test_more_tiles_than_an_int32_can_number_are_refused():
    shape, body = (2**30, 1, 8192), Summarize.of([Term("max")])
    run = lambda x: mosaic_shell.run(body, shape, [x], [])
    with pytest.raises(ValueError, match=r"tiles of .* takes at most"):
        jax.eval_shape(run, jax.ShapeDtypeStruct(shape, jnp.bfloat16))
