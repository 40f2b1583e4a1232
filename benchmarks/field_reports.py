"""How often `diagnose` finds the fault of a public report, and stays silent once it is fixed.

    python benchmarks/field_reports.py [NAME ...] [--prove] [--verbose]

Each report is rebuilt small, with inputs of our own, beside a healthy twin that has the report's
fix. The fault is at the lines marked `# the fault`, or at an argument. It is "found first" if the
first finding is there, "found later" if another one is, "wrong" if all are elsewhere, and "missed"
if there is none. Any finding on the twin is a false alarm. The exit status is 1 unless 9 in 10 are
found first, with none wrong and no false alarm.

`--prove` does not run `diagnose`. It holds each case and its twin against float64 NumPy.
"""

import argparse
import collections
import dataclasses
import inspect
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import fp8debug as fd

bf16, f16, f32, f64 = jnp.bfloat16, jnp.float16, jnp.float32, np.float64
E4M3, E2M1 = jnp.float8_e4m3fn, jnp.float4_e2m1fn
VERDICTS = FIRST, LATER, MISSED, WRONG = "found first", "found later", "missed", "wrong"


@dataclasses.dataclass(frozen=True)
class Case:
    """A call. `error` measures `fn`, jitted or not, against float64 NumPy."""

    fn: Callable
    args: tuple
    error: Callable[[Callable], float]


@dataclasses.dataclass(frozen=True)
class Report:
    """`limit` is an error that the fault exceeds and the twin does not."""

    build: Callable[[bool], Case]
    address: str
    limit: float
    argument: str | None = None
    device: str | None = None


REPORTS: dict[str, Report] = {}


def diagnosed(report, healthy):
    case, options = report.build(healthy), {"device": report.device} if report.device else {}
    return fd.diagnose(case.fn, *case.args, progress=False, **options)


def reported(path, limit, **more):
    def register(build):
        REPORTS[build.__name__] = Report(build, f"https://github.com/{path}", limit, **more)
        return build

    return register


def distance(got, exact):
    """The relative L2 error. It is infinite for a result that is not finite."""
    error = np.linalg.norm(np.asarray(got, f64) - exact) / np.linalg.norm(exact)
    return np.inf if np.isnan(error) else error


def one_call(fn, args, exact):
    return Case(fn, args, lambda fn: distance(fn(*args), exact))


def normal(seed, *shape, scale=1.0, dtype=f32):
    return jnp.asarray(scale * np.random.default_rng(seed).standard_normal(shape), dtype)


def uniform(seed, low, high, *shape, dtype=f32):
    return jnp.asarray(np.random.default_rng(seed).uniform(low, high, shape), dtype)


def log_softmax(x):
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


# Rounding


@reported("tinygrad/tinygrad/pull/11778", limit=0.005)
def exp_through_exp2(healthy):
    """`exp` is built on `exp2`, whose exponent is formed in bfloat16. The fix is float32 inside."""

    def exp(x):
        h = x.astype(f32) if healthy else x
        return jnp.exp2(h * 1.4426950408889634).astype(x.dtype)  # the fault

    x = uniform(0, 8, 13, 1024, dtype=bf16)
    return one_call(exp, (x,), np.exp(f64(x)))


@reported("stillwater-sc/universal/issues/1133", limit=0.001)
def bfloat16_by_truncation(healthy):
    """The cast drops the low 16 bits, so all values shrink. The fix rounds to the nearest even.

    The error is the product's bias, which no honest rounding has.
    """

    def narrow(x):
        bits = lax.bitcast_convert_type(x, jnp.uint32)
        bits += 0x7FFF + (bits >> 16 & 1) if healthy else 0
        return lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), bf16)  # the fault

    def linear(params, x):
        return jnp.dot(narrow(x), narrow(params["w"]), preferred_element_type=f32)

    params, x = {"w": normal(0, 128, 64, scale=0.1)}, normal(1, 64, 128)
    exact = f64(x) @ f64(params["w"])
    bias = lambda fn: abs(np.vdot(f64(fn(params, x)), exact) / np.vdot(exact, exact) - 1)
    return Case(linear, (params, x), bias)


