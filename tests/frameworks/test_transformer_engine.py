"""Transformer Engine's own layers and primitives, under each of its recipes."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import E4M3, E5M2, TENSORS, cast, current, mxfp8, normal, nvfp4

import fp8debug as fd

pytestmark = [
    pytest.mark.transformer_engine,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Using unfused JAX softmax"),
]
RECIPES = {
    "delayed": "DelayedScaling",
    "current": "Float8CurrentScaling",
    "mxfp8": "MXFP8BlockScaling",
    "nvfp4": "NVFP4BlockScaling",
}
# With the GPU's compute capability. On Hopper the GEMMs take transposed copies.
SETUPS = [*((recipe, 100) for recipe in RECIPES), ("delayed", 90), ("current", 90)]
STATS = ["cur_amax", "sqnr_db", "underflows%"]
WATCH = fd.Config(fd.Watch(STATS), fd.Watch("cur_amax", tensors=TENSORS), strict=True)
RNGS = {"params": jax.random.key(1), "sr_rng": jax.random.key(2)}
BF16 = jnp.bfloat16
# A kernel stores its results, so the stand-ins' roundings must stay.
jit = lambda fn: jax.jit(fn, compiler_options={"xla_allow_excess_precision": False})
wide = lambda x: np.asarray(x, np.float64)


def uneven(seed, *shape):
    """Rows and columns differ in size, so that a scale in the wrong place shows."""
    sizes = normal(seed + 50, *shape[:-1], 1) + normal(seed + 60, shape[-1])
    return jnp.asarray(normal(seed, *shape) * np.exp2(sizes), BF16)


X = uneven(0, 2, 64, 128)


@pytest.fixture
def te():
    from frameworks import te_on_cpu

    return te_on_cpu.te


def forget_the_gpu(te):
    """Transformer Engine caches what follows from the capability, in functions and in methods."""
    modules = te.quantize.device_utils, te.quantize.scaling_modes
    named = [value for module in modules for value in vars(module).values()]
    methods = [
        value for owner in named if isinstance(owner, type) for value in vars(owner).values()
    ]
    kind = type(te.quantize.get_device_compute_capability)
    for cached in (value for value in named + methods if isinstance(value, kind)):
        cached.cache_clear()


@pytest.fixture
def under(te, monkeypatch):
    """Enters a recipe, or none, for the rest of the test."""
    from frameworks import te_on_cpu

    def enter(recipe, capability=100, kernels=True):
        monkeypatch.setenv("NVTE_JAX_CUSTOM_CALLS", str(kernels))
        monkeypatch.setattr(te_on_cpu.extension, "capability", capability)
        forget_the_gpu(te)
        jax.clear_caches()
        made = recipe and getattr(te_on_cpu.recipes, RECIPES[recipe])()
        stack.enter_context(te.autocast(bool(recipe), made, te.MeshResource()))

    with contextlib.ExitStack() as stack:
        yield enter


def trained(layer, dy, x=X, **options):
    """The variables, and a step that gives their gradient and the input's."""
    variables = jax.jit(lambda: layer.init(RNGS, x, **options))()
    variables = {k: v for k, v in variables.items() if not k.endswith("_axes")}

    def loss(variables, x):
        y = jax.tree.leaves(layer.apply(variables, x, rngs=RNGS, **options))[0]
        return (y.astype(jnp.float32) * dy).sum()

    return variables, lambda variables, x: jax.grad(loss, (0, 1), allow_int=True)(variables, x)


def watched(step, *args, config=WATCH):
    result, snapshot = jit(fd.collect(step, config))(*args)
    return result, {(r.layer, r.tensor): r for r in snapshot.records()}


def rounded(recipe, x, tensor):
    """A tensor as its first GEMM takes it. Its last axis is contracted."""
    x, dtype = wide(x).reshape(-1, x.shape[-1]), E5M2 if tensor == "gradient" else E4M3
    if recipe == "delayed":  # Its first scale is 1.
        return cast(x, dtype)
    if recipe == "current":
        return current(x, dtype)
    return mxfp8(x) if recipe == "mxfp8" else nvfp4(x, 16 if tensor == "weight" else 1)


def assert_audit(record, x, restored, tolerance=1e-3):
    x, restored = wide(x).ravel(), wide(restored).ravel()
    want = {
        "cur_amax": abs(x).max(),
        "sqnr_db": 20 * np.log10(np.linalg.norm(x) / np.linalg.norm(restored - x)),
        "underflows%": 100 * np.mean((restored == 0) & (x != 0)),
    }
    assert record.recipe.startswith("program:") and record.count == x.size
    assert record.stats == pytest.approx(want, rel=tolerance, abs=tolerance), record


