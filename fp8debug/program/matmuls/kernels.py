"""Matmuls that are kernels or foreign calls. They are watched and quantized at their boundary."""

import os
from collections.abc import Sequence

import jax
from jax import lax

from fp8debug import compat
from fp8debug.compat import Eqn
from fp8debug.config.kernels import Kernel, fits
from fp8debug.program.ir import containers
from fp8debug.program.ir.primitives import Nature, nature_of
from fp8debug.program.matmuls import te_gemms
from fp8debug.program.matmuls.forms import EXPERT, FORMS, Form


def form_of(eqn: Eqn, declared: Sequence[Kernel]) -> Form | None:
    """How an equation multiplies matrices, if it does and that is known."""
    name = eqn.primitive.name
    if name in FORMS:
        return FORMS[name](eqn)
    if name.startswith("te_gemm") and "contracting_dims" in eqn.params:
        return _if_it_fits(eqn, te_gemms.dense(eqn))
    if name == "te_grouped_gemm_ffi_wrapper" and "out_shape" in eqn.params:
        return te_gemms.grouped(eqn)
    if nature_of(eqn) is not Nature.FOREIGN:
        return None
    if kernels := [kernel for kernel in declared if kernel.name == called(eqn)]:
        return _declared(eqn, kernels)
    return _megablox(eqn) if name == "pallas_call" else None


def called(eqn: Eqn) -> str:
    """The name by which a `Kernel` declares the call."""
    return eqn.params.get("target_name") or compat.kernel_name(eqn) or eqn.primitive.name


def _declared(eqn: Eqn, kernels: Sequence[Kernel]) -> Form:
    shapes = [getattr(atom.aval, "shape", ()) for atom in eqn.invars]
    result = eqn.outvars[0].aval.shape
    for kernel in kernels:
        if max(kernel.operands) < len(shapes) and fits(
            kernel.labels, [*(shapes[i] for i in kernel.operands), result]
        ):
            return Form(kernel.labels, kernel.operands, is_opaque=True)
    raise ValueError(
        f"{kernels[0]} does not fit the call, which takes arrays of shapes {shapes} and first "
        f"gives one of {result}. Correct its subscripts or operands."
    )


def _megablox(eqn: Eqn) -> Form | None:
    """JAX's and MaxText's `gmm` and `tgmm`.

    Their inputs are the number of tiles, three arrays about the groups, the first group, the two
    operands and perhaps an array to add to.
    """
    (kernel,) = compat.inner_jaxprs(eqn)
    # MaxText's is wrapped by qwix, whose frames come first.
    files = compat.file_of(kernel), *(file for file, *_ in compat.frames_of(eqn)[:3])
    if not any(f"{os.sep}megablox{os.sep}" in file for file in files) or len(eqn.invars) != 7:
        return None
    right, result = (atom.aval.shape for atom in (eqn.invars[6], eqn.outvars[0]))
    if len(result) == 3:
        labels, experts = (tuple("mk"), tuple("mn"), (EXPERT, "k", "n")), result[0]
    else:
        dot = next(e for e in containers.equations(kernel) if e.primitive.name == "dot_general")
        is_transposed = tuple(dot.params["dimension_numbers"][0][1]) == (1,)
        weight = (EXPERT, "n", "k") if is_transposed else (EXPERT, "k", "n")
        labels, experts = (tuple("mk"), weight, tuple("mn")), right[0]

    def offsets(inputs: Sequence[jax.Array]) -> jax.Array:
        return lax.dynamic_slice_in_dim(inputs[1], inputs[4][0], experts + 1)

    return _if_it_fits(eqn, Form(labels, (5, 6), offsets, is_opaque=True))


def _if_it_fits(eqn: Eqn, form: Form) -> Form | None:
    """Another version of a library, or operands packed in pairs, must not be misread."""
    atoms = [*(eqn.invars[i] for i in form.operands), eqn.outvars[0]]
    return form if fits(form.labels, [atom.aval.shape for atom in atoms]) else None