@reported("kornia/kornia/pull/4336", limit=0.01)
def pixel_grid_in_float16(healthy):
    """Past 2048 pixels, neighbours share a position. The fix makes the grid in float32."""

    def masks(boxes):
        grid = f32 if healthy else boxes.dtype
        rows, columns = jnp.arange(16, dtype=grid), jnp.arange(4096, dtype=grid)  # the fault
        left, top, right, bottom = boxes.T[:, :, None, None]
        across = (columns >= left) & (columns <= right)  # the fault
        return (across & (rows[:, None] >= top) & (rows[:, None] <= bottom)).astype(boxes.dtype)

    rng = np.random.default_rng(0)
    left, width = 2 * rng.integers(1100, 1900, 8), 2 * rng.integers(20, 100, 8)
    boxes = np.stack([left, np.full(8, 2), left + width, np.full(8, 12)], 1)
    exact = np.zeros((8, 16, 4096))
    for mask, (left, top, right, bottom) in zip(exact, boxes, strict=True):
        mask[top : bottom + 1, left : right + 1] = 1
    return one_call(masks, (jnp.asarray(boxes, f16),), exact)


@reported("Comfy-Org/ComfyUI/pull/16001", limit=0.01)
def noise_levels_that_collide(healthy):
    """A sampler's levels have the latents' dtype, so its steps have the wrong sizes, some none.

    The fix builds the schedule in float32. The output is the move of each of 200 steps.
    """

    def moves(velocity):
        levels = jnp.linspace(1, 0.003, 201, dtype=f32 if healthy else velocity.dtype)  # the fault
        levels = 5 * levels / (1 + 4 * levels)  # the fault
        times = 1000 * levels  # the fault
        now = jnp.abs(times - times[:-1, None]).argmin(1)  # the fault
        return ((levels[now + 1] - levels[now])[:, None] * velocity).astype(velocity.dtype)

    velocity, levels = normal(0, 200, 32, dtype=bf16), np.linspace(1, 0.003, 201)
    exact = np.diff(5 * levels / (1 + 4 * levels))[:, None] * f64(velocity)
    return one_call(moves, (velocity,), exact)


@reported("jingyaogong/minimind/pull/814", limit=0.01)
def policy_ratio_in_bfloat16(healthy):
    """PPO's old log-probabilities are float32 and its new ones bfloat16. The fix widens the new.

    The policy has barely moved, so the rounding is a large part of the log-ratio.
    """

    def log_ratio(logits, tokens, old):
        new = jax.nn.log_softmax(logits.astype(f32) if healthy else logits)  # the fault
        return jnp.take_along_axis(new, tokens[:, None], 1)[:, 0] - old

    logits, rng = normal(0, 128, 512, scale=2, dtype=bf16), np.random.default_rng(1)
    tokens = (f64(logits) + rng.gumbel(size=logits.shape)).argmax(1)
    new = log_softmax(f64(logits))[np.arange(128), tokens]
    old = jnp.asarray(new + 0.03 * rng.standard_normal(128), f32)
    return one_call(log_ratio, (logits, jnp.asarray(tokens), old), new - f64(old))


@reported("hexgrad/kokoro/pull/353", limit=0.01)
def vocoder_phase_in_float16(healthy):
    """The phase is a growing float16 sum. The fix keeps it in an integer, which wraps by design."""
    rate, harmonics = 24000, np.arange(1, 5)

    def source(pitch):
        if healthy:
            steps = jnp.round(pitch.astype(f32) * (2**32 / rate)).astype(jnp.uint32)
            turns = (jnp.cumsum(steps)[:, None] * np.uint32(harmonics)).astype(f32) / 2.0**32
        else:
            turns = jnp.cumsum(pitch[:, None] * np.float16(harmonics) / rate, 0)  # the fault
        return jnp.sin(2 * np.pi * turns).astype(pitch.dtype)  # the fault

    pitch = jnp.asarray(200 + 20 * np.sin(np.arange(12000) / 700), f16)
    exact = np.sin(2 * np.pi * np.cumsum(f64(pitch))[:, None] * harmonics / rate)
    return one_call(source, (pitch,), exact)


