"""What `diagnose` says of stock models in bfloat16, beside an independent truth to judge it by.

    python benchmarks/stock_models.py [NAME ...] [--truth-only] [--every-array]

It needs `pip install dm-haiku equinox keras-hub==0.32.0 keras==3.15.1`. Each model is small, and
set to bfloat16 compute and float32 weights in its library's own way. Its AdamW step is taken after
a few in float32, since Adam's first update is only the gradient's sign.

The truth is the relative L2 error against the same model built in float32, on the same arguments.
XLA is told to keep every rounding, as written. In a model with experts, the truth includes the
tokens that a near tie sends elsewhere.
"""

import argparse
import dataclasses
import functools
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fp8debug as fd

os.environ["KERAS_BACKEND"] = "jax"

bf16, f32 = jnp.bfloat16, jnp.float32
BATCH, LENGTH, VOCABULARY, WIDTH, SIDE, CLASSES = 16, 64, 256, 64, 64, 10
WARM_STEPS, MOMENTUM = 10, 0.9
OPTIMIZER = optax.adamw(1e-3, b1=MOMENTUM)


@dataclasses.dataclass(frozen=True)
class Model:
    """`init(x)` gives `(params, state)`, and `apply(params, state, x)` gives `(logits, state)`."""

    init: Callable
    apply: Callable


def pictures(seed):
    """Each class is a coarse pattern under noise."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=BATCH, dtype=np.int32)
    patterns = np.random.default_rng(0).standard_normal((CLASSES, 8, 8, 3))
    clean = patterns[labels].repeat(SIDE // 8, 1).repeat(SIDE // 8, 2)
    return np.float32(clean + rng.standard_normal(clean.shape)), labels


def text(seed):
    """Tokens follow Zipf's law, as words do, and half of the time the token before."""
    rng, share = np.random.default_rng(seed), 1 / np.arange(1, VOCABULARY + 1)
    ids = np.int32(rng.choice(VOCABULARY, (BATCH, LENGTH + 1), p=share / share.sum()))
    follows = rng.random((BATCH, LENGTH // 2)) < 0.5
    ids[:, 1::2] = np.where(follows, (7 * ids[:, :-1:2] + 1) % VOCABULARY, ids[:, 1::2])
    return ids[:, :-1], ids[:, 1:]


def haiku_resnet(dtype):
    """One block to a group. As in Haiku's ImageNet example, batch norm computes in float32."""
    import haiku as hk
    import jmp

    @hk.without_apply_rng
    @hk.transform_with_state
    def net(x):
        with (
            hk.mixed_precision.push_policy(hk.nets.ResNet, jmp.Policy(f32, dtype, dtype)),
            hk.mixed_precision.push_policy(hk.BatchNorm, jmp.Policy(f32, f32, dtype)),
        ):
            resnet = hk.nets.ResNet(
                (1, 1, 1, 1), CLASSES, bottleneck=False, channels_per_group=(16, 32, 64, 128)
            )
            return resnet(x, is_training=True)

    return Model(functools.partial(jax.jit(net.init), jax.random.key(0)), net.apply)


def flax_gru(dtype):
    import flax.linen as nn

    net = nn.Sequential(
        [
            nn.Embed(VOCABULARY, WIDTH, dtype=dtype),
            nn.RNN(nn.GRUCell(WIDTH, dtype=dtype)),
            nn.Dense(VOCABULARY, dtype=dtype),
        ]
    )
    return Model(
        lambda x: (jax.jit(net.init)(jax.random.key(0), x), {}),
        lambda params, state, x: (net.apply(params, x), state),
    )


def equinox_lstm(dtype):
    """Equinox has no policy: the weights are cast on the way in, and so the cell is `dtype` too."""
    import equinox as eqx

    def init(x):
        keys = jax.random.split(jax.random.key(0), 3)
        embed = eqx.nn.Embedding(VOCABULARY, WIDTH, key=keys[0])
        cell = eqx.nn.LSTMCell(WIDTH, WIDTH, key=keys[1])
        head = eqx.nn.Linear(WIDTH, VOCABULARY, key=keys[2])
        return {"embed": embed, "cell": cell, "head": head}, {}

    def apply(params, state, x):
        layers = jax.tree.map(lambda weight: weight.astype(dtype), params)

        def advance(carry, token):
            carry = layers["cell"](layers["embed"](token), carry)
            return carry, layers["head"](carry[0])

        zeros = jnp.zeros(WIDTH, dtype)
        return jax.vmap(lambda ids: jax.lax.scan(advance, (zeros, zeros), ids)[1])(x), state

    return Model(init, apply)


def from_keras(make):
    """Builds `make(keras)` under Keras's own policy. Its variables are named by their paths."""

    def build(dtype):
        import keras

        keras.utils.clear_session()
        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy("mixed_bfloat16" if dtype == bf16 else "float32")
        net = make(keras)
        groups = net.trainable_variables, net.non_trainable_variables
        # Two variables may share a path. The number also keeps a dict in Keras's order.
        named = [{f"{i:03} {v.path}": v.value for i, v in enumerate(group)} for group in groups]

        def apply(params, state, x):
            weights, others = [*params.values()], [*state.values()]
            logits, new = net.stateless_call(weights, others, x, training=True)
            return logits, dict(zip(state, new, strict=True))

        return Model(lambda x: named, apply)

    return build


def mobilenet(keras):
    shape = SIDE, SIDE, 3
    return keras.applications.MobileNet(
        shape, alpha=0.25, dropout=0, weights=None, classes=CLASSES, classifier_activation=None
    )


def lstm(keras):
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((LENGTH,), dtype="int32"),
            layers.Embedding(VOCABULARY, WIDTH),
            layers.LSTM(WIDTH, return_sequences=True),
            layers.Dense(VOCABULARY),
        ]
    )


