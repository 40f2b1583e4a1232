"""The PTX executor itself, on small kernels whose results and faults follow from the ISA."""

import numpy as np
import pytest
from kernel.ptx import machine, memory, syntax
from kernel.ptx.instructions import UnknownInstruction

# Each thread has its input in %x, its output's address in %out, and its shared word's in %own.
TEMPLATE = """.entry k() {{
    ld.param.b64 %in, [k_param_0];  ld.param.b64 %out, [k_param_1];
    mov.u32 %t, %tid.x;  mad.lo.s32 %i, %ctaid.x, 128, %t;
    mad.wide.u32 %in, %i, 4, %in;  mad.wide.u32 %out, %i, 4, %out;  shl.b32 %own, %t, 2;
    ld.global.b32 %x, [%in];
    {body}
    st.global.b32 [%out], %y;
    ret;
$L__func_end0:
}}"""


def run(body, x=1.0, ctas=1):
    x = np.resize(np.float32(x), 128 * ctas)
    kernel = machine.Kernel(syntax.parse(TEMPLATE.format(body=body)), (ctas, 1, 1), 512, (0, 1))
    output = memory.Writable(x.nbytes)
    machine.launch(kernel, [memory.Input(x), output])
    return output.data.view(np.float32)


def test_a_product_fuses_unless_it_states_its_rounding():
    x, square = 1 + 2.0**-12, "0f3F801000"  # x * x is 2^-24 more than this
    assert run(f"mul.f32 %p, %x, %x; sub.f32 %y, %p, {square};", x)[0] == 2.0**-24
    assert run(f"mul.rn.f32 %p, %x, %x; sub.f32 %y, %p, {square};", x)[0] == 0


def test_a_fused_multiply_add_rounds_once():
    """x * x is a tie, and 2^-100 breaks it, although float64 cannot hold the sum."""
    assert run("fma.rn.f32 %y, %x, %x, 0f0D800000;", 1 + 2.0**-12)[0] == 1 + 2.0**-11 + 2.0**-23


def test_subnormals_are_kept():
    assert run("mul.f32 %y, %x, 0f3F000000;", 2.0**-140)[0] == 2.0**-141


def test_an_approximate_reciprocal_is_often_off_but_within_an_ulp():
    x = np.random.default_rng(0).uniform(1, 2, 128).astype(np.float32)
    np.testing.assert_array_equal(run("rcp.rn.f32 %y, %x;", x), 1 / x)
    approximate = run("rcp.approx.f32 %y, %x;", x)
    assert 32 < (approximate != 1 / x).sum() < 96
    assert (np.abs(approximate - 1 / x.astype(np.float64)) <= 2.0**-24).all()


def test_the_cast_to_fp8_saturates_and_ties_to_even():
    body = """cvt.rn.satfinite.e4m3x2.f32 %c, 0f00000000, %x;  cvt.rn.f16x2.e4m3x2 %h, %c;
        cvt.f32.f16 %y, %h;"""
    found = run(body, [1e6, -np.inf, 17, 19, 2.0**-10, np.nan])
    np.testing.assert_array_equal(found[:6], [448, -448, 16, 20, 0, np.nan])


def test_threads_that_loop_for_different_times_meet_again():
    body = """mov.b32 %y, 0;  and.b32 %n, %t, 3;
        $loop: add.f32 %y, %y, %x;  sub.s32 %n, %n, 1;  setp.ge.s32 %p, %n, 0;  @%p bra $loop;
        shfl.sync.bfly.b32 %y, %y, 1, 31, -1;"""
    np.testing.assert_array_equal(run(body)[:4], [2, 1, 4, 3])


def test_a_comparison_combines_with_a_negated_predicate():
    body = """setp.lt.u32 %p, %t, 1;  setp.lt.and.u32 %q, %t, 3, !%p;  selp.f32 %y, %x, 0, %q;"""
    np.testing.assert_array_equal(run(body)[:4], [0, 1, 1, 0])


EXCHANGE = "st.shared.b32 [%own], %x; {} xor.b32 %far, %own, 256; ld.shared.b32 %y, [%far];"


def test_a_barrier_orders_shared_memory():
    found = run(EXCHANGE.format("bar.sync 0;"), np.arange(256), ctas=2)
    np.testing.assert_array_equal(found, np.arange(256) ^ 64)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (EXCHANGE.format(""), "race: a read"),
        (EXCHANGE.format("bar.sync 0;") + "st.shared.b32 [%own], %x;", "race: a write"),
        ("st.shared.b32 [0], %t;", "race: two threads"),
        ("ld.param.b64 %first, [k_param_1]; st.global.b32 [%first], 0;", "race: two threads"),
        ("ld.shared.b32 %y, [%own];", "nothing wrote"),
        ("ld.global.b32 %y, [%in+4];", "out of bounds"),
        ("st.shared.b32 [%own+4], %x;", "out of bounds"),
        ("ld.global.b16 %y, [%in+1];", "misaligned"),
        ("st.global.b32 [%in], %x;", "write to an input"),
        ("setp.lt.u32 %p, %t, 32; @%p bar.sync 0;", "only some"),
        ("setp.lt.u32 %p, %t, 32; @%p ret; bar.sync 0;", "deadlock"),
    ],
)
def test_faults(body, message):
    with pytest.raises(memory.Fault, match=message):
        run(body, ctas=2)


@pytest.mark.parametrize("opcode", ["sin.approx.f32", "add.ftz.f32", "cvt.rni.s32.f32"])
def test_an_unknown_instruction_or_modifier_is_an_error(opcode):
    with pytest.raises(UnknownInstruction, match=opcode):
        run(f"{opcode} %y, %x, %x;")
