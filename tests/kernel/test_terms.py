"""A term that its caller defines, in each shell."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from reference import mxfp8, normal

from pallas_kernels import floats, operations
from pallas_kernels.body import Given
from pallas_kernels.compat import usual_promotion
from pallas_kernels.formats import E4M3
from pallas_kernels.pooling import EXPONENT
from pallas_kernels.scaling import Quantizer, SharedExponent
from pallas_kernels.summary import Summarize
from pallas_kernels.terms import Elementwise, Term
from pallas_kernels.tile import Stack

pytestmark = pytest.mark.jax_internals
MXFP8 = Quantizer(E4M3, (1, 32), SharedExponent())
# Each but the cubes would notice the zeros past a ragged edge.
SMALL = Term(Elementwise(lambda x: x < 1, "count"))
SHIFTED = Term(Elementwise(lambda x: x + 1, "sum"))
CUBES = Term(Elementwise(lambda x: x * x * x, "sum", degree=3))
NEAREST = Term(Elementwise(jnp.abs, "min"))
ROUNDED_UP = Term(Elementwise(lambda x, restored: restored >= x, "count"), MXFP8)
BODY = Summarize.of([SMALL, SHIFTED, CUBES, NEAREST, ROUNDED_UP])
X = normal(0, 1, 12, 70) + np.float32(1)


@usual_promotion()
def summarize(x, implementation="auto"):
    return operations.summarize(Stack(x), BODY, {MXFP8: Given()}, implementation)


def assert_right(summary):
    found, x = BODY.read(np.asarray(summary)), X[0].astype(np.float64)
    assert found[SMALL] == (0, (x < 1).sum())
    assert found[ROUNDED_UP] == (0, (mxfp8(x) >= x).sum())
    assert found[SHIFTED] == pytest.approx((x + 1).sum(), rel=1e-5)
    assert found[CUBES] * 8.0 ** (found[EXPONENT] - 127) == pytest.approx((x**3).sum(), rel=1e-5)
    assert floats.ordered(found[NEAREST]).view(np.float32) == np.abs(x).min()


@pytest.mark.parametrize(
    "implementation", ["xla", pytest.param("interpret", marks=pytest.mark.slow)]
)
def test_on_one_device(implementation):
    assert_right(jax.jit(summarize, static_argnums=1)(X, implementation))


def test_on_several_devices():
    mesh = make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,))
    assert_right(
        jax.jit(summarize)(jax.device_put(X, jax.NamedSharding(mesh, jax.P(None, "rows"))))
    )


@pytest.mark.offline_gpu
def test_as_compiled_for_a_gpu():
    from kernel.ptx.program import on_gpu

    assert_right(on_gpu(summarize, X))


def test_a_cached_program_is_named_by_what_the_function_computes():
    above = lambda limit: repr(Term(Elementwise(lambda x: x > limit, "count")))
    assert above(1) == above(1) != above(2)