def vit(keras):
    import keras_hub

    backbone = keras_hub.models.ViTBackbone((SIDE, SIDE, 3), 8, 2, 4, WIDTH, 4 * WIDTH)
    return keras_hub.models.ViTImageClassifier(backbone, num_classes=CLASSES)


def language_model(name, **sizes):
    """A backbone of keras-hub, with the head that its `CausalLM` has."""

    def make(keras):
        import keras_hub

        backbone = getattr(keras_hub.models, f"{name}Backbone")(
            VOCABULARY, num_layers=2, hidden_dim=WIDTH, intermediate_dim=2 * WIDTH, **sizes
        )
        ids = keras.Input((LENGTH,), dtype="int32")
        hidden = backbone({"token_ids": ids, "padding_mask": keras.ops.ones_like(ids)})
        return keras.Model(ids, backbone.token_embedding(hidden, reverse=True))

    return from_keras(make)


HEADS = {"num_query_heads": 4, "num_key_value_heads": 2}
FINE_EXPERTS = {"num_experts": 8, "top_k": 2, "moe_intermediate_dim": WIDTH // 2}
MODELS = {
    "flax_gru": (flax_gru, text),
    "equinox_lstm": (equinox_lstm, text),
    "keras_lstm": (from_keras(lstm), text),
    "haiku_resnet": (haiku_resnet, pictures),
    "keras_mobilenet": (from_keras(mobilenet), pictures),
    "vit": (from_keras(vit), pictures),
    "gpt2": (language_model("GPT2", num_heads=4, dropout=0, max_sequence_length=LENGTH), text),
    "gemma": (language_model("Gemma", head_dim=16, **HEADS), text),
    "mixtral": (language_model("Mixtral", num_experts=4, **HEADS), text),
    "qwen3_moe": (language_model("Qwen3Moe", head_dim=16, **HEADS, **FINE_EXPERTS), text),
}


def train_step(model):
    def loss(params, state, x, labels):
        logits, state = model.apply(params, state, x)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(f32), labels)
        return losses.mean(), (logits, state)

    def step(params, state, moments, x, labels):
        (value, (logits, state)), grads = jax.value_and_grad(loss, has_aux=True)(
            params, state, x, labels
        )
        updates, moments = OPTIMIZER.update(grads, moments, params)
        return optax.apply_updates(params, updates), state, moments, value, logits

    return step


def prepared(name):
    """The step in bfloat16, its arguments, and what the step in float32 makes of them."""
    build, data = MODELS[name]
    wide = build(f32)
    params, state = wide.init(data(0)[0])
    step, carried = jax.jit(train_step(wide)), (params, state, jax.jit(OPTIMIZER.init)(params))
    for seed in range(1, WARM_STEPS + 1):
        carried = step(*carried, *data(seed))[:3]
    args = *carried, *data(0)
    exact = step(*args)
    return train_step(build(bf16)), args, exact


def arrays(tree):
    """The floats of a tree in float64, by path."""
    return {
        jax.tree_util.keystr(path): np.asarray(leaf, np.float64)
        for path, leaf in jax.tree.leaves_with_path(tree)
        if jnp.issubdtype(leaf.dtype, jnp.floating)
    }


def quantities(args, outputs):
    def change(new, old, kept=1):
        old = arrays(old)
        return {path: array - kept * old[path] for path, array in arrays(new).items()}

    params, state, moments, loss, logits = outputs
    return {
        "loss": arrays(loss),
        "logits": arrays(logits),
        "probabilities": arrays(jax.nn.softmax(logits.astype(f32))),
        "new state": arrays(state),
        "the state's change": change(state, args[1]),
        "gradient": change(moments[0].mu, args[2][0].mu, MOMENTUM),  # But for a factor.
        "new first moment": arrays(moments[0].mu),
        "new second moment": arrays(moments[0].nu),
        "whole update": change(params, args[0]),
    }


def print_error(what, got, exact, every_array):
    """All arrays together. Then each, or the worst of those whose size or error counts in it."""
    off = {path: np.linalg.norm(got[path] - exact[path]) for path in exact}
    size = {path: np.linalg.norm(exact[path]) + 1e-300 for path in exact}
    total = np.linalg.norm([*size.values()])
    print(f"  {what:19}{np.linalg.norm([*off.values()]) / total:9.3%}", flush=True)
    ranked = sorted(filter(None, exact), key=lambda path: -off[path] / size[path])
    counted = [path for path in ranked if max(off[path], size[path]) > 1e-3 * total]
    for path in ranked if every_array else counted[:1]:
        error, share = 100 * off[path] / size[path], size[path] / total
        print(f"      {error:.3g}% in {path}, which has {share:.2%} of the norm")


def examine(name, truth_only, every_array):
    step, args, exact = prepared(name)
    outputs = jax.jit(step, compiler_options={"xla_allow_excess_precision": False})(*args)
    got, exact = quantities(args, outputs), quantities(args, exact)
    count = sum(weight.size for weight in jax.tree.leaves(args[0]))
    print(f"\n== {name}: {count:,} weights. Against float32:")
    for what in filter(exact.get, exact):
        print_error(what, got[what], exact[what], every_array)
    if not truth_only:
        print(f"\n{fd.diagnose(step, *args, progress=False)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--truth-only", action="store_true", help="do not run diagnose")
    parser.add_argument("--every-array", action="store_true", help="not only the worst")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in MODELS]:
        parser.error(f"no model is named {unknown[0]}. Choose from {', '.join(MODELS)}")
    for name in arguments.names or MODELS:
        examine(name, arguments.truth_only, arguments.every_array)


if __name__ == "__main__":
    main()
