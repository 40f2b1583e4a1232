"""What FP8 and MXFP8 do to each matmul of distilgpt2, then which layers NVFP4 can have.

Downloads distilbert/distilgpt2 (350 MB) from Hugging Face; needs the `examples` extra. The figures
are checked against `real_models.json`, which plain JAX quantizers produced.
"""

import json
import pathlib

import gpt2_model
import gpt2_plan
import jax
import jax.numpy as jnp
import numpy as np

import fp8debug as fd

REFERENCE = json.loads((pathlib.Path(__file__).parent / "real_models.json").read_text())["gpt2"]
RECIPES = ("fp8_current_scaling", "mxfp8")


def watch(model, variables, ids):
    """The loss, and the statistics by layer and tensor."""
    what_ifs = [f"{recipe}_{stat}" for recipe in RECIPES for stat in ("underflows%", "mse")]
    config = fd.Config(fd.Watch(["cur_amax"]), fd.Watch(what_ifs, tensors=["activation", "weight"]))
    loss = lambda variables, ids: gpt2_model.next_token_loss(model.apply(variables, ids), ids)
    (value, _), snapshot = jax.jit(fd.value_and_grad(loss, config))(variables, ids)
    return float(value), {(r.layer, r.tensor): r.stats for r in snapshot.records()}


def check(loss, found):
    np.testing.assert_allclose(loss, REFERENCE["loss"], rtol=1e-3)
    assert len(found) == 3 * len(REFERENCE["layers"])
    for (layer, tensor), stats in found.items():
        want = REFERENCE["layers"]["lm_head" if layer == "wte/embedding" else layer]
        np.testing.assert_allclose(stats["cur_amax"], want["amax"][tensor], rtol=1e-3)
        for recipe in RECIPES if tensor != "gradient" else ():
            of = "weight_" if tensor == "weight" else ""
            lost, mse = (want[recipe][of + stat] for stat in ("underflows%", "mse"))
            np.testing.assert_allclose(stats[f"{recipe}_underflows%"], lost, atol=0.01, rtol=0)
            np.testing.assert_allclose(stats[f"{recipe}_mse"], mse, rtol=1e-3)


def main():
    jax.config.update("jax_default_matmul_precision", "highest")  # A GPU would use TF32.
    model, variables = gpt2_model.load()
    ids = jnp.array([REFERENCE["ids"]])
    loss, found = watch(model, variables, ids)
    print(
        f"loss {loss:.4f}\n{'input of':16}{'amax':>9}"
        + "".join(f"{r + ': lost, mse':>32}" for r in RECIPES)
    )
    for (layer, tensor), stats in found.items():
        if tensor == "activation":
            cells = (
                f"{stats[f'{r}_underflows%']:20.3f}%{stats[f'{r}_mse']:11.2e}" for r in RECIPES
            )
            print(f"{layer:16}{stats['cur_amax']:9.2f}" + "".join(cells))
    check(loss, found)
    print("The loss and all 25 layers agree with the reference figures.\n")
    gpt2_plan.main(model, variables, ids)


if __name__ == "__main__":
    main()
