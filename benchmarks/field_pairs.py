"""How often `fd.compare` is right on 20 disagreements that are rebuilt from public reports.

    python benchmarks/field_pairs.py [NAME ...]            # the verdict and the line of each pair
    python benchmarks/field_pairs.py --sanity [NAME ...]   # the pairs themselves, without compare

A pair is a function `build(healthy)` that returns a reference and a candidate: callables without
arguments, each JAX or PyTorch. The candidate's fault is on the line that ends in
`# the fault: NAME`, and `healthy=True` applies the report's fix. The programs are small and their
weights are random: only the fault is the report's. The verdicts and lines are model-labelled.
"""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import fp8debug as fd

DEVICES = 4
VOCABULARY, WIDTH, HIDDEN, HEADS, HEAD = 72, 32, 80, 4, 8
BF16, F32 = jnp.bfloat16, jnp.float32


@dataclass(frozen=True)
class Pair:
    build: Callable
    verdict: str
    report: str
    tolerance: float  # the relative error that the mended candidate may keep


PAIRS: dict[str, Pair] = {}


def pair(verdict, report, tolerance=1e-5):
    def register(build):
        PAIRS[build.__name__] = Pair(build, verdict, f"https://github.com/{report}", tolerance)
        return build

    return register


def draw(seed=0, **shapes):
    """Arrays by name. A matrix keeps the size of what it multiplies from the right."""
    rng = np.random.default_rng(seed)
    spread = lambda shape: 0.3 if len(shape) == 1 else shape[-2] ** -0.5
    return {name: np.float32(rng.normal(0, spread(s), s)) for name, s in shapes.items()}


def normal(*shape, seed=100):
    return np.float32(np.random.default_rng(seed).normal(size=shape))


def text(*shape):
    return np.random.default_rng(101).integers(VOCABULARY, size=shape, dtype=np.int32)


def to_jax(tree):
    return jax.tree.map(jnp.asarray, tree)


def to_torch(tree):
    return jax.tree.map(torch.tensor, tree)


def randomized(module):
    """A PyTorch module in eval mode, whose biases and gains are not all zeros and ones."""
    generator = torch.Generator().manual_seed(0)
    for weight in module.requires_grad_(False).parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim == 1:
            weight.copy_(float((weight == 1).all()) + 0.2 * noise)
        else:
            weight.copy_(noise * weight[0].numel() ** -0.5)
    return module.eval()


def state_of(module):
    return {name: jnp.array(value.numpy()) for name, value in module.state_dict().items()}


def sharded(fn, in_specs, out_specs, **options):
    mesh = Mesh(np.array(jax.devices()[:DEVICES]), ("shard",))
    return jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options))


def rms(x):
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def heads(x):
    return x.reshape(*x.shape[:-1], -1, HEAD)


def decoder_weights(layers=2):
    square = dict.fromkeys("qkvo", (WIDTH, WIDTH))
    blocks = [draw(i, **square, up=(WIDTH, HIDDEN), down=(HIDDEN, WIDTH)) for i in range(layers)]
    table, places = normal(VOCABULARY, WIDTH, seed=7), 0.3 * normal(64, WIDTH, seed=8)
    return {"blocks": blocks, "table": table, "places": places, **draw(9, head=(WIDTH, VOCABULARY))}


def decoder(weights, tokens, positions, visible, bias=0.0):
    """The full pass of a small language model, up to its last hidden states."""
    x = weights["table"][tokens] + weights["places"][positions]
    for w in weights["blocks"]:
        q, k, v = (heads(rms(x) @ w[name]) for name in "qkv")
        scores = jnp.einsum("btnh,bsnh->bnts", q, k) * HEAD**-0.5 + bias
        shares = jax.nn.softmax(jnp.where(visible, scores, -1e30))
        x = x + jnp.einsum("bnts,bsnh->btnh", shares, v).reshape(x.shape) @ w["o"]
        x = x + jax.nn.silu(rms(x) @ w["up"]) @ w["down"]
    return rms(x)


def causal_decoder(weights, tokens, bias=0.0):
    length = tokens.shape[1]
    return decoder(weights, tokens, jnp.arange(length), jnp.tri(length, dtype=bool), bias)