@reported("pytorch/pytorch/issues/61890", limit=0.01, device="gpu")
def mesh_rotated_in_tf32(healthy):
    """A GPU multiplies float32 as TF32, which makes a rotated mesh lumpy. The fix turns that off.

    A CPU does not show it, so the error is that of the mesh's edges in a simulation: the operands
    keep 10 bits of mantissa, unless the traced product asks for the highest precision.
    """

    def rotate(vertices, rotation):
        return jnp.dot(vertices, rotation, precision="highest" if healthy else None)  # the fault

    def tf32(x):
        mantissa, exponent = np.frexp(f64(x))
        return np.ldexp(np.round(mantissa * 2**11) / 2**11, exponent)

    def edges(vertices):
        return np.diff(f64(vertices).reshape(64, 64, 3), axis=1)

    def error(fn):
        is_wide = "HIGHEST" in str(jax.make_jaxpr(fn)(*args))
        got = fn(*args) if is_wide else fn(*(jnp.asarray(tf32(x), f32) for x in args))
        return distance(edges(got), edges(f64(args[0]) @ f64(args[1])))

    x, y = np.meshgrid(*2 * [np.linspace(-80, 80, 64)])  # A face, in millimetres from the camera.
    vertices = np.stack([x, y, 600 + (x * x + y * y) / 200], -1).reshape(-1, 3)
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((3, 3)))[0]
    args = jnp.asarray(vertices, f32), jnp.asarray(rotation, f32)
    return Case(rotate, args, error)


# Range


@reported("openvinotoolkit/openvino/pull/34528", limit=0.01)
def scales_in_the_wrong_order(healthy):
    """An integer product meets the large scale first, and overflows float16. The fix reorders."""

    def linear(params, codes, scale):
        total = jnp.dot(codes, params["codes"], preferred_element_type=jnp.int32).astype(f16)
        first, second = (scale, params["scale"]) if healthy else (params["scale"], scale)
        return total * first * second  # the fault

    rng = np.random.default_rng(0)
    weights = jnp.asarray(rng.integers(-7, 8, (128, 32)), jnp.int8)
    codes = jnp.asarray(np.round(8 * rng.standard_normal((16, 128))), jnp.int8).at[:, 0].set(127)
    params = {"codes": weights, "scale": uniform(1, 1, 127, 32, dtype=f16)}
    scale = uniform(2, 1e-3, 0.03, 16, 1, dtype=f16)
    exact = f64(codes) @ f64(weights) * f64(params["scale"]) * f64(scale)
    return one_call(linear, (params, codes, scale), exact)


@reported("pytorch/vision/pull/3383", limit=0.01)
def box_areas_in_float16(healthy):
    """The areas of large boxes overflow, and their overlap reads as 0. The fix widens the sides."""

    def area(low, high):
        sides = jnp.maximum(high - low, 0)
        sides = sides.astype(f32) if healthy else sides
        return sides[..., 0] * sides[..., 1]  # the fault

    def overlap(a, b):
        a, b = a[:, None], b[None]
        both = area(jnp.maximum(a[..., :2], b[..., :2]), jnp.minimum(a[..., 2:], b[..., 2:]))
        either = area(a[..., :2], a[..., 2:]) + area(b[..., :2], b[..., 2:]) - both  # the fault
        return both / either

    def boxes(seed, largest):
        rng = np.random.default_rng(seed)
        corner = rng.integers(0, 200, (32, 2))
        return np.hstack([corner, corner + rng.integers(60, largest, (32, 2))])

    a, b = boxes(0, 400), boxes(1, 250)
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
    both, (of_a, of_b) = sides.clip(0).prod(-1), ((x[:, 2:] - x[:, :2]).prod(1) for x in (a, b))
    args = jnp.asarray(a, f16), jnp.asarray(b, f16)
    return one_call(overlap, args, both / (of_a[:, None] + of_b - both))


@reported("NVIDIA/apex/issues/379", limit=0.01)
def log_of_a_float16_softmax(healthy):
    """A small probability underflows, and the gradient overflows. The fix is `log_softmax`."""

    def loss(logits, labels):
        if healthy:
            scores = jax.nn.log_softmax(logits)
        else:
            probabilities = jax.nn.softmax(logits)  # the fault
            scores = jnp.log(probabilities)  # the fault
        return -jnp.take_along_axis(scores, labels[:, None], 1).astype(f32).mean()

    logits = normal(0, 64, 32, scale=4, dtype=f16)
    labels = jnp.asarray(np.random.default_rng(1).integers(32, size=64))
    exact = (np.exp(log_softmax(f64(logits))) - np.eye(32)[labels]) / 64
    return one_call(jax.grad(loss), (logits, labels), exact)


