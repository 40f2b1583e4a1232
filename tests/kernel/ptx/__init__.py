"""Executes the PTX that Mosaic emits, in NumPy, by the rules of the PTX ISA.

`on_gpu(fn, *arrays)` is `fn(*arrays)` as a Hopper GPU may compute it. Where the ISA leaves a
choice, this takes the awkward one: approximate instructions are off, and a multiplication fuses
with the addition after it. It does not check `ptxas`, the hardware, or XLA's own GPU code.

From the bottom: `syntax` reads the text, `numbers` and `instructions` compute, `memory` checks each
access, `machine` runs the threads, `compiler` gets the text, and `program` runs what is around it.
"""