def decode(weights, tokens, finish, bias_at=lambda t: 0.0):
    """The same model, a token at a time with a KV cache. `finish` maps each hidden state."""
    batch, length = tokens.shape

    def step(caches, inputs):
        token, t = inputs
        x, filled, bias = weights["table"][token] + weights["places"][t], [], bias_at(t)
        for w, (keys, values) in zip(weights["blocks"], caches, strict=True):
            h = rms(x)
            keys = keys.at[:, :, t].set(heads(h @ w["k"]))
            values = values.at[:, :, t].set(heads(h @ w["v"]))
            scores = jnp.einsum("bnh,bnsh->bns", heads(h @ w["q"]) / HEAD**0.5, keys) + bias
            shares = jax.nn.softmax(scores, where=jnp.arange(length) <= t)
            x += jnp.einsum("bns,bnsh->bnh", shares, values).reshape(x.shape) @ w["o"]
            x += jax.nn.silu(rms(x) @ w["up"]) @ w["down"]
            filled.append((keys, values))
        return filled, finish(rms(x))

    empty = jnp.zeros((batch, HEADS, length, HEAD), weights["table"].dtype)
    caches = [(empty, empty) for _ in weights["blocks"]]
    return lax.scan(step, caches, (tokens.T, jnp.arange(length)))[1].swapaxes(0, 1)


# Ports between PyTorch and JAX.


