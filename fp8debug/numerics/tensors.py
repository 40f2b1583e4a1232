"""The public functions on a single tensor: quantize it, round it, or describe it."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import backend
from jax.typing import ArrayLike

from fp8debug.messages import check_name
from fp8debug.numerics import arguments, chunks, hadamard, recipes, rounding, statistics
from fp8debug.numerics.partials import KINDS
from fp8debug.numerics.quantized import QuantizedArray, TensorLike, quantized
from fp8debug.numerics.recipes import AnyRecipe, Method
from fp8debug.numerics.statistics import Statistic
from fp8debug.numerics.summarizer import Summarizer, method_for
from fp8debug.numerics.view import View
from pallas_kernels import dispatch
from pallas_kernels.casting import RoundTripBody
from pallas_kernels.compat import XlaDevice, usual_promotion
from pallas_kernels.dispatch import Implementation

DEFAULT_RECIPE = "fp8_current_scaling"
Asked = str | Statistic | Mapping[str, Mapping[str, int] | None]


def quantize(
    x: TensorLike,
    recipe: str | AnyRecipe,
    orientation: str = "rowwise",
    scale: ArrayLike | None = None,
    key: jax.Array | None = None,
    *,
    tensor: str = "activation",
    implementation: Implementation = "auto",
) -> QuantizedArray:
    """Quantizes a tensor to the codes and scales that a recipe stores.

    Args:
        x: A float32, bfloat16 or float16 array. It is seen as `[rows, columns]`, with its last
            axis for the columns. A sharded array is gathered.
        recipe: A recipe, its name, or a `Scheme`.
        orientation: "rowwise" lays blocks along each row, and "columnwise" down each column.
            "both" stores a copy of each, so that the transpose has a rowwise copy too.
        scale: The multiplier that `fp8_delayed_scaling` needs. No other recipe takes one.
        key: A PRNG key, which makes rounding stochastic. Without one it is to nearest.
        tensor: "activation", "weight" or "gradient". A recipe may give each its own block and
            format.
        implementation: "auto", or "mosaic", "xla" or "interpret" to choose the code that runs.

    Returns:
        A `QuantizedArray` of the shape and dtype of `x`. No gradient flows through it.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> q = fd.quantize(jnp.ones((4, 64)), "mxfp8")
        >>> q.data.dtype.name, q.scale_inv.shape
        ('float8_e4m3fn', (4, 2))
    """
    x, recipe = arguments.tensor(x), recipes.as_recipe(recipe)
    check_name("orientation", orientation, ("rowwise", "columnwise", "both"))
    check_name("operand", tensor, recipes.OPERANDS)
    arguments.check_scale(scale, recipe)
    methods = [
        recipes.method(recipe, tensor, name == "columnwise")
        if orientation in (name, "both")
        else None
        for name in ("rowwise", "columnwise")
    ]
    return quantized(x, recipe, methods, scale, key, implementation)


def fake_quantize(
    x: TensorLike,
    recipe: str | AnyRecipe,
    orientation: str = "rowwise",
    scale: ArrayLike | None = None,
    key: jax.Array | None = None,
    *,
    tensor: str = "activation",
    implementation: Implementation = "auto",
) -> jax.Array:
    """Rounds a tensor to the values that a recipe can hold, without storing the codes.

    Args:
        x: A float32, bfloat16 or float16 array, seen as in `quantize`. Its shards stay where they
            are, unless they cut a block in two.
        recipe: A recipe, its name, or a `Scheme`.
        orientation: "rowwise" lays blocks along each row, and "columnwise" down each column.
        scale: The multiplier that `fp8_delayed_scaling` needs. No other recipe takes one.
        key: A PRNG key, which makes rounding stochastic. Without one it is to nearest.
        tensor: "activation", "weight" or "gradient", as in `quantize`.
        implementation: "auto", or "mosaic", "xla" or "interpret" to choose the code that runs.

    Returns:
        `x` quantized and dequantized, in its own dtype. The gradient passes straight through.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> fd.fake_quantize(jnp.array([448.0, 1.06]), "fp8_current_scaling").tolist()
        [448.0, 1.0]
    """
    x, recipe = arguments.tensor(x), recipes.as_recipe(recipe)
    check_name("orientation", orientation, ("rowwise", "columnwise"))
    check_name("operand", tensor, recipes.OPERANDS)
    arguments.check_scale(scale, recipe)
    method = recipes.method(recipe, tensor, orientation == "columnwise", key is not None)
    return _fake_quantize(x, scale, key, method, implementation)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _fake_quantize(
    x: jax.Array,
    scale: ArrayLike | None,
    key: jax.Array | None,
    method: Method,
    impl: Implementation,
) -> jax.Array:
    view = View.of(x.ndim)
    hadamard.check_groups(method, view.shape(x.shape))
    settings = rounding.settings(scale, None if key is None else rounding.seed_of(key))
    return rounding.straight_through(x, rounding.round_trip(x, settings, method, view, impl))


def stats(
    x: TensorLike,
    stats: Asked | Sequence[Asked],
    recipe: str | AnyRecipe | None = None,
    scale: ArrayLike | None = None,
    *,
    tensor: str = "activation",
    implementation: Implementation = "auto",
) -> dict[str, jax.Array]:
    """Computes statistics of one tensor, in as few passes over it as they allow.

    Extremes and counts are exact. Sums are float32 within a tile, in units of a power of two near
    the largest value, so they hold at 1e-25 and at 1e25 alike. Moments are taken about a centre
    near the mean, so a large offset does not cancel them. An error below 1e-19 of the tensor's amax
    adds nothing to `mse`. An empty tensor gives 0, and changes nothing that it is merged into.

    Args:
        x: A float32, bfloat16 or float16 array. A `QuantizedArray` has only the statistics of its
            values.
        stats: One statistic or several: names such as "cur_amax" and "mxfp8_mse", or `Statistic`s.
        recipe: What a name with no recipe in front, such as "mse", is about. By default, FP8
            current scaling.
        scale: The multiplier that `fp8_delayed_scaling` needs, if that is the `recipe`.
        tensor: Which of a matmul's six tensors `x` is. A recipe may give each operand its own
            block and format.
        implementation: "auto", or "mosaic", "xla" or "interpret" to choose the code that runs.

    Returns:
        An array for each statistic, under the name by which it is logged. Most are float32 scalars.

    Example:
        >>> import jax.numpy as jnp, fp8debug as fd
        >>> found = fd.stats(jnp.array([448, 1e-4, 0, 1]), ["cur_amax", "underflows%"])
        >>> found["cur_amax"].item(), found["underflows%"].item()
        (448.0, 25.0)
    """
    check_name("tensor", tensor, recipes.TENSORS)
    asked = [stats] if isinstance(stats, str | Mapping | Statistic) else list(stats)
    parsed = [s if isinstance(s, Statistic) else statistics.parse(s, tensor) for s in asked]
    requests = [request for request in parsed if not isinstance(request, Statistic)]
    for request in requests:
        _check_answerable(request, x, tensor)
    x, own = arguments.tensor(x), recipes.as_recipe(recipe or DEFAULT_RECIPE)
    if scale is not None or any(r.needs_recipe and r.prefix in (None, own.name) for r in requests):
        arguments.check_scale(scale, own)
    view = View.of(x.ndim)
    items = tuple((r, method_for(r, tensor, own, recipe is not None)) for r in requests)
    for _, method in items:
        hadamard.check_groups(method, view.shape(x.shape))
    summarizer = _summarizer(items, view, view.shape(x.shape), implementation)
    found = (_finished_on_host if chunks.suits(x, summarizer) else _finished)(x, scale, summarizer)
    return {s.name: _own(s, x) if isinstance(s, Statistic) else found[s.name] for s in parsed}


_summarizer = functools.lru_cache(256)(Summarizer)  # It plans its passes once.


def _finished_on_host(
    x: jax.Array, scale: ArrayLike | None, summarizer: Summarizer
) -> dict[str, jax.Array]:
    partials = summarizer.read(chunks.measure(x, scale, summarizer))
    with np.errstate(over="ignore"):
        found = {name: np.float32(partial.value()) for name, partial in partials.items()}
    return jax.device_put(found, x.sharding if x.committed else None)


def _check_answerable(request: statistics.Request, x: TensorLike, tensor: str) -> None:
    if request.base in statistics.OF_LAYER:
        raise ValueError(
            f"{request.name} needs a whole matmul. Use it in Watch, or fd.sensitivity."
        )
    if request.needs_recipe and tensor not in recipes.OPERANDS:
        raise ValueError(f"{request.name} is for {recipes.OPERANDS}; {tensor} is never quantized.")
    if request.needs_recipe and isinstance(x, QuantizedArray):
        raise ValueError(
            f"{request.name} is unavailable: it needs the original values, which a QuantizedArray "
            "does not keep. Pass the array that was quantized; q.scale_inv has the scales."
        )


def _own(statistic: Statistic, x: jax.Array) -> jax.Array:
    value = statistic.compute(x)
    return value[0] / value[1] if statistic.merge == "ratio" else value


@functools.partial(jax.jit, static_argnums=2)
@usual_promotion()
def _finished(
    x: jax.Array, scale: ArrayLike | None, summarizer: Summarizer
) -> dict[str, jax.Array]:
    partials = summarizer.read(summarizer.measure(x, rounding.settings(scale)), jnp)
    return {name: KINDS[kind].finish(jnp, *values) for name, (kind, values) in partials.items()}


def implementation_for(
    recipe: str | AnyRecipe, tensor: str = "activation", *, device: XlaDevice | None = None
) -> str:
    """Which shell `implementation="auto"` picks for a recipe.

    It goes by the backend that a program is compiled for. Lowering for CUDA with no GPU to ask
    assumes Hopper. Even there XLA finds the amax by which a tensor is quantized, does the Hadamard
    rotation, makes `exponent_histogram` and `top_channel*`, and takes blocks with a side other than
    1, 8, 16, 32, 64 or 128. Where the compiler shards, several NVIDIA GPUs still run Mosaic.
    Several other devices, a partly manual `shard_map`, and an export for several devices or with a
    symbolic size get plain reshapes and reductions.

    Mosaic reads a tensor where it lies, 16 bytes at a time if a row is a multiple of that. A tensor
    may have up to 1,610,612,736 rows and as many columns, and a block up to 2^29 elements.

    Args:
        recipe: A recipe, its name, or a `Scheme`.
        tensor: The operand, which decides the block.
        device: The device that the program is compiled for. By default, JAX's default device.

    Returns:
        "mosaic" or "xla".

    Example:
        >>> import jax, fp8debug as fd
        >>> fd.implementation_for("mxfp8", device=jax.devices("cpu")[0])
        'xla'
    """
    if not (quantizer := recipes.method(recipes.as_recipe(recipe), tensor).kernel):
        return "xla"
    target = dispatch.CompileTarget.of(device or backend.get_default_device())
    return dispatch.resolve(RoundTripBody(quantizer, jnp.float32), "auto", target)
