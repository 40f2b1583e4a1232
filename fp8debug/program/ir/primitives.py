"""The one table of what each primitive is like. Containers are in `walker.CONTAINERS`."""

import enum

from fp8debug import compat
from fp8debug.compat import Eqn


class Nature(enum.Enum):
    TAG = "gives its operand back, with another name, type or sharding"
    BARRIER = "gives each of several operands back"
    CAST = "rounds to another precision"
    LAYOUT = "keeps every number, under other axes"
    MOVE = "picks, drops or joins numbers, and makes none"
    SCATTER = "writes numbers into an array"
    ADD = "adds or negates"
    SCALE = "multiplies or divides"
    POWER = "raises to a whole power"
    ROOT = "takes a square root"
    EXPONENTIAL = "raises a constant to a power"
    SIGN = "takes a sign, or takes it off"
    CLIP = "limits"
    ROUND = "rounds to whole numbers"
    SATURATE = "levels off for large inputs"
    WAVE = "is periodic"
    TEST = "compares"
    EXTREME = "keeps the largest or the smallest of many"
    ORDER = "sorts, or gives places"
    SUM = "sums along axes"
    ACCUMULATE = "keeps a running sum or product"
    GATHER_SHARDS = "gives every shard the parts of all"
    EXCHANGE_SHARDS = "sends parts to other shards"
    SUM_SHARDS = "sums over shards"
    EXTREME_SHARDS = "keeps the extreme of all shards"
    PRODUCT = "multiplies matrices"
    FOREIGN = "calls code that is no jaxpr of arrays"
    DTYPE_BOUND = "means something else in another dtype"


_TABLE = {
    Nature.TAG: """copy stop_gradient name sharding_constraint layout_constraint reshard mesh_cast
        pvary device_put""",
    Nature.BARRIER: "optimization_barrier",
    Nature.CAST: "convert_element_type reduce_precision",
    Nature.LAYOUT: "reshape transpose squeeze broadcast_in_dim",
    Nature.MOVE: """rev slice dynamic_slice dynamic_update_slice gather concatenate split stack
        unstack pad tile select_n""",
    Nature.SCATTER: "scatter scatter-add scatter-mul scatter-min scatter-max",
    Nature.ADD: "add add_any sub neg",
    Nature.SCALE: "mul div",
    Nature.POWER: "square integer_pow",
    Nature.ROOT: "sqrt rsqrt",
    Nature.EXPONENTIAL: "exp exp2",
    Nature.SIGN: "abs sign",
    Nature.CLIP: "max min clamp",
    Nature.ROUND: "floor ceil round",
    Nature.SATURATE: "tanh logistic erf erfc",
    Nature.WAVE: "sin cos",
    Nature.TEST: "eq ne lt le gt ge is_finite",
    Nature.EXTREME: "reduce_max reduce_min reduce_window_max reduce_window_min cummax cummin",
    Nature.ORDER: "argmax argmin sort top_k approx_top_k",
    Nature.SUM: "reduce_sum",
    Nature.ACCUMULATE: "cumsum cumprod reduce_prod reduce_window_sum",
    Nature.GATHER_SHARDS: "all_gather all_gather_invariant all_gather_reduced",
    Nature.EXCHANGE_SHARDS: "all_to_all ragged_all_to_all ppermute",
    Nature.SUM_SHARDS: "psum psum_invariant reduce_scatter",
    Nature.EXTREME_SHARDS: "pmax pmin",
    Nature.PRODUCT: """dot_general ragged_dot_general conv_general_dilated scaled_dot
        scaled_matmul_wrapper dot_product_attention_fwd_wrapper
        dot_product_attention_fp8_fwd_wrapper te_gemm_v2_ffi_wrapper te_grouped_gemm_ffi_wrapper
        te_fused_attn_forward_ffi_wrapper""",
    Nature.FOREIGN: """ffi_call pallas_call mpmd_map core_map custom_partitioning pure_callback
        io_callback debug_callback buffer_callback tpu_custom_call cudnn_fusion scaled_matmul
        dot_product_attention_fwd dot_product_attention_fp8_fwd
        dot_product_attention_bwd dot_product_attention_bwd_wrapper
        dot_product_attention_fp8_bwd dot_product_attention_fp8_bwd_wrapper""",
    Nature.DTYPE_BOUND: """bitcast_convert_type nextafter complex fft get swap addupdate new_ref
        rng_uniform rng_bit_generator""",
}
NATURES = {name: nature for nature, names in _TABLE.items() for name in names.split()}


def named(*natures: Nature) -> frozenset[str]:
    """The names of the primitives that have one of these natures."""
    return frozenset(name for name, nature in NATURES.items() if nature in natures)


def nature_of(eqn: Eqn) -> Nature | None:
    """A primitive that another library defines is foreign."""
    if (name := eqn.primitive.name) in NATURES:
        return NATURES[name]
    return None if name in compat.primitives_of_jax() else Nature.FOREIGN


def mesh_axes(eqn: Eqn) -> frozenset[str]:
    """The mesh axes that a collective works over."""
    axes = eqn.params.get("axis_name", eqn.params.get("axes", ()))
    return frozenset(a for a in (axes if isinstance(axes, tuple) else [axes]) if type(a) is not int)


MATMULS = named(Nature.PRODUCT)
# They are built for some dtypes only. XLA's own products take any.
KERNELS = MATMULS - {"dot_general", "ragged_dot_general", "conv_general_dilated"}
# They leave each number as it is, or as near as its new dtype allows.
SAME_NUMBERS = named(Nature.TAG, Nature.CAST, Nature.LAYOUT)
# The same, but that they may leave some numbers of their first operand out, or repeat some.
PARTS = SAME_NUMBERS | named(Nature.GATHER_SHARDS)
PARTS |= {"rev", "slice", "dynamic_slice", "gather", "split", "unstack", "tile"}
CLIPS, COMPARISONS, CHOICES = named(Nature.CLIP), named(Nature.TEST), named(Nature.ORDER)
# They give the largest or the smallest of some numbers.
PICKS = named(Nature.CLIP, Nature.EXTREME, Nature.EXTREME_SHARDS)
# Their results are their operands' numbers, or signs, so they round nothing.
EXACT = PICKS | named(Nature.TAG, Nature.LAYOUT, Nature.MOVE, Nature.SIGN, Nature.ORDER)
EXACT |= named(Nature.BARRIER, Nature.GATHER_SHARDS, Nature.EXCHANGE_SHARDS) | {"neg"}
SUMS = named(Nature.SUM, Nature.SUM_SHARDS)
# They may round after every term.
ACCUMULATIONS = SUMS | named(Nature.ACCUMULATE) | {"scatter-add", "scatter-mul"}