@pair("differs", "google/flax/issues/963")
def same_padding(healthy):
    """At a stride of 2, Flax's "SAME" pads one side of an even image and PyTorch pads both."""
    stages = [(3, 8, 1), (8, 12, 2), (12, 12, 1)]
    layers = []
    for inputs, features, stride in stages:
        layers += [torch.nn.Conv2d(inputs, features, 3, stride, padding=1), torch.nn.ReLU()]
    pool = [torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(12, 10)]
    model, images = randomized(torch.nn.Sequential(*layers, *pool)), normal(4, 3, 12, 12)

    class Port(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _, features, stride in stages:
                padding = 1 if healthy else "SAME"
                x = nn.Conv(features, (3, 3), stride, padding)(x)  # the fault: same_padding
                x = nn.relu(x)
            return nn.Dense(10)(x.mean((1, 2)))

    state = state_of(model)
    params = {"Dense_0": {"kernel": state["8.weight"].T, "bias": state["8.bias"]}}
    for i in range(len(stages)):
        kernel = state[f"{2 * i}.weight"].transpose(2, 3, 1, 0)
        params[f"Conv_{i}"] = {"kernel": kernel, "bias": state[f"{2 * i}.bias"]}
    port = partial(Port().apply, {"params": params}, jnp.asarray(images.transpose(0, 2, 3, 1)))
    return partial(model, torch.tensor(images)), port


@pair("differs", "google/flax/issues/5594")
def gru_bias(healthy):
    """The port's GRU has no bias on the hidden part of its new gate."""
    gru, x = randomized(torch.nn.GRU(12, 20, batch_first=True)), normal(3, 7, 12)

    def port(w, x):
        def cell(h, gates):
            reset_x, update_x, new_x = jnp.split(gates, 3, axis=-1)
            reset_h, update_h, new_h = jnp.split(h @ w["weight_hh_l0"].T, 3, axis=-1)
            reset_bias, update_bias, new_bias = jnp.split(w["bias_hh_l0"], 3)
            reset = jax.nn.sigmoid(reset_x + reset_h + reset_bias)
            update = jax.nn.sigmoid(update_x + update_h + update_bias)
            kept = reset * (new_h + new_bias if healthy else new_h)  # the fault: gru_bias
            h = (1 - update) * jnp.tanh(new_x + kept) + update * h
            return h, h

        gates = jnp.einsum("btd,gd->tbg", x, w["weight_ih_l0"]) + w["bias_ih_l0"]
        return lax.scan(cell, jnp.zeros((len(x), 20), x.dtype), gates)[1].swapaxes(0, 1)

    inputs = torch.tensor(x)
    return lambda: gru(inputs)[0], partial(port, state_of(gru), jnp.asarray(x))


@pair("differs", "huggingface/diffusers/pull/1149", tolerance=1e-4)
def timestep_halves(healthy):
    """A diffusion model's time embedding has its sines where the original has its cosines."""
    weights = draw(time=(WIDTH, HIDDEN), film=(HIDDEN, 2 * WIDTH), out=(WIDTH, WIDTH))
    x, steps = normal(4, 10, WIDTH), np.float32([3, 41, 250, 801])

    def original(w, x, steps):
        angles = steps[:, None] * torch.exp(-np.log(1e4) * torch.arange(16) / 16)
        time = F.silu(torch.cat([angles.cos(), angles.sin()], dim=1) @ w["time"])
        scale, shift = (time @ w["film"])[:, None].chunk(2, dim=-1)
        return x + F.silu(F.layer_norm(x, (WIDTH,)) * (1 + scale) + shift) @ w["out"]

    def port(w, x, steps):
        angles = jnp.outer(steps, 1e4 ** -(jnp.arange(16) / 16))
        sin, cos = jnp.sin(angles), jnp.cos(angles)
        waves = jnp.hstack([cos, sin] if healthy else [sin, cos])  # the fault: timestep_halves
        film = jax.nn.silu(waves @ w["time"]) @ w["film"]
        h = jax.nn.standardize(x, epsilon=1e-5)
        h = h + h * film[:, None, :WIDTH] + film[:, None, WIDTH:]
        return x + jax.nn.silu(h) @ w["out"]

    arguments = weights, x, steps
    return partial(original, *to_torch(arguments)), partial(port, *to_jax(arguments))


@pair("differs", "sayakpaul/cmmd-pytorch/pull/5")
def antialias(healthy):
    """A PyTorch port of JAX code shrinks its images without the filter that JAX applies."""
    weights = draw(patch=(48, WIDTH), out=(WIDTH, 16))
    images = np.float32(np.random.default_rng(0).uniform(0, 255, (3, 20, 20, 3)))

    def original(w, images):
        small = jax.image.resize(images / 255, (3, 8, 8, 3), "bicubic")
        patches = ((small - 0.45) / 0.27).reshape(3, 2, 4, 2, 4, 3).transpose(0, 1, 3, 5, 2, 4)
        features = jnp.tanh(patches.reshape(3, 4, 48) @ w["patch"]).mean(1) @ w["out"]
        return features / jnp.linalg.norm(features, axis=-1, keepdims=True)

    def port(w, images):
        x = images.permute(0, 3, 1, 2) / 255
        x = F.interpolate(x, (8, 8), mode="bicubic", antialias=healthy)  # the fault: antialias
        x = F.conv2d((x - 0.45) / 0.27, w["patch"].T.reshape(WIDTH, 3, 4, 4), stride=4)
        return F.normalize(x.tanh().mean((2, 3)) @ w["out"])

    arguments = weights, images
    return partial(original, *to_jax(arguments)), partial(port, *to_torch(arguments))


def expert_weights(experts):
    shapes = {"up": (experts, WIDTH, 24), "down": (experts, 24, WIDTH)}
    return [draw(i, router=(WIDTH, experts), **shapes) for i in range(2)]


def torch_experts(layers, x):
    """Two experts for each token, in a loop over the experts. Their shares add up to one."""
    for w in layers:
        h = F.rms_norm(x, (WIDTH,), eps=1e-6)
        shares, chosen = torch.softmax(h @ w["router"], dim=-1).topk(2)
        shares = shares / shares.sum(-1, keepdim=True)
        for expert, (up, down) in enumerate(zip(w["up"], w["down"], strict=True)):
            rows, rank = torch.where(chosen == expert)
            x = x.index_add(0, rows, F.silu(h[rows] @ up) @ down * shares[rows, rank, None])
    return x


@pair("differs", "pytorch/torchtitan/issues/1448")
def router_shares(healthy):
    """The shares of a token's chosen experts are not made to add up to one."""

    def port(layers, x):
        for w in layers:
            h = rms(x)
            top, chosen = lax.top_k(jax.nn.softmax(h @ w["router"]), 2)
            top = top / top.sum(-1, keepdims=True) if healthy else top  # the fault: router_shares
            gates = jnp.einsum("tk,tke->te", top, jax.nn.one_hot(chosen, 6))
            hidden = jax.nn.silu(jnp.einsum("td,edf->tef", h, w["up"]))
            x = x + jnp.einsum("tef,efd->td", hidden * gates[..., None], w["down"])
        return x

    arguments = expert_weights(6), normal(24, WIDTH)
    return partial(torch_experts, *to_torch(arguments)), partial(port, *to_jax(arguments))


# A sampler against a trainer, and a cache against a full pass.


@pair("differs", "huggingface/trl/issues/4159")
def temperature(healthy):
    """The sampler reports log-probabilities from before the temperature, the trainer from after."""

    def trainer(weights, tokens):
        return jax.nn.log_softmax(causal_decoder(weights, tokens) @ weights["head"] / 0.6)

    def sampler(weights, tokens):
        def finish(h):
            raw = h @ weights["head"]
            return jax.nn.log_softmax(raw / 0.6 if healthy else raw)  # the fault: temperature

        return decode(weights, tokens, finish)

    arguments = to_jax((decoder_weights(), text(2, 9)))
    return partial(trainer, *arguments), partial(sampler, *arguments)


@pair("differs", "huggingface/candle/pull/899")
def cached_bias(healthy):
    """With a cache, T5's relative bias is that of the first position at every step."""

    def full(weights, table, tokens):
        t = jnp.arange(tokens.shape[1])
        bias = table[jnp.clip(t[:, None] - t, 0, len(table) - 1)].transpose(2, 0, 1)
        return causal_decoder(weights, tokens, bias) @ weights["head"]

    def cached(weights, table, tokens):
        def bias_at(t):
            slots = jnp.arange(tokens.shape[1])
            distances = (t if healthy else 0) - slots  # the fault: cached_bias
            return table[jnp.clip(distances, 0, len(table) - 1)].T

        return decode(weights, tokens, lambda h: h @ weights["head"], bias_at)

    arguments = to_jax((decoder_weights(), normal(6, HEADS), text(2, 9)))
    return partial(full, *arguments), partial(cached, *arguments)


@pair("differs", "huggingface/transformers/issues/39408")
def sliding_window(healthy):
    """The fused attention's window does not count the token itself, so it sees one more."""
    size = 5

    def eager(layers, x):
        t = torch.arange(x.shape[1])
        hidden = (t[:, None] < t) | (t[:, None] - t >= size)
        for w in layers:
            h = F.rms_norm(x, (WIDTH,), eps=1e-6)
            q, k, v = (heads(h @ w[name]).transpose(1, 2) for name in "qkv")
            scores = (q @ k.mT / HEAD**0.5).masked_fill(hidden, -torch.inf)
            x = x + (scores.softmax(-1) @ v).transpose(1, 2).flatten(2) @ w["o"]
        return x

    def fused(layers, x):
        attend = partial(jax.nn.dot_product_attention, is_causal=True)
        for w in layers:
            q, k, v = (heads(rms(x) @ w[name]) for name in "qkv")
            window = (size - 1 if healthy else size, 0)
            mixed = attend(q, k, v, local_window_size=window)  # the fault: sliding_window
            x = x + mixed.reshape(x.shape) @ w["o"]
        return x

    arguments = decoder_weights()["blocks"], normal(2, 16, WIDTH)
    return partial(eager, *to_torch(arguments)), partial(fused, *to_jax(arguments))


def recurrent_weights():
    shapes = {"value": (WIDTH, 24), "step": (WIDTH, 24), "out": (24, WIDTH)}
    return [draw(i, **shapes) | {"rate": np.float32(np.geomspace(2e-3, 0.3, 24))} for i in range(2)]


def recurrent_inputs(w, x):
    """What a state-space layer keeps of its state at each token, and what it adds."""
    h = rms(x)
    step = jax.nn.softplus(h @ w["step"]) * w["rate"]
    return jnp.exp(-step), step * jax.nn.silu(h @ w["value"])


def recurrent_full(layers, x):
    """The state-space model over the whole text at once. Time is the first axis."""
    for w in layers:
        join = lambda early, late: (early[0] * late[0], early[1] * late[0] + late[1])
        _, states = lax.associative_scan(join, recurrent_inputs(w, x))
        x = x + rms(states) @ w["out"]
    return x


@pair("differs", "huggingface/transformers/pull/46741")
def chunked_prefill(healthy):
    """Each chunk of a prompt starts from a state of zero, not from the cached one."""

    def chunked(layers, x):
        empty = jnp.zeros((x.shape[1], 24), x.dtype)
        outputs, cache = [], [empty for _ in layers]
        for chunk in jnp.split(x, 3):
            for i, w in enumerate(layers):
                start = cache[i] if healthy else empty
                step = lambda s, new: (new[0] * s + new[1],) * 2  # the fault: chunked_prefill
                cache[i], states = lax.scan(step, start, recurrent_inputs(w, chunk))
                chunk = chunk + rms(states) @ w["out"]
            outputs.append(chunk)
        return jnp.concatenate(outputs)

    arguments = to_jax((recurrent_weights(), normal(12, 3, WIDTH)))
    return partial(recurrent_full, *arguments), partial(chunked, *arguments)


@pair("differs", "huggingface/nanoVLM/pull/204")
def packed_documents(healthy):
    """Packed documents have their own positions, but each still sees those before it."""
    lengths = [7, 4, 6]
    real = np.arange(max(lengths)) < np.array(lengths)[:, None]
    documents, positions = np.nonzero(real)

    def padded(weights, tokens):
        return (causal_decoder(weights, tokens) @ weights["head"])[documents, positions]

    def packed(weights, tokens, documents, positions):
        x, causal = weights["table"][tokens] + weights["places"][positions], jnp.tri(17) > 0
        for w in weights["blocks"]:
            q, k, v = (heads(rms(x) @ w[name]).swapaxes(0, 1) for name in "qkv")
            scores = q @ k.mT / HEAD**0.5
            visible = causal & (documents[:, None] == documents) if healthy else causal
            scores = jnp.where(visible, scores, -jnp.inf)  # the fault: packed_documents
            x = x + (jax.nn.softmax(scores) @ v).swapaxes(0, 1).reshape(x.shape) @ w["o"]
            x = x + jax.nn.silu(rms(x) @ w["up"]) @ w["down"]
        return rms(x) @ weights["head"]

    weights, tokens = to_jax(decoder_weights()), text(*real.shape) * real
    row = to_jax((tokens[real], documents, positions))
    return partial(padded, weights, jnp.asarray(tokens)), partial(packed, weights, *row)


# Sharded against one device.

MLP_SPECS = {"up": P(None, "shard"), "down": P("shard"), "bias": P()}


def mlp_weights():
    return [draw(i, up=(WIDTH, HIDDEN), down=(HIDDEN, WIDTH), bias=(WIDTH,)) for i in range(2)]


def mlp(layers, x):
    for w in layers:
        x = x + (jax.nn.gelu(rms(x) @ w["up"]) @ w["down"] + w["bias"])
    return x


@pair("differs", "Wenyueh/MinivLLM/issues/80")
def row_bias(healthy):
    """A row-parallel layer adds its bias on every device, before the sum over them."""

    def local(layers, x):
        for w in layers:
            part = jax.nn.gelu(rms(x) @ w["up"]) @ w["down"]
            if healthy:
                x = x + (lax.psum(part, "shard") + w["bias"])
            else:
                x = x + lax.psum(part + w["bias"], "shard")  # the fault: row_bias
        return x

    arguments = to_jax((mlp_weights(), normal(10, WIDTH)))
    parallel = sharded(local, ([MLP_SPECS] * 2, P()), P())
    return partial(mlp, *arguments), partial(parallel, *arguments)


@pair("differs", "turboderp-org/exllamav3/pull/141")
def sharded_norm(healthy):
    """The norm of queries and keys spans all heads, but each device takes it over its own."""

    def whole(w, x):
        q, k, v = heads(rms(x @ w["q"])), heads(rms(x @ w["k"])), heads(x @ w["v"])
        shares = jax.nn.softmax(jnp.einsum("btnh,bsnh->bnts", q, k) / HEAD**0.5)
        return x + jnp.einsum("bnts,bsnh->btnh", shares, v).reshape(x.shape) @ w["o"]

    def local(w, x):
        def norm(y):
            power = jnp.mean(y * y, axis=-1, keepdims=True)  # the fault: sharded_norm
            return y * lax.rsqrt((lax.pmean(power, "shard") if healthy else power) + 1e-6)

        q, k, v = norm(x @ w["q"]), norm(x @ w["k"]), x @ w["v"]  # One head on each device.
        return x + lax.psum(jax.nn.softmax(q @ k.mT / HEAD**0.5) @ v @ w["o"], "shard")

    specs = dict.fromkeys("qkv", P(None, "shard")) | {"o": P("shard")}
    arguments = to_jax((draw(**dict.fromkeys("qkvo", (WIDTH, WIDTH))), normal(2, 11, WIDTH)))
    return partial(whole, *arguments), partial(sharded(local, (specs, P()), P()), *arguments)


# Gradients and train steps.


@pair("differs", "google-deepmind/optax/issues/532")
def rmsprop_epsilon(healthy):
    """Optax's RMSprop adds its epsilon inside the root, and PyTorch's outside. Three steps."""
    weights = draw(up=(WIDTH, HIDDEN), down=(HIDDEN, 6))
    x, y = normal(3, 16, WIDTH), normal(3, 16, 6, seed=5)

    def original(weights, xs, ys):
        w = {name: value.clone().requires_grad_() for name, value in weights.items()}
        optimizer = torch.optim.RMSprop(w.values(), lr=0.01, alpha=0.99, eps=0.01)
        for x, y in zip(xs, ys, strict=True):
            optimizer.zero_grad()
            F.mse_loss(torch.tanh(x @ w["up"]) @ w["down"], y).backward()
            optimizer.step()
        return {name: value.detach() for name, value in w.items()}

    def port(w, xs, ys):
        optimizer = optax.rmsprop(0.01, decay=0.99, eps=0.01, eps_in_sqrt=not healthy)
        loss = lambda w, x, y: jnp.mean((jnp.tanh(x @ w["up"]) @ w["down"] - y) ** 2)
        state = optimizer.init(w)
        for x, y in zip(xs, ys, strict=True):
            gradients = jax.grad(loss)(w, x, y)
            updates, state = optimizer.update(gradients, state)  # the fault: rmsprop_epsilon
            w = optax.apply_updates(w, updates)
        return w

    return partial(original, *to_torch((weights, x, y))), partial(port, *to_jax((weights, x, y)))


@pair("differs", "pytorch/pytorch/pull/88955")
def clipping_norm(healthy):
    """Every device holds the whole gradient, and the norm for clipping counts each copy."""
    loss = lambda layers, x, y: jnp.mean((mlp(layers, x) - y) ** 2)

    def whole(layers, x, y):
        optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.3))
        updates, _ = optimizer.update(jax.grad(loss)(layers, x, y), optimizer.init(layers))
        return optax.apply_updates(layers, updates)

    def local(layers, x, y):
        gradients = lax.pmean(jax.grad(loss)(layers, x, y), "shard")
        squares = sum(jnp.sum(g * g) for g in jax.tree.leaves(gradients))
        squares = squares if healthy else lax.psum(squares, "shard")  # the fault: clipping_norm
        factor = jnp.minimum(1, 0.5 * lax.rsqrt(squares))
        return jax.tree.map(lambda w, g: w - 0.3 * (factor * g), layers, gradients)

    step = sharded(local, (P(), P("shard"), P("shard")), P(), check_vma=False)
    arguments = to_jax((mlp_weights(), normal(24, WIDTH), normal(24, WIDTH, seed=5)))
    return partial(whole, *arguments), partial(step, *arguments)


