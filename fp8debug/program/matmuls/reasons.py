"""Why a matmul is not watched."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Reason:
    text: str
    is_gap: bool = True  # the user would expect it to be watched, so it lowers the coverage


NOT_A_GEMM = Reason("it contracts nothing", is_gap=False)
ATTENTION = Reason("it multiplies two activations; Config(attention=True) watches it", is_gap=False)
OPTIMIZER = Reason("it is a part of the optimizer", is_gap=False)
DERIVATIVE = Reason("it is a part of a derivative, and takes no weight", is_gap=False)
CONSTANTS = Reason("it multiplies two integer constants", is_gap=False)
PREPARES = Reason("only weights enter it, and no activation", is_gap=False)
NO_WEIGHT = Reason(
    "neither operand is made from parameters; if one is a weight, add its argument to "
    "params_argnum, or else set Config(attention=True)"
)
CLOSED_OVER = Reason(
    "an operand is a closed-over array; if it is a weight, pass its tree as params="
)
WEIGHTS_ONLY = Reason("it multiplies two values that are made from parameters alone")
UNPAIRED = Reason("it belongs to a backward pass, and the dataflow does not tell of which site")
SOME_SHARDS = Reason("it is in a branch or a loop that only some shards take")
LOOP_TEST = Reason("it is in the test of a while loop; compute it in the loop's body")
BATCHED_LOOP = Reason(
    "it is in a while loop whose examples end at different times under vmap; put the loop outside"
)
QUANTIZED = Reason("the model has already quantized it")
IN_CUSTOM_RULE = Reason(
    "it is a kernel or inside a function with a custom derivative, whose error cannot be estimated"
)
IN_DERIVATIVE = Reason("it belongs to a backward pass inside the function")
IN_WHILE = Reason("it is inside a while loop, which has no gradient; use lax.scan")


def opaque(name: str) -> Reason:
    return Reason(f"it is inside {name}, which cannot be opened")


def undeclared(name: str) -> Reason:
    return Reason(
        f"a weight enters the call {name!r}; if that is a matmul, declare it with "
        f"Config(kernels=[fd.Kernel({name!r}, 'mk,kn->mn')])"
    )


def mixed(weight: str) -> Reason:
    return Reason(f"an operand mixes {weight} with activations; Config(attention=True) watches it")


def unknown_form(name: str) -> Reason:
    return Reason(f"this form of {name} cannot be watched")


def too_wide(dtype: object) -> Reason:
    return Reason(f"its operands are {dtype}, and statistics stop at float32")