def leaf(variables, name):
    return jax.tree.leaves(variables["params"][name])[0]


@pytest.mark.parametrize(("recipe", "capability"), SETUPS)
def test_a_dense_layers_casts_and_results_are_those_of_float64(te, under, recipe, capability):
    under(recipe, capability)
    dy = uneven(1, 2, 64, 2, 128)
    variables, step = trained(te.flax.DenseGeneral((2, 128), use_bias=False, dtype=BF16), dy)
    assert "te_gemm" in str(jax.make_jaxpr(step)(variables, X))
    (grads, dx), found = watched(step, variables, X)
    np.testing.assert_array_equal(dx, jit(step)(variables, X)[1])
    w = wide(leaf(variables, "kernel")).reshape(128, 256)
    tensors = {"activation": X, "weight": w.T, "gradient": dy.reshape(128, 256)}
    used = {name: rounded(recipe, x, name) for name, x in tensors.items()}
    for name, x in tensors.items():
        assert_audit(found["kernel", name], x, used[name])
    results = {"output": used["activation"] @ used["weight"].T, "dgrad": dx}
    for name, x in (results | {"wgrad": leaf(grads, "kernel")}).items():
        assert found["kernel", name].stats["cur_amax"] == pytest.approx(abs(wide(x)).max(), 2**-7)
    # The kernels' stand-ins read every layout as the layer means it.
    exact = wide(X).reshape(128, 128).T @ wide(tensors["gradient"])
    error = wide(leaf(grads, "kernel")).reshape(128, 256) - exact
    assert np.linalg.norm(error) < 0.2 * np.linalg.norm(exact)


def mlp(te, **options):
    options = {"intermediate_dim": 256, "return_layernorm_output": False} | options
    return te.flax.LayerNormMLP(intermediate_dropout_rate=0.0, dtype=BF16, **options)


@pytest.mark.parametrize(("recipe", "capability"), SETUPS)
def test_casts_fused_with_a_norm_or_an_activation_are_audited(te, under, recipe, capability):
    under(recipe, capability)
    dy = uneven(1, *X.shape)
    variables, step = trained(mlp(te, activations=("relu",), use_bias=True), dy)
    assert "te_norm_forward" in str(jax.make_jaxpr(step)(variables, X))
    _, found = watched(step, variables, X)
    assert {*found} == {(layer, t) for layer in ("wi_kernel", "wo_kernel") for t in TENSORS}
    x, stored = wide(X).reshape(128, 128), lambda x: wide(x.astype(BF16))
    # These two recipes need the amax first, so their norm is stored before it is cast.
    normed = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
    normed = stored(normed) if recipe in ("current", "nvfp4") else normed
    up, down = (wide(leaf(variables, name)).squeeze() for name in ("wi_kernel", "wo_kernel"))
    product = lambda a, name, w: stored(rounded(recipe, a, name) @ rounded(recipe, w, "weight").T)
    hidden = np.maximum(product(normed, "activation", up.T), 0)
    back = product(dy, "gradient", down) * (hidden > 0)
    fused = {("wi", "activation"): normed, ("wo", "activation"): hidden, ("wi", "gradient"): back}
    for (layer, name), tensor in fused.items():
        restored = rounded(recipe, tensor, name)
        assert_audit(found[f"{layer}_kernel", name], tensor, restored, tolerance=0.01)


def transformer(te):
    return te.flax.TransformerLayer(
        hidden_size=128,
        mlp_hidden_size=128,
        num_attention_heads=2,
        mlp_activations=("silu", "linear"),
        layernorm_type="rmsnorm",
        enable_relative_embedding=False,
        transpose_batch_sequence=False,
        dtype=BF16,
    )


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_every_gemm_of_a_transformer_layer_is_watched_as_with_the_kernels_off(te, under, recipe):
    runs = []
    for kernels in (True, False)[: 1 if recipe == "nvfp4" else 2]:  # Its fallback gives NaN.
        under(recipe, kernels=kernels)
        variables, step = trained(transformer(te), uneven(1, *X.shape), deterministic=True)
        assert fd.sites(step, variables, X).coverage == 1
        runs.append(watched(step, variables, X)[1])
    assert len(runs[0]) == 4 * len(TENSORS) and runs[0].keys() == runs[-1].keys()
    for key, record in runs[0].items():
        other = runs[-1][key]
        assert not record.unavailable and record.recipe == other.recipe
        assert record.stats["cur_amax"] == pytest.approx(other.stats["cur_amax"], rel=0.15), key
        if "sqnr_db" in record.stats:
            assert record.recipe.startswith("program:") == bool(recipe)
            assert 15 < record.stats["sqnr_db"] == pytest.approx(other.stats["sqnr_db"], abs=1), key


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_scanned_stack_under_remat_has_each_layers_audit(te, under, recipe):
    under(recipe)
    layer = te.flax.DenseGeneral(128, use_bias=False, dtype=BF16)
    stack = [layer.init(RNGS | {"params": jax.random.key(i)}, X) for i in range(2)]
    stack = jax.tree.map(lambda *layers: jnp.stack(layers), *stack)
    apply = jax.checkpoint(lambda h, variables: (layer.apply(variables, h, rngs=RNGS), None))
    loss = lambda stack, x: jax.lax.scan(apply, x, stack)[0].astype(jnp.float32).var()
    _, found = watched(lambda stack, x: jax.grad(loss, allow_int=True)(stack, x), stack, X)
    assert len(found) == 12 and not any(record.unavailable for record in found.values())
    for i, w in enumerate(leaf(stack, "kernel")):
        assert_audit(found[f"kernel@{i}", "weight"], w.T, rounded(recipe, w.T, "weight"))