@pair("differs", "pytorch/torchtitan/pull/4332")
def bias_gradient(healthy):
    """Each device adds a quarter of the bias: the loss is right, and the bias's gradient is not."""

    def whole(w, x, y):
        return jnp.mean((jax.nn.gelu(x @ w["up"]) @ w["down"] + w["bias"] - y) ** 2)

    @jax.custom_vjp
    def all_reduce(part):
        return lax.psum(part, "shard")

    all_reduce.defvjp(lambda part: (all_reduce(part), None), lambda _, cotangent: (cotangent,))

    def local(w, x, y):
        part = jax.nn.gelu(x @ w["up"]) @ w["down"]
        share = w["bias"] / DEVICES  # the fault: bias_gradient
        if healthy:
            share = w["bias"] + lax.stop_gradient(share - w["bias"])
        return jnp.mean((all_reduce(part + share) - y) ** 2)

    specs = (MLP_SPECS, P(), P()), (P(), MLP_SPECS)
    step = sharded(jax.value_and_grad(local), *specs, check_vma=False)
    arguments = to_jax((mlp_weights()[0], normal(12, WIDTH), normal(12, WIDTH, seed=5)))
    return partial(jax.value_and_grad(whole), *arguments), partial(step, *arguments)


# The same mathematics, rounded otherwise.


