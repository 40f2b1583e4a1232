"""fp8debug's kernels: arrays in, arrays out. This package imports only JAX, and is not public API.

One tile body for each operation (`casting`, `summary`) runs in a Mosaic GPU shell or an XLA shell.
`operations` is the way in.
"""
