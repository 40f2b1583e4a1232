"""Six tiny models that really train, with knobs through which a fault comes in uncompiled."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import fp8debug as fd

BATCH, WIDTH, CLASSES, LENGTH, BLOCKS, EXPERTS = 64, 32, 32, 16, 2, 4
FP8_STATE = "_overwrite_with_gradient"


class Knobs(NamedTuple):
    gain: np.ndarray  # multiplies each channel of the `target` layer's input
    weights: np.ndarray  # of each example's loss
    sharpness: float = 1.0  # multiplies queries and keys
    loss_scale: float = 1.0
    rate: float = 3e-3
    updates_scales: bool = True


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    config: fd.Config
    shapes: dict[str, tuple[int, ...]]
    apply: Callable  # (params, x, knobs) to one loss for each example, given y
    data: Callable  # (rng, teacher) to x, y
    target: str  # the layer whose input `gain` multiplies
    zeroed: tuple[str, ...]  # the weights that a zero initialization sets to zero
    has_loss_scale: bool = False

    def init(self, rng):
        fan_in = lambda shape: np.prod(shape[:-1]) if len(shape) == 4 else shape[-2]
        return {
            name: np.float32(rng.standard_normal(shape) / fan_in(shape) ** 0.5)
            for name, shape in self.shapes.items()
        }

    def loss(self, params, x, y, knobs):
        out = self.apply(params, x, knobs).astype(jnp.float32)
        if y.dtype == jnp.float32:
            losses = ((out - y) ** 2).mean(-1)
        else:
            losses = optax.softmax_cross_entropy_with_integer_labels(out, y)
        return knobs.loss_scale * jnp.mean(knobs.weights * losses.ravel())

    @functools.cached_property
    def train_step(self):
        differentiate = fd.value_and_grad(self.loss, self.config)

        @jax.jit
        def train_step(params, moments, scaling, step, x, y, knobs):
            (value, grads), snapshot = differentiate(
                params, x, y, knobs, step=step, scaling=scaling
            )
            unscaled = jax.tree.map(lambda g: g / knobs.loss_scale, grads)
            updates, new_moments = optax.scale_by_adam().update(unscaled, moments)
            new = jax.tree.map(lambda p, u: p - knobs.rate * u, params, updates)
            if FP8_STATE in params:
                new[FP8_STATE] = _either(knobs.updates_scales, grads[FP8_STATE], params[FP8_STATE])
            is_finite = jnp.isfinite(optax.tree.norm(unscaled))
            is_taken = is_finite | (not self.has_loss_scale)
            params, moments = _either(is_taken, (new, new_moments), (params, moments))
            scaling = _either(knobs.updates_scales, snapshot.scaling, scaling)
            return params, moments, scaling, snapshot, value / knobs.loss_scale, is_finite

        return train_step


def _either(condition, a, b):
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def _norm(x):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def _blocks(block, params, names, x, knobs):
    """A scanned stack, whose last block has the gain."""
    gains = jnp.ones((BLOCKS, WIDTH)).at[-1].set(knobs.gain)
    stacked = {name: params[name] for name in names}
    return jax.lax.scan(lambda x, each: (block(x, *each), None), x, (stacked, gains))[0]


def classes(rng, teacher):
    x = rng.standard_normal((BATCH, WIDTH), np.float32)
    return x, np.int32((x @ teacher).argmax(-1))


def values(rng, teacher):
    x = rng.standard_normal((BATCH, WIDTH), np.float32)
    return x, np.tanh(x @ teacher)


def progressions(rng, teacher):
    """Only the token before the last tells the stride, so attention has to become sharp."""
    start, stride = (rng.integers(1, n, (BATCH // LENGTH, 1)) for n in (CLASSES, 4))
    tokens = np.int32((start + stride * np.arange(LENGTH + 1)) % CLASSES)
    return tokens[:, :-1], tokens[:, 1:]


def successors(rng, teacher):
    """Nine times in ten, one token follows from the last. The model becomes sure of it."""
    x, other = rng.integers(CLASSES, size=(2, BATCH), dtype=np.int32)
    return x, np.int32(np.where(rng.random(BATCH) < 0.9, teacher.argmax(-1)[x], other % 2))


def mlp(params, x, knobs):
    x = jax.nn.gelu(x @ params["fc1"])
    return jax.nn.gelu((x * knobs.gain) @ params["fc2"]) @ params["head"]


def gated(params, x, knobs):
    def block(x, w, gain):
        h = _norm(x)
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"]) * gain) @ w["down"]

    return _blocks(block, params, ("gate", "up", "down"), x, knobs) @ params["head"]


def transformer(params, tokens, knobs):
    def block(x, w, gain):
        q, k, v = jnp.split(_norm(x) @ w["qkv"], 3, -1)
        q, k = q * knobs.sharpness / WIDTH**0.5, k * knobs.sharpness
        scores = jnp.where(np.tri(LENGTH, dtype=bool), jnp.einsum("bqd,bkd->bqk", q, k), -1e9)
        x += jnp.einsum("bqk,bkd->bqd", jax.nn.softmax(scores), v)
        return x + (jax.nn.gelu(_norm(x) @ w["up"]) * gain) @ w["down"]

    x = 4 * params["embed"][tokens] + params["position"]
    return _norm(_blocks(block, params, ("qkv", "up", "down"), x, knobs)) @ params["head"]


def experts(params, tokens, knobs):
    x = 4 * params["embed"][tokens]
    shares = jax.nn.softmax(_norm(x) @ params["router"])
    shares = jnp.where(shares >= jnp.sort(shares)[:, -2:-1], shares, 0)
    hidden = jax.nn.gelu(jnp.einsum("td,edh->eth", _norm(x), params["up"])) * knobs.gain
    mixed = (shares.T[..., None] * jnp.einsum("eth,ehd->etd", hidden, params["down"])).sum(0)
    return (x + mixed) @ params["head"]


def convolutions(params, x, knobs):
    """Computes in float16, from float32 weights."""
    w = {name: kernel.astype(jnp.float16) for name, kernel in params.items()}
    layout = ("NHWC", "HWIO", "NHWC")
    convolve = lambda x, w: jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layout)
    x = jax.nn.relu(convolve(x.reshape(BATCH, 2, 2, -1).astype(jnp.float16), w["conv1"]))
    x = jax.nn.relu(convolve(x * knobs.gain.astype(jnp.float16), w["conv2"]))
    return x.reshape(BATCH, -1) @ w["head"]


class FlaxFp8(Model):
    """Flax's own FP8 layers, with a loss as small as that of a large batch."""

    layer = nn.Dense(WIDTH, use_bias=False, dot_general_cls=nn.Fp8DirectDotGeneralOp)

    def init(self, rng):
        state = jax.jit(self.layer.init)(jax.random.key(0), jnp.zeros((1, WIDTH)))[FP8_STATE]
        return super().init(rng) | {FP8_STATE: dict.fromkeys(self.shapes, state)}

    def loss(self, params, x, y, knobs):
        return 1e-3 * super().loss(params, x, y, knobs)