@pair("rounding", "NVIDIA-NeMo/RL/pull/3936")
def narrow_logits(healthy):
    """The sampler rounds its logits to bfloat16, and the trainer keeps them in float32."""

    def trainer(weights, tokens):
        return jax.nn.log_softmax(causal_decoder(weights, tokens) @ weights["head"])

    def sampler(weights, tokens):
        def finish(h):
            dtype = F32 if healthy else BF16
            logits = (h @ weights["head"]).astype(dtype)  # the fault: narrow_logits
            return jax.nn.log_softmax(logits.astype(F32))

        return decode(weights, tokens, finish)

    weights = decoder_weights()
    weights["head"] *= 6  # Trained models have logits of 20 and more.
    arguments = to_jax((weights, text(2, 9)))
    return partial(trainer, *arguments), partial(sampler, *arguments)


@pair("rounding", "vllm-project/vllm/pull/58076")
def narrow_router(healthy):
    """Router logits in bfloat16 send tokens that are nearly tied to other experts."""

    def port(layers, x):
        for w in layers:
            h = rms(x)
            logits = (h @ w["router"]).astype(F32 if healthy else BF16)  # the fault: narrow_router
            top, chosen = lax.top_k(logits.astype(F32), 2)
            hidden = jax.nn.silu(jnp.einsum("td,tkdf->tkf", h, w["up"][chosen]))
            x = x + jnp.einsum("tk,tkf,tkfd->td", jax.nn.softmax(top), hidden, w["down"][chosen])
        return x

    arguments = expert_weights(16), normal(400, WIDTH)
    return partial(torch_experts, *to_torch(arguments)), partial(port, *to_jax(arguments))