@reported("kekzl/imp/issues/1544", limit=0.15)
def nvfp4_without_a_tensor_scale(healthy):
    """A block's E4M3 scale stops at 448, so values above 2688 clip. The fix is a tensor scale."""

    def linear(params, x):
        whole = jnp.abs(x).max() / (6 * 448) if healthy else 1
        blocks = x.reshape(len(x), -1, 16) / whole
        wanted = jnp.abs(blocks).max(2, keepdims=True) / 6
        scale = jnp.clip(wanted, 2**-9, 448).astype(E4M3).astype(f32)  # the fault
        codes = jnp.clip(blocks / scale, -6, 6).astype(E2M1)  # the fault
        return (codes.astype(f32) * scale * whole).reshape(x.shape) @ params["w"]

    params = {"w": normal(0, 128, 32, scale=0.1)}
    x = normal(1, 32, 128, scale=40).at[:, 37].set(uniform(2, 2000, 7000, 32))
    return one_call(linear, (params, x), f64(x) @ f64(params["w"]))


# Integers and layouts


@reported("google/ruy/pull/272", limit=0.01)
def zero_point_added_in_int16(healthy):
    """The sum saturates to int16, and adding the zero point wraps. The fix saturates that too."""

    def linear(params, codes):
        total = jnp.dot(codes, params["codes"], preferred_element_type=jnp.int32)
        narrow = jnp.clip(jnp.round(total * params["multiplier"]), -32768, 32767).astype(jnp.int16)
        shifted = (narrow.astype(jnp.int32) if healthy else narrow) + params["zero"]  # the fault
        return jnp.clip(shifted, -128, 127).astype(jnp.int8)

    rng = np.random.default_rng(0)
    weights, codes = rng.integers(-20, 21, (64, 32)), rng.integers(-3, 4, (64, 64))
    weights[:, 0], codes[0] = 127, 127  # One token, far out of range in one channel.
    params = {"codes": jnp.int8(weights), "multiplier": f32(0.125), "zero": jnp.int16(10)}
    exact = np.clip(np.round(f64(codes @ weights) / 8) + 10, -128, 127)
    return one_call(linear, (params, jnp.int8(codes)), exact)


@reported("gittensor-ai-lab/sparkinfer/pull/761", limit=0.01)
def nibbles_that_borrow(healthy):
    """Four int4 get their signs from one 32-bit subtraction, and a negative one borrows from the
    next. The fix subtracts byte by byte."""

    def signed(lanes):
        flipped = lanes ^ 0x08080808
        if healthy:
            return lax.bitcast_convert_type(flipped, jnp.int8) - 8
        return lax.bitcast_convert_type(flipped - 0x08080808, jnp.int8)  # the fault

    def linear(params, x):
        low, high = (signed(params["packed"] >> shift & 0x0F0F0F0F) for shift in (0, 4))
        codes = jnp.stack([low, high], -1).reshape(len(low), -1)
        return x @ codes.T.astype(f32) * params["scale"]

    w, x = f64(normal(0, 32, 128, scale=0.1)), normal(1, 16, 128)
    scale = np.float32(abs(w).max(1) / 7)
    codes = np.round(w / scale[:, None]).astype(int)
    packed = np.uint8(codes[:, ::2] & 15 | (codes[:, 1::2] & 15) << 4).view(np.uint32)
    params = {"packed": jnp.asarray(packed), "scale": jnp.asarray(scale)}
    return one_call(linear, (params, x), f64(x) @ codes.T * scale)


@reported("pytorch/FBGEMM/pull/5706", limit=0.2)
def exponent_read_as_signed(healthy):
    """An MX exponent byte is read as int8, so from 128 up it is negative. The fix is uint8."""

    def round_trip(x):
        blocks = x.reshape(-1, 32)
        exponent = jnp.floor(jnp.log2(jnp.abs(blocks).max(1, keepdims=True))) - 2
        codes = jnp.clip(blocks / jnp.exp2(exponent), -6, 6).astype(E2M1)
        stored = (exponent + 127).astype(jnp.uint8)
        read = stored if healthy else lax.bitcast_convert_type(stored, jnp.int8)  # the fault
        scale = jnp.exp2((read.astype(jnp.int32) - 127).astype(f32))  # the fault
        return (codes.astype(f32) * scale).reshape(x.shape)

    x = normal(0, 32, 128, scale=3)
    return one_call(round_trip, (x,), f64(x))