def flax_fp8(params, x, knobs):
    for name in ("fc1", "fc2", "fc3", "fc4", "head"):
        variables = {"params": {"kernel": params[name]}, FP8_STATE: params[FP8_STATE][name]}
        x = FlaxFp8.layer.apply(variables, x * knobs.gain if name == "fc3" else x)
        x = x if name == "head" else jax.nn.gelu(x) * 1.5
    return x


def _trained_in(recipe, *rules, **options):
    return fd.Config(fd.Quantize(recipe), fd.Watch(), *rules, **options)


SQUARE, STACK, PER_EXPERT = (WIDTH, WIDTH), (BLOCKS, WIDTH, WIDTH), (EXPERTS, WIDTH, WIDTH)
MODELS = {
    "mlp": Model(
        _trained_in("fp8_delayed_scaling"),
        dict.fromkeys(["fc1", "fc2", "head"], SQUARE),
        *(mlp, classes, "fc2", ("head",)),
    ),
    "gated": Model(
        _trained_in("nvfp4"),
        dict.fromkeys(["gate", "up", "down"], STACK) | {"head": SQUARE},
        *(gated, values, "down@1", ("down", "head")),
    ),
    "transformer": Model(
        _trained_in(
            "fp8_current_scaling",
            fd.Watch(["cur_amax"], layers="bmm0", tensors="output"),
            attention=True,
        ),
        {"embed": SQUARE, "position": (LENGTH, WIDTH), "qkv": (BLOCKS, WIDTH, 3 * WIDTH)}
        | {"up": STACK, "down": STACK, "head": SQUARE},
        *(transformer, progressions, "down@1", ("down", "head")),
    ),
    "experts": Model(
        _trained_in("mxfp8"),
        {"embed": SQUARE, "router": (WIDTH, EXPERTS), "head": SQUARE}
        | dict.fromkeys(["up", "down"], PER_EXPERT),
        *(experts, successors, "down", ("down",)),
    ),
    "float16": Model(
        fd.Config(fd.Watch()),
        {"conv1": (2, 2, WIDTH // 4, WIDTH), "conv2": (2, 2, WIDTH, 8), "head": SQUARE},
        *(convolutions, classes, "conv2", ("head",)),
        has_loss_scale=True,
    ),
    "flax_fp8": FlaxFp8(
        fd.Config(fd.Watch()),
        dict.fromkeys(["fc1", "fc2", "fc3", "fc4", "head"], SQUARE),
        *(flax_fp8, values, "fc3", ("head",)),
    ),
}