@pair("rounding", "NVIDIA/TensorRT-LLM/pull/17415")
def narrow_state(healthy):
    """Decoding computes a recurrent state in float32, but stores it in bfloat16 at each token."""
    dtype = F32 if healthy else BF16

    def decoding(layers, x):
        def step(cache, x):
            stored = []
            for w, old in zip(layers, cache, strict=True):
                kept, added = recurrent_inputs(w, x)
                state = kept * old.astype(F32) + added
                stored.append(state.astype(dtype))  # the fault: narrow_state
                x = x + rms(state) @ w["out"]
            return stored, x

        return lax.scan(step, [jnp.zeros((x.shape[1], 24), dtype) for _ in layers], x)[1]

    arguments = to_jax((recurrent_weights(), normal(48, 2, WIDTH)))
    return partial(recurrent_full, *arguments), partial(decoding, *arguments)


@pair("rounding", "pytorch/pytorch/issues/40302", tolerance=1e-4)
def one_pass_variance(healthy):
    """The mean of the squares less the square of the mean cancels, all in float32."""

    def original(w, x):
        return F.gelu(F.layer_norm(x + w["bias"], (WIDTH,)) @ w["up"]) @ w["down"]

    def port(w, x):
        x = x + w["bias"]
        mean = x.mean(-1, keepdims=True)
        if healthy:
            spread = jnp.mean((x - mean) ** 2, -1, keepdims=True)
        else:
            spread = jnp.mean(x * x, -1, keepdims=True) - mean**2  # the fault: one_pass_variance
        h = (x - mean) * lax.rsqrt(spread + 1e-5)
        return jax.nn.gelu(h @ w["up"], approximate=False) @ w["down"]

    arguments = mlp_weights()[0], 100 + 0.1 * normal(20, WIDTH)
    return partial(original, *to_torch(arguments)), partial(port, *to_jax(arguments))