@pytest.mark.parametrize("recipe", ["delayed", "mxfp8"])
def test_a_loss_has_the_records_of_its_train_step(te, under, recipe):
    under(recipe)
    layer, dy = te.flax.LayerNormDenseGeneral(64, dtype=BF16), uneven(1, 2, 64, 64)
    variables, step = trained(layer, dy)
    loss = lambda variables, x: (layer.apply(variables, x)[0].astype(jnp.float32) * dy).sum()
    _, snapshot = jit(fd.value_and_grad(loss, WATCH))(variables, X)
    want = {key: record.stats for key, record in watched(step, variables, X)[1].items()}
    assert {(r.layer, r.tensor): r.stats for r in snapshot.records()} == want and len(want) == 6


def test_a_stale_delayed_scale_shows_as_overflow_and_diagnose_names_it(te, under):
    under("delayed")
    variables, step = trained(te.flax.DenseGeneral(64, dtype=BF16), uneven(1, 2, 64, 64))
    x = 200 * X
    _, found = watched(step, variables, x, config=fd.Watch("overflows%", tensors="activation"))
    want = 100 * np.mean(abs(wide(x)) > 448)
    assert found["kernel", "activation"].stats["overflows%"] == pytest.approx(want) and want > 10
    overflows = lambda *args: [f for f in fd.diagnose(step, *args) if f.kind == "overflow"]
    assert not overflows(variables, x)  # A first step is badly scaled by design.
    stale = lambda path, a: 200 * a if "x_scale" in jax.tree_util.keystr(path) else a
    (finding,) = overflows(jax.tree.map_with_path(stale, variables), X)
    assert finding.layer == "kernel" and f"{want:.0f}%" in str(finding)


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_diagnose_finds_no_fault_in_sound_casts(te, under, recipe):
    under(recipe)
    x = jnp.asarray(normal(0, *X.shape), BF16).at[0, :32].set(0)
    variables, step = trained(mlp(te, activations=("gelu",)), normal(1, *X.shape), x)
    assert not [f for f in fd.diagnose(step, variables, x) if f.kind != "rounding"]


@pytest.mark.parametrize("kernels", [True, False])
def test_sensitivity_scores_a_fused_layer_as_it_does_plain_jax(te, under, kernels):
    under(None, kernels=kernels)
    layer, x, dy = mlp(te, activations=("relu",), use_bias=True), X, normal(1, *X.shape)
    variables, _ = trained(layer, dy)

    def plain(variables, x):
        x = x.astype(jnp.float32)
        h = ((x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)).astype(BF16)
        h = jax.nn.relu(h @ leaf(variables, "wi_kernel")[:, 0])
        return h @ leaf(variables, "wo_kernel")

    def scores(apply):
        loss = lambda variables, x: (apply(variables, x) * dy).sum()
        return fd.sensitivity(loss, variables, x, recipes="nvfp4").scores["nvfp4"]

    got = scores(lambda variables, x: layer.apply(variables, x)[0])
    assert len(got) == 2 and got == pytest.approx(scores(plain), rel=0.02)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_transformer_layer_with_its_defaults_and_fused_attention_is_covered(
    te, under, recipe, monkeypatch
):
    from frameworks.te_on_cpu import extension

    backend = extension.NVTE_Fused_Attn_Backend.NVTE_F16_arbitrary_seqlen
    monkeypatch.setattr(extension, "get_fused_attn_backend", lambda *_: (backend, ""))
    monkeypatch.setenv("NVTE_FUSED_ATTN", "1")
    under(recipe)
    layer = te.flax.TransformerLayer(128, 256, 2, dtype=BF16)
    variables = jax.eval_shape(lambda: layer.init(RNGS, X, deterministic=True))
    loss = lambda v, x: layer.apply(v, x, deterministic=True, rngs=RNGS).astype(jnp.float32).sum()
    step = lambda v, x: jax.grad(loss, allow_int=True)(v, x)
    assert "te_fused_attn" in str(jax.make_jaxpr(step)(variables, X))
    found = fd.sites(step, variables, X)
    assert found.coverage == 1, found
    assert sum(site.primitive.startswith("te_gemm") for site in found) == 4


