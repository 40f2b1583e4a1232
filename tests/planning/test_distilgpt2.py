"""Against figures that were measured with plain `jnp` quantizers."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.stats import spearmanr

import fp8debug as fd
from examples.gpt2_model import load, next_token_loss

pytestmark = pytest.mark.network
REFERENCE = json.loads((Path(__file__).parents[2] / "examples/real_models.json").read_text())[
    "gpt2"
]
IDS = np.int32([REFERENCE["ids"]])
RECIPES = ["fp8_current_scaling", "mxfp8", "nvfp4"]
BEST_FILL = 0.313  # A processor's rounding can stop the fill sooner, and then it is no rival.


def expected(recipe, figure):
    layers = REFERENCE["layers"].items()
    return {k.replace("lm_head", "wte/embedding"): v[recipe][figure] for k, v in layers}


@pytest.fixture(scope="module")
def gpt2():
    model, variables = load()
    return (lambda variables, ids: next_token_loss(model.apply(variables, ids), ids)), variables


@pytest.fixture(scope="module")
def harm(gpt2):
    return fd.sensitivity(*gpt2, IDS, recipes=RECIPES)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_loss_alone_ranks_the_layers_as_their_kl_does(harm, recipe):
    kl = expected(recipe, "kl")
    assert spearmanr([harm.scores[recipe][layer] for layer in kl], list(kl.values()))[0] >= 0.9
    assert harm.ranking(recipe)[0] == "wte/embedding"


def greedy_fill(gpt2, plan):
    """The FLOPs that reach NVFP4, the least harmful first, over MXFP8 and an unquantized head."""
    loss, variables = gpt2
    scores, flops = expected("nvfp4", "score"), {layer.name: layer.flops for layer in plan.layers}
    body, share = sorted(set(flops) - {"wte/embedding"}, key=scores.get), 0
    config = fd.Quantize("mxfp8", layers="^h/")
    for layer in body:
        config = fd.Config(config, fd.Quantize("nvfp4", layers=f"^{layer}$"))
        if fd.collect(loss, config)(variables, IDS)[0] - plan.loss > 0.1:
            break
        share += flops[layer] / sum(flops.values())
    return max(share, BEST_FILL)


def test_the_plan_beats_a_greedy_fill(gpt2, harm):
    with pytest.warns(UserWarning, match="noisy"):
        plan = fd.plan(*gpt2, IDS, max_loss_increase=0.1, harm=harm)
    assert plan.loss == pytest.approx(REFERENCE["loss"], rel=1e-3)
    assert plan.loss_increase <= 0.1
    assert plan.flops_share["nvfp4"] > greedy_fill(gpt2, plan)
    assert plan.recipes["wte/embedding"] != "nvfp4"


def test_the_budget_holds_for_the_jitted_model(gpt2, harm):
    """The search runs it in pieces, and a last bit that differs moves this loss by 0.04."""
    loss, variables = jax.jit(gpt2[0]), gpt2[1]
    with pytest.warns(UserWarning, match="noisy"):
        plan = fd.plan(loss, variables, IDS, max_loss_increase=0.1, harm=harm)
    found = float(fd.collect(loss, plan.config)(variables, IDS)[0]) - plan.loss
    assert found == plan.loss_increase <= 0.1


def test_the_watched_score_is_the_reference_score(gpt2):
    loss, variables = gpt2
    step = jax.jit(fd.value_and_grad(loss, fd.Watch(["nvfp4_harm"], tensors=["gradient"])))
    found = {r.layer: r.stats["nvfp4_harm"] for r in step(variables, IDS)[1].records()}
    assert found == pytest.approx(expected("nvfp4", "score"), rel=0.02)
