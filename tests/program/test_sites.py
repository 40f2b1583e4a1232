"""Which matmuls are sites, what they are called, and what happens to the others."""

import re
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from reference import mxfp8, normal

import fp8debug as fd

pytestmark = pytest.mark.jax_internals
X, W = jnp.asarray(normal(0, 4, 8)), jnp.asarray(normal(1, 8, 8))
STACK = jnp.asarray(normal(2, 3, 8, 8))
names = lambda sites: [layer for site in sites for layer in site.layers]


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.MultiHeadDotProductAttention(2, dtype=jnp.bfloat16, name="attn")(x), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, ids, train):
        assert train is True  # It stays static.
        embed = nn.Embed(10, 8, name="embed")
        blocks = nn.scan(
            nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        return embed.attend(blocks(name="blocks")(embed(ids), None)[0])


IDS = jnp.arange(8).reshape(2, 4)


def test_a_scanned_transformer_from_shapes_alone():
    shapes = jax.eval_shape(lambda: Transformer().init(jax.random.key(0), IDS, True))
    sites = fd.sites(Transformer().apply, shapes, IDS, train=True)
    parts = ["query", "key", "value", "out"]
    assert [s.name for s in sites] == [*(f"blocks/attn/{p}" for p in parts), "embed/embedding"]
    assert sites[0].layers == ("blocks/attn/query@0", "blocks/attn/query@1")
    assert (sites[0].weight_shape, sites[0].weight_dtype, sites[0].flops) == (
        (8, 2, 4),
        "bfloat16",
        1024,
    )
    assert [s.name for s in sites.skipped] == ["blocks/attn/bmm0", "blocks/attn/bmm1"]
    assert "attention=True" in sites.skipped[0].reason


def test_attention_and_bfloat16_leave_the_gradients_alone():
    variables = jax.jit(lambda: Transformer().init(jax.random.key(0), IDS, True))()
    loss = lambda v: (Transformer().apply(v, IDS, True) ** 2).mean()
    config = fd.Config(fd.Watch(["cur_amax"], layers="bmm1|out"), attention=True)
    (_, grads), snapshot = jax.jit(fd.value_and_grad(loss, config))(variables)
    for got, want in zip(
        *map(jax.tree.leaves, (grads, jax.jit(jax.grad(loss))(variables))), strict=True
    ):
        np.testing.assert_allclose(got, want, atol=2**-7 * max(np.abs(want).max(), 0.1))
    assert {r.layer for r in snapshot.records()} == {
        f"blocks/attn/{n}@{i}" for n in ("bmm1", "out") for i in (0, 1)
    }


@pytest.mark.parametrize(
    ("fn", "want"),
    [
        (lambda p, x: x @ p["w"] @ p["w"], ["w", "w#1"]),
        (lambda p, x: x @ p["w"] + x @ p["lora"]["a"] @ p["lora"]["b"], ["w", "lora/a", "lora/b"]),
        (lambda p, x: x @ (p["w"] + p["lora"]["a"] @ p["lora"]["b"]), ["w"]),
        (lambda p, x: x @ jnp.concatenate([p["attn"]["q"], p["attn"]["k"]], 1), ["attn/q+k"]),
        (lambda p, x: jnp.einsum("md,edf->emf", x, p["experts"]), ["experts"]),
        (lambda p, x: jnp.einsum("md,mdf->mf", x, p["experts"][x.argmax(1) % 3]), ["experts"]),
        (lambda p, x: p["w"][IDS[0]] @ p["w"].T, ["w"]),
        (lambda p, x: p["experts"][2] @ x.T, ["experts@2"]),
        (lambda p, x: x @ (p["w"] * x.max()), ["w"]),
        (lambda p, x: x @ jnp.where(W > 0, p["w"], 0), ["w"]),
    ],
)
def test_names(fn, want):
    params = {
        "w": W,
        "lora": {"a": W[:, :2], "b": W[:2]},
        "attn": {"q": W, "k": W},
        "experts": STACK,
    }
    assert names(fd.sites(fn, params, X)) == want


def test_nested_scans_number_both_axes():
    inner = lambda h, ws: (lax.scan(lambda h, w: (h @ w, None), h, ws)[0], None)
    fn = lambda p, x: lax.scan(inner, x, p["up"])[0]
    assert names(fd.sites(fn, {"up": jnp.ones((2, 2, 8, 8))}, X)) == [
        "up@0.0",
        "up@0.1",
        "up@1.0",
        "up@1.1",
    ]


def test_closed_over_weights_and_nnx_modules():
    params, model = {"w": W}, nnx.Sequential(nnx.Linear(8, 2, rngs=nnx.Rngs(0)))
    assert names(fd.sites(lambda x: x @ params["w"], X, params=params)) == ["w"]
    assert (
        names(fd.sites(model, X))
        == names(fd.sites(lambda x: model(x), X, params=model))
        == ["layers/0"]
    )


def test_a_batched_weight_is_blocked_within_each_matrix():
    experts = normal(3, 2, 40, 4) * np.float32([[[1]], [[1e4]]])
    fn = lambda w, x: jnp.einsum("emd,edf->emf", x, w)
    _, snapshot = fd.collect(fn, fd.Watch(["mxfp8_mse"], tensors="weight"))(
        experts, normal(4, 2, 3, 40)
    )
    want = np.mean([(mxfp8(w.T) - w.T) ** 2 for w in experts])
    assert snapshot.records()[0].stats["mxfp8_mse"] == pytest.approx(want, rel=1e-5)


@pytest.mark.parametrize(
    ("hidden", "reason"),
    [
        (lambda w, x: lax.while_loop(lambda h: (h @ w).max() > 1e9, jnp.sin, x), "while loop"),
        (lambda w, x: jax.pure_callback(np.dot, x, x, w), "fd.Kernel"),
        (lambda w, x: x @ W, "params="),
        (lambda w, x: (w @ w)[:4], "parameters alone"),
    ],
)
def test_a_matmul_that_cannot_be_watched_is_listed_and_warned_about_once(hidden, reason):
    fn = lambda p, x: x @ p["seen"] + hidden(p["hidden"], x)
    params = {"seen": W + 1, "hidden": W + 2}
    (skipped,) = fd.sites(fn, params, X).skipped
    assert reason in skipped.reason and "test_sites.py" in skipped.source
    collect = fd.collect(fn, fd.Watch(["cur_amax"]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            jax.eval_shape(lambda: collect(params, X))
    assert [reason in str(w.message) for w in caught] == [True]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fd.collect(lambda w, x: w.sum())(W, X), "no matmul of a weight"),
        (
            lambda: fd.collect(lambda p: X @ p["mlp"], fd.Watch(layers="mpl"))({"mlp": W}),
            "no site.*'mlp'",
        ),
        (lambda: fd.Watch(["underflow%"]), "Did you mean 'underflows%'"),
        (lambda: fd.Watch(["mse"], tensors="output"), "watches only output"),
        (lambda: fd.Watch(tensors=["gradients"]), "Did you mean 'gradient'"),
        (lambda: fd.Watch(layers="*mlp"), "not a regular expression"),
        (lambda: fd.Watch(freq=0), "at least 1"),
        (lambda: fd.Quantize("mxpf8"), "Did you mean 'mxfp8'"),
        (lambda: fd.collect(jnp.dot)(W, W, step=0.5), "one integer"),
        (lambda: fd.value_and_grad(lambda w: X @ w)(W), "scalar loss"),
        (lambda: fd.collect(jnp.dot, fd.Inspect(lambda tensr: {}))(W, W), "Did you mean 'tensor'"),
        (
            lambda: fd.collect(jnp.dot, fd.Inspect(lambda tensor: {"x": tensor}))(W, W),
            "must be a scalar",
        ),
    ],
)
def test_mistakes_name_their_remedy(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_overlapping_rules_unite_on_their_own_schedules():
    config = fd.Config(
        fd.Watch(["min"], tensors="weight", freq=2, end_step=4),
        fd.Watch(["max"], tensors="weight", start_end_list=[[6, -1], [1, 2]]),
    )
    step = jax.jit(fd.value_and_grad(lambda w, x: (x @ w).sum(), config))
    logged = [[sorted(r.stats) for r in step(W, X, step=i)[1].records()] for i in range(7)]
    assert logged == [[["min"]], [["max"]], [["max", "min"]], [], [["min"]], [], [["max"]]]


def test_a_hook_sees_the_tensor_and_both_copies_and_its_parts_merge():
    def hook(tensor, rowwise_quantized_tensor, columnwise_quantized_tensor, quantizer, iteration):
        assert quantizer == fd.recipe("mxfp8")
        rows, columns = rowwise_quantized_tensor - tensor, columnwise_quantized_tensor - tensor
        return {"rows": abs(rows).mean(), "columns": abs(columns).max(), "at": iteration}

    positive = fd.Statistic("positive", lambda x: (x > 0).sum(), merge="sum")
    inspect = fd.Inspect(hook, tensors="activation", merge={"columns": "max"})
    collect = fd.collect(
        lambda w, x: x @ w,
        fd.Config(inspect, fd.Watch(positive, tensors="activation"), recipe="mxfp8"),
    )
    parts = normal(0, 2, 8), normal(1, 6, 8)
    (record,) = fd.merge(r for x in parts for r in collect(W, x, step=3)[1].records())
    assert record.stats == pytest.approx(
        {
            "rows": np.abs(np.concatenate([mxfp8(x) - x for x in parts])).mean(),
            "columns": max(np.abs(mxfp8(x.T) - x.T).max() for x in parts),
            "at": 3,
            "positive": sum((x > 0).sum() for x in parts),
        }
    )


def test_the_default_sink_prints_a_table_and_keeps_names_as_text(capsys):
    fd.instrument(lambda p, x: x @ p["a\x1b[2J"])({"a\x1b[2J": W}, X, step=7)
    jax.effects_barrier()
    header, *rows = capsys.readouterr().out.splitlines()[2:5]
    [activation] = (row for row in rows if "activation" in row)
    row = dict(zip(header.split(), activation.split(), strict=True))
    assert (row["layer"], row["cur_amax"]) == (r"a\x1b[2J", f"{abs(X).max():.3g}")


def test_a_stored_quantized_weight_is_a_site_whose_error_is_unavailable():
    params = {"params": {"dense": {"kernel": fd.quantize(W, "mxfp8", "columnwise")}}}
    apply = lambda p, x: nn.Dense(8, use_bias=False).apply({"params": p["params"]["dense"]}, x)
    with pytest.warns(UserWarning, match="Cannot give .*mse of the weight of 'dense'"):
        _, snapshot = fd.collect(apply, fd.Watch(["cur_amax", "mse"], tensors="weight"))(params, X)
    (record,) = snapshot.records()
    assert record.stats == {"cur_amax": np.abs(mxfp8(np.array(W.T))).max()}
    assert record.unavailable == ("mse",)


def test_an_empty_batch_adds_nothing():
    collect = fd.collect(lambda w, x: x @ w, fd.Watch(["min", "std", "mse"], tensors="activation"))
    empty, full = (collect(W, x, step=0)[1].records() for x in (X[:0], X))
    assert empty[0].count == 0
    assert fd.merge(empty + full + empty)[0].stats == full[0].stats


def test_a_train_step_lowered_for_cuda_holds_our_kernels_and_a_callback_for_each_pass():
    watched = fd.instrument(lambda w, x: (x @ w).sum(), fd.Watch(["mxfp8_mse"], freq=2))
    lowered = jax.jit(jax.grad(watched)).lower(W, X, step=0)
    assert len(re.findall(r"custom_call @\w+_callback", lowered.as_text())) == 2
    step = jax.jit(fd.value_and_grad(lambda w, x: (x @ w).sum(), fd.Watch(["mxfp8_mse"], freq=2)))
    text = step.trace(W, X, step=0).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 2  # The activation and gradient share a shape.