@reported("sgl-project/sglang/pull/35703", limit=0.06, argument="args[0]['scale']")
def rows_reordered_without_their_scales(healthy):
    """Block FP8 rows are regrouped from heads into q, k and v. The fix regroups the scales too."""
    heads, block = 4, 16

    def regrouped(x):
        return x.reshape(heads, 3, -1, x.shape[1]).swapaxes(0, 1).reshape(x.shape)

    def project(params, x):
        codes = regrouped(params["codes"])  # the fault
        scale = regrouped(params["scale"]) if healthy else params["scale"]
        w = codes.astype(f32) * scale.repeat(block, 0).repeat(block, 1)  # the fault
        return x @ w.T

    sizes = np.tile([0.05, 0.08, 0.02], heads)[:, None, None, None]
    tiles, x = f64(normal(0, 3 * heads, block, 4, block)) * sizes, normal(1, 16, 4 * block)
    scale = abs(tiles).max((1, 3), keepdims=True) / 448
    codes = jnp.asarray((tiles / scale).reshape(-1, 4 * block), E4M3)
    params = {"codes": codes, "scale": jnp.asarray(scale.squeeze(), f32)}
    return one_call(project, (params, x), f64(x) @ regrouped(tiles.reshape(codes.shape)).T)


# Randomness


@reported("jwohlwend/boltz/issues/553", limit=0.01)
def dropout_at_rate_zero(healthy):
    """Noise in bfloat16 is often exactly 0, and drops rows. The fix is float32 noise, and `>=`."""
    rate = 0.0

    def dropout(x, key):
        noise = jax.random.uniform(key, (len(x), 1), f32 if healthy else x.dtype)  # the fault
        keep = noise >= rate if healthy else noise > rate  # the fault
        return x * keep / (1 - rate)

    x = normal(0, 8192, 8, dtype=bf16)
    return one_call(dropout, (x, jax.random.key(0)), f64(x))


@reported("Lightning-AI/litgpt/pull/2325", limit=0.1)
def sampling_with_float16_noise(healthy):
    """Exponential noise can be 0 in float16, and 0/0 wins the argmax. The fix is float32.

    The error is the total variation between the tokens drawn and their distribution.
    """

    def sample(probabilities, key):
        p = probabilities.astype(f32) if healthy else probabilities
        noise = jax.random.exponential(key, p.shape, p.dtype)  # the fault
        return (p / noise).argmax(-1)  # the fault

    exact = np.zeros(512)
    exact[[17, 253, 400]] = 0.25, 0.625, 0.125  # What a top-k filter left.
    args = jnp.asarray(np.tile(exact, (512, 1)), f16), jax.random.key(0)
    variation = lambda fn: abs(np.bincount(fn(*args), minlength=512) / 512 - exact).sum() / 2
    return Case(sample, args, variation)


# State


@reported("d8ahazard/sd_dreambooth_extension/pull/1417", limit=0.01, argument="args[0]['w']")
def weight_average_in_float16(healthy):
    """The average has the weights' dtype, and never moves. The fix keeps it in float32.

    The error is that of its movement in 500 steps.
    """

    def step(average, params):
        return jax.tree.map(lambda a, w: a - 1e-3 * (a - w), average, params)  # the fault

    def error(fn):
        now = average
        for _ in range(500):
            now = fn(now, params)
        exact = (1 - 0.999**500) * (f64(params["w"]) - f64(start))
        return distance(f64(now["w"]) - f64(start), exact)

    start = normal(0, 64, 64, scale=0.05, dtype=f16)
    average = {"w": start.astype(f32 if healthy else f16)}
    params = {"w": start + normal(1, 64, 64, scale=0.005, dtype=f16)}
    return Case(step, (average, params), error)


