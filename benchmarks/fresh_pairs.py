"""Ten more pairs for `fd.compare`, with faults and rewrites that `field_pairs.py` does not have.

    python benchmarks/fresh_pairs.py [--sanity] [NAME ...]

They are made up, and are built and scored as those are. The verdicts and lines are model-labelled.
"""

import copy
import sys
from functools import partial

import field_pairs
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from field_pairs import BF16, F32, Pair, draw, normal, randomized, rms, state_of, to_jax, to_torch
from jax import lax
from jax.sharding import PartitionSpec as P

PAIRS: dict[str, Pair] = {}


def pair(verdict, tolerance=1e-5):
    def register(build):
        PAIRS[build.__name__] = Pair(build, verdict, "", tolerance)
        return build

    return register


@pair("differs")
def running_variance(healthy):
    """A batch norm's outputs are right, but it stores the biased variance."""
    model = randomized(torch.nn.Sequential(torch.nn.Linear(10, 14), torch.nn.BatchNorm1d(14)))
    x = normal(12, 10)

    def original():
        own = copy.deepcopy(model).train()
        return own(torch.tensor(x)).relu(), own[1].running_mean, own[1].running_var

    def port(w, x):
        h = x @ w["0.weight"].T + w["0.bias"]
        y = (h - h.mean(0)) / jnp.sqrt(h.var(0) + 1e-5) * w["1.weight"] + w["1.bias"]
        mean = 0.9 * w["1.running_mean"] + 0.1 * h.mean(0)
        spread = h.var(0, ddof=1 if healthy else 0)  # the fault: running_variance
        return jax.nn.relu(y), mean, 0.9 * w["1.running_var"] + 0.1 * spread

    return original, partial(port, state_of(model), jnp.asarray(x))


@pair("differs", tolerance=2e-2)
def grouped_heads(healthy):
    """Grouped keys and values are tiled where they should be repeated. The port is in bfloat16."""
    weights, x = draw(q=(32, 48), k=(32, 16), v=(32, 16), o=(48, 32)), normal(2, 9, 32)

    def original(w, x):
        q, k, v = ((x @ w[n]).unflatten(-1, (-1, 8)).transpose(1, 2) for n in "qkv")
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return x + y.transpose(1, 2).flatten(2) @ w["o"]

    def port(w, x):
        q, k, v = ((x @ w[n]).reshape(2, 9, -1, 8) for n in "qkv")
        spread = partial(jnp.repeat, repeats=3, axis=2)
        k = spread(k) if healthy else jnp.tile(k, (1, 1, 3, 1))  # the fault: grouped_heads
        scores = jnp.einsum("btnh,bsnh->bnts", q, k) * 8**-0.5
        shares = jax.nn.softmax(scores, where=jnp.tri(9, dtype=bool))
        y = jnp.einsum("bnts,bsnh->btnh", shares, spread(v))
        return (x + y.reshape(2, 9, 48) @ w["o"]).astype(F32)

    narrow = jax.tree.map(lambda x: jnp.asarray(x, BF16), (weights, x))
    return partial(original, *to_torch((weights, x))), partial(port, *narrow)


@pair("differs")
def forget_bias(healthy):
    """The port's LSTM adds one to its forget gate, as some libraries do."""
    lstm, x = randomized(torch.nn.LSTM(10, 12)), normal(6, 3, 10)

    def port(w, x):
        joined = jnp.concatenate([w["weight_ih_l0"], w["weight_hh_l0"]], axis=1).T

        def cell(state, x):
            h, c = state
            gates = jnp.concatenate([x, h], -1) @ joined + (w["bias_ih_l0"] + w["bias_hh_l0"])
            i, f, g, o = jnp.split(gates, 4, -1)
            kept = c * jax.nn.sigmoid(f if healthy else f + 1)  # the fault: forget_bias
            c = kept + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        return lax.scan(cell, (jnp.zeros((3, 12)),) * 2, x)[1]

    return lambda: lstm(torch.tensor(x))[0], partial(port, state_of(lstm), jnp.asarray(x))