def test_an_unquantized_layer_is_emulated_at_its_gemms(te, under):
    under(None)
    dy = uneven(1, 2, 64, 64)
    variables, step = trained(te.flax.DenseGeneral(64, use_bias=False, dtype=BF16), dy)
    (grads, _), _ = watched(step, variables, X, config=fd.Quantize("mxfp8", gemms="wgrad"))
    want = mxfp8(wide(X).reshape(128, -1).T) @ mxfp8(wide(dy).reshape(128, -1).T).T
    np.testing.assert_allclose(wide(leaf(grads, "kernel")), want, rtol=2**-7, atol=1e-3)


SIZES = np.array([160, 0, 32, 64], np.int32)  # and 32 rows are left over


def grouped_quantizers(te, recipe):
    modes = {"delayed": "DELAYED_TENSOR", "current": "CURRENT_TENSOR", "mxfp8": "MXFP8_1D"}
    if not recipe:
        return te.quantize.noop_quantizer_set
    return te.quantize.QuantizerFactory.create_set(
        scaling_mode=te.quantize.ScalingMode[f"{modes[recipe]}_SCALING"],
        fwd_dtype=E4M3,
        bwd_dtype=E4M3 if recipe == "mxfp8" else E5M2,
        is_2x2x=True,
        n_groups=len(SIZES),
    )


@pytest.mark.parametrize(
    ("recipe", "capability"), [(None, 100), *(s for s in SETUPS if s[0] != "nvfp4")]
)
def test_grouped_gemms_are_audited_expert_by_expert(te, under, recipe, capability):
    under(None, capability)
    spare = (np.arange(288) >= SIZES.sum())[:, None]
    x, w, dy = uneven(0, 288, 160) * ~spare, uneven(1, 4, 160, 192), uneven(2, 288, 192) * ~spare

    def loss(w, x):
        quantizers = grouped_quantizers(te, recipe)
        y = te.dense.grouped_dense(x, w, jnp.asarray(SIZES), quantizer_set=quantizers)
        return (y.astype(jnp.float32) * dy).sum()

    (dw, dx), found = watched(lambda w, x: jax.grad(loss, (0, 1))(w, x), w, x)
    groups = lambda a: [part for part in np.split(wide(a), np.cumsum(SIZES))[:-1] if part.size]
    tensors = {"activation": groups(x), "weight": wide(w).swapaxes(1, 2), "gradient": groups(dy)}
    for name, parts in tensors.items() if recipe else ():
        restored = [rounded(recipe, part, name) for part in parts]
        assert_audit(found["weight", name], np.concatenate(parts), np.concatenate(restored))
    config = fd.Watch("cur_amax", tensors="activation", per_expert=True)
    _, apart = watched(loss, w, x, config=config)
    assert apart["weight[expert 2]", "activation"].stats["cur_amax"] == abs(groups(x)[1]).max()
    for name, result in {"dgrad": dx[: SIZES.sum()], "wgrad": dw}.items():
        assert found["weight", name].stats["cur_amax"] == abs(wide(result)).max()
    exact = tensors["activation"][0].T @ tensors["gradient"][0]
    assert np.linalg.norm(wide(dw[0]) - exact) < 0.1 * np.linalg.norm(exact)


def test_the_grouped_stand_in_keeps_its_scales_where_transformer_engine_reads_them(te, under):
    under(None)
    w = uneven(1, 4, 256, 128)
    both = te.cpp_extensions.grouped_quantize(w, grouped_quantizers(te, "mxfp8").kernel)
    for got, want in zip(both.rowwise_tensor.dequantize(), wide(w), strict=True):
        np.testing.assert_array_equal(wide(got[0]), mxfp8(want))
    for got, want in zip(both.colwise_tensor.dequantize(), wide(w), strict=True):
        np.testing.assert_array_equal(wide(got[0]), mxfp8(want.T).T)