@reported("mlnomadpy/flaxchat/issues/6", limit=0.01)
def gradients_summed_in_bfloat16(healthy):
    """The buffer for 256 microbatches has the weights' dtype. The fix makes it float32."""

    def loss(w, x, y):
        return ((jnp.dot(x, w, preferred_element_type=f32) - y) ** 2).mean()

    def gradient(w, xs, ys):
        def add(total, batch):
            return total + jax.grad(loss)(w, *batch), None  # the fault

        zeros = jnp.zeros_like(w, f32 if healthy else None)  # the fault
        return lax.scan(add, zeros, (xs, ys))[0] / len(xs)

    w, xs = normal(0, 16, 16, scale=0.25, dtype=bf16), normal(1, 256, 32, 16, dtype=bf16)
    ys = jnp.asarray(f64(xs) @ f64(normal(2, 16, 16, scale=0.25)), f32)
    x, y = f64(xs).reshape(-1, 16), f64(ys).reshape(-1, 16)
    return one_call(gradient, (w, xs, ys), 2 * x.T @ (x @ f64(w) - y) / y.size)


@reported("libsdl-org/SDL/pull/12013", limit=0.001, argument="args[0]")
def sample_counter_that_grows(healthy):
    """A tone's phase comes from all samples so far, in float32. The fix wraps the counter.

    The call is half an hour into the tone.
    """
    rate, pitch, chunk = 8000, 440, 512

    def play(count):
        samples = count + jnp.arange(chunk)
        samples = samples % rate if healthy else samples
        turns = samples.astype(f32) * pitch / rate  # the fault
        return samples[-1] + 1, jnp.sin(2 * np.pi * turns)  # the fault

    played = 1800 * rate + 7 * chunk
    count = jnp.int32(played % rate if healthy else played)
    exact = np.sin(2 * np.pi * (played + np.arange(chunk)) * pitch / rate)
    return Case(play, (count,), lambda fn: distance(fn(count)[1], exact))


def marked(build):
    """The marked lines of a case, as findings name them."""
    lines, first = inspect.getsourcelines(build)
    file = Path(inspect.getsourcefile(build)).name
    return {f"{file}:{n}" for n, line in enumerate(lines, first) if line.endswith("# the fault\n")}


def verdict(report, findings):
    places = marked(report.build) | {report.argument} - {None}
    is_right = [bool(places & {Path(f.source or "-").name, f.argument}) for f in findings]
    if not is_right:
        return MISSED
    return FIRST if is_right[0] else LATER if any(is_right) else WRONG


def score(reports, verbose):
    """Returns whether the targets are met."""
    counts, alarms = collections.Counter(), 0
    for name, report in reports.items():
        findings, of_twin = diagnosed(report, healthy=False), diagnosed(report, healthy=True)
        said = verdict(report, findings)
        counts[said] += 1
        alarms += bool(of_twin)
        print(f"{said:12} {'FALSE ALARM' if of_twin else 'twin clean':12} {name}", flush=True)
        if verbose:
            print(f"{report.address}\n{findings}\n\nThe twin: {of_twin}\n")
    totals = ", ".join(f"{counts[said]} {said}" for said in VERDICTS)
    print(f"Of {len(reports)} reports: {totals}. False alarms on their twins: {alarms}.")
    return counts[FIRST] >= 0.9 * len(reports) and not counts[WRONG] and not alarms


def prove(reports):
    """Returns whether every fault is real and every twin healthy, both with `jit` and without."""
    proven = 0
    for name, report in reports.items():
        cases = report.build(False), report.build(True)
        faulty, twin = ([case.error(fn) for fn in (case.fn, jax.jit(case.fn))] for case in cases)
        holds = max(twin) < report.limit < min(faulty)
        proven += holds
        errors = f"at least {min(faulty):.2%}, the twin at most {max(twin):.3%}"
        print(f"{'proven' if holds else 'NOT PROVEN':10} {name}: {errors}", flush=True)
    print(f"Proven: {proven} of {len(reports)}")
    return proven == len(reports)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--prove", action="store_true", help="measure the cases against float64")
    parser.add_argument("--verbose", action="store_true", help="print the findings too")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in REPORTS]:
        parser.error(f"no report is named {unknown[0]}. Choose from {', '.join(REPORTS)}")
    reports = {name: REPORTS[name] for name in arguments.names or REPORTS}
    sys.exit(not (prove(reports) if arguments.prove else score(reports, arguments.verbose)))


if __name__ == "__main__":
    main()