@pair("differs")
def online_softmax(healthy):
    """Attention by blocks rescales its running sum, but not its running output."""

    def plain(w, x):
        q, k, v = (x @ w[n] for n in "qkv")
        return rms(x + jax.nn.softmax(q @ k.T / 4) @ v @ w["o"])

    def blockwise(w, x):
        q, k, v = (x @ w[n] for n in "qkv")

        def block(state, kv):
            peak, total, out = state
            scores = q @ kv[0].T / 4
            higher = jnp.maximum(peak, scores.max(-1, keepdims=True))
            shares, shrink = jnp.exp(scores - higher), jnp.exp(peak - higher)
            total = total * shrink + shares.sum(-1, keepdims=True)
            out = (out * shrink if healthy else out) + shares @ kv[1]  # the fault: online_softmax
            return (higher, total, out), None

        start = jnp.full((24, 1), -jnp.inf), jnp.zeros((24, 1)), jnp.zeros((24, 16))
        _, total, out = lax.scan(block, start, (k.reshape(4, 6, 16), v.reshape(4, 6, 16)))[0]
        return rms(x + out / total @ w["o"])

    arguments = to_jax((draw(**dict.fromkeys("qkv", (20, 16)), o=(16, 20)), normal(24, 20)))
    return partial(plain, *arguments), partial(blockwise, *arguments)


@pair("differs")
def merged_adapter(healthy):
    """A low-rank adapter is merged into its weight with the scale of another convention."""
    layers = [draw(i, base=(24, 24), a=(24, 4), b=(4, 24)) for i in range(2)]

    def apart(layers, x):
        for w in layers:
            x = torch.tanh(x @ w["base"] + (x @ w["a"]) @ w["b"] * (3 / 4))
        return x

    def merged(layers, x):
        for w in layers:
            update = w["a"] @ w["b"] * (3 / 4 if healthy else 3 / 2)  # the fault: merged_adapter
            x = jnp.tanh(x @ (w["base"] + update))
        return x

    arguments = layers, normal(10, 24)
    return partial(apart, *to_torch(arguments)), partial(merged, *to_jax(arguments))


@pair("differs")
def mean_of_means(healthy):
    """Accumulated gradients weigh each microbatch alike, although their token counts differ."""
    labels = np.where(np.arange(8) < np.array([[8], [3], [5]]), field_pairs.text(3, 8) % 11, -100)

    def whole(w, x, labels):
        w = {name: value.clone().requires_grad_() for name, value in w.items()}
        logits = torch.tanh(x @ w["up"]) @ w["head"]
        F.cross_entropy(logits.flatten(0, 1), labels.flatten().long()).backward()
        return {name: value.grad for name, value in w.items()}

    def accumulated(w, x, labels):
        def loss(w, x, wanted):
            logs = jax.nn.log_softmax(jnp.tanh(x @ w["up"]) @ w["head"])
            total = -jnp.sum(logs * jax.nn.one_hot(wanted, 11))
            count = jnp.sum(labels >= 0) if healthy else 3 * jnp.sum(wanted >= 0)
            return total / count  # the fault: mean_of_means

        each = [jax.grad(loss)(w, x[i], labels[i]) for i in range(3)]
        return jax.tree.map(lambda *parts: sum(parts), *each)

    arguments = draw(up=(12, 20), head=(20, 11)), normal(3, 8, 12), np.int32(labels)
    return partial(whole, *to_torch(arguments)), partial(accumulated, *to_jax(arguments))