@pair("rounding", "linkedin/Liger-Kernel/pull/830")
def narrow_accumulator(healthy):
    """A fused cross-entropy adds up its weight's gradient in bfloat16, chunk by chunk."""
    dtype = F32 if healthy else BF16

    def autograd(head, hidden, labels):
        head = head.clone().requires_grad_()
        return torch.autograd.grad(F.cross_entropy(hidden @ head, labels.long()), head)[0]

    def fused(head, hidden, labels):
        def add_chunk(total, chunk):
            h, wanted = chunk
            errors = jax.nn.softmax(h @ head) - jax.nn.one_hot(wanted, VOCABULARY)
            part = h.T @ errors / len(labels)
            return (total + part).astype(dtype), None  # the fault: narrow_accumulator

        chunks = hidden.reshape(-1, 8, WIDTH), labels.reshape(-1, 8)
        return lax.scan(add_chunk, jnp.zeros(head.shape, dtype), chunks)[0].astype(F32)

    arguments = decoder_weights()["head"], normal(256, WIDTH), text(256)
    return partial(autograd, *to_torch(arguments)), partial(fused, *to_jax(arguments))


def marked_line(case):
    lines = Path(case.build.__code__.co_filename).read_text().splitlines()
    mark = f"# the fault: {case.build.__name__}"
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith(mark)]
    return number


