"""Ranks the layers of distilgpt2 by what MXFP8 and NVFP4 do to them, and plans a mix of the two.

python examples/gpt2_plan.py
"""

import json
import warnings
from pathlib import Path

import numpy as np
from gpt2_model import load, next_token_loss

import fp8debug as fd

RECIPES = ["mxfp8", "nvfp4"]


def main(model, variables, ids):
    def loss(variables, ids):
        return next_token_loss(model.apply(variables, ids), ids)

    harm = fd.sensitivity(loss, variables, ids, recipes=RECIPES, logits_fn=model.apply)
    print(harm.report(top=5), end="\n\n")
    with warnings.catch_warnings():
        # One short text is too little to calibrate on. The printed plan says so too.
        warnings.filterwarnings("ignore", "A small calibration set")
        plan = fd.plan(loss, variables, ids, recipes=RECIPES, max_loss_increase=0.1, harm=harm)
    print(plan)
    return plan


if __name__ == "__main__":
    reference = json.loads((Path(__file__).parent / "real_models.json").read_text())["gpt2"]
    main(*load(), np.int32([reference["ids"]]))