@pair("differs")
def circular_convolution(healthy):
    """A long convolution by FFT is not padded, so that its end wraps round to its start."""

    def direct(w, x):
        u = F.pad((x @ w["in"]).mT, (15, 0))
        return F.conv1d(u, w["taps"].T.flip(1)[:, None], groups=12).mT.tanh() @ w["out"]

    def by_fft(w, x):
        u, size = x @ w["in"], 32 if healthy else 16
        signal = jnp.fft.rfft(u, size, axis=1)  # the fault: circular_convolution
        taps = jnp.fft.rfft(w["taps"], size, axis=0)
        y = jnp.fft.irfft(signal * taps, size, axis=1)[:, :16]
        return jnp.tanh(y) @ w["out"]

    arguments = draw(**{"in": (10, 12)}, taps=(16, 12), out=(12, 10)), normal(2, 16, 10)
    return partial(direct, *to_torch(arguments)), partial(by_fft, *to_jax(arguments))


@pair("differs")
def local_maximum(healthy):
    """A cross-entropy over a sharded vocabulary subtracts each shard's own maximum."""

    def whole(head, x, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(rms(x) @ head), labels[:, None], 1)[:, 0]

    def local(head, x, labels):
        logits = rms(x) @ head
        own = logits.max(-1, keepdims=True)
        peak = lax.pmax(own, "shard") if healthy else own
        shifted = logits - peak  # the fault: local_maximum
        total = lax.psum(jnp.exp(shifted).sum(-1), "shard")
        is_label = labels[:, None] == 18 * lax.axis_index("shard") + jnp.arange(18)
        return jnp.log(total) - lax.psum(jnp.where(is_label, shifted, 0).sum(-1), "shard")

    arguments = to_jax((draw(head=(20, 72))["head"], normal(14, 20), field_pairs.text(14)))
    parallel = field_pairs.sharded(local, (P(None, "shard"), P(), P()), P())
    return partial(whole, *arguments), partial(parallel, *arguments)


@pair("rounding")
def narrow_decay(healthy):
    """Linear attention sums its log-decays in bfloat16, and then takes their differences."""

    def recurrent(w, x):
        q, k, v = (x @ w[n] for n in "qkv")
        state, outputs = torch.zeros(8, 8), []
        for t, decay in enumerate(torch.sigmoid(x @ w["gate"])):
            state = decay * state + torch.outer(k[t], v[t])
            outputs.append(q[t] @ state)
        return torch.stack(outputs)

    def parallel(w, x):
        q, k, v = (x @ w[n] for n in "qkv")
        logs = jax.nn.log_sigmoid(x @ w["gate"])
        sums = jnp.cumsum(logs).astype(F32 if healthy else BF16)  # the fault: narrow_decay
        spans = sums.astype(F32)[:, None] - sums.astype(F32)
        return (q @ k.T * jnp.exp(jnp.where(jnp.tri(40, dtype=bool), spans, -jnp.inf))) @ v

    arguments = draw(**dict.fromkeys("qkv", (12, 8)), gate=(12,)), normal(40, 12)
    return partial(recurrent, *to_torch(arguments)), partial(parallel, *to_jax(arguments))


@pair("rounding")
def narrow_distances(healthy):
    """Squared distances by one matmul, whose result is rounded to float16 before it cancels."""

    def direct(points, centres, values):
        return jax.nn.softmax(-jnp.sum((points[:, None] - centres) ** 2, -1)) @ values

    def expanded(points, centres, values):
        dtype = F32 if healthy else jnp.float16
        products = (points @ centres.T).astype(dtype)  # the fault: narrow_distances
        squares = jnp.sum(points**2, -1)[:, None] + jnp.sum(centres**2, -1)
        return jax.nn.softmax(2 * products.astype(F32) - squares) @ values

    near = lambda count, seed: 1.5 + 0.3 * normal(count, 16, seed=seed)
    arguments = to_jax((near(20, 1), near(12, 2), normal(12, 6)))
    return partial(direct, *arguments), partial(expanded, *arguments)


if __name__ == "__main__":
    sys.exit(int(field_pairs.main(PAIRS)))