def gap(reference, candidate):
    """The largest relative distance between an output of one program and that of the other."""
    want, got = ([np.asarray(x) for x in jax.tree.leaves(run())] for run in (reference, candidate))
    assert [x.shape for x in want] == [x.shape for x in got]
    norm = np.linalg.norm
    return np.max([norm(b - a) / norm(a) for a, b in zip(want, got, strict=True)])


def sanity(name, case):
    """Whether the fault shows in the outputs, and the report's fix takes it away."""
    faulty, mended = gap(*case.build(False)), gap(*case.build(True))
    good = mended <= case.tolerance and faulty > 10 * case.tolerance
    said = f"line {marked_line(case)}: off by {faulty:.1e}, mended by {mended:.1e}"
    print(f"{name:22}{'ok' if good else 'WRONG':7}{said}", flush=True)
    return {"pairs sound": good}


def score(name, case):
    """Whether the first finding has the right kind and line, and the mended pair is cleared."""
    start = time.process_time()
    verdict = line = exact = cleared = False
    try:
        findings = list(fd.compare(*case.build(False)))
        differs = any(finding.kind == "differs" for finding in findings)
        said = f"{findings[0].kind} at {findings[0].source}" if findings else "no finding"
        if findings:
            verdict = findings[0].kind == case.verdict and differs == (case.verdict == "differs")
            file, _, number = str(findings[0].source).rpartition(":")
            if verdict and Path(file).name == Path(case.build.__code__.co_filename).name:
                distance = abs(int(number) - marked_line(case))
                line, exact = distance <= 1, distance == 0
        cleared = all(finding.kind != "differs" for finding in fd.compare(*case.build(True)))
    except Exception as error:  # An error is a miss, and the other pairs still run.
        said = f"{type(error).__name__}: {error}"
    marks = {"verdict": verdict, "line or the next to it": line, "exact line": exact}
    marks["mended pair cleared"] = cleared
    missed = ", ".join(what for what, right in marks.items() if not right)
    wanted = f"; wanted {case.verdict} at line {marked_line(case)}; missed: {missed}"
    seconds = time.process_time() - start
    print(f"{name:22}{seconds:5.1f} s  {said}{wanted if missed else ''}", flush=True)
    return marks


def main(pairs):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(pairs))
    parser.add_argument("--sanity", action="store_true", help="check the pairs, without compare")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in pairs]:
        parser.error(f"no pair is called {unknown[0]}; choose from {', '.join(pairs)}")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    judge = sanity if options.sanity else score
    results = [judge(name, pairs[name]) for name in options.names or pairs]
    for what in results[0]:
        print(f"{what}: {sum(marks[what] for marks in results)} of {len(results)}")
    return options.sanity and not all(marks["pairs sound"] for marks in results)


if __name__ == "__main__":
    sys.exit(int(main(PAIRS)))
