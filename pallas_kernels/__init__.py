"""fp8debug's kernels: arrays in, arrays out. This package imports only JAX, and is not public API.

One tile body for each operation (`casting`, `summary`) runs in a shell: Mosaic GPU, tiled XLA or
plain XLA. `body` and `tile` are the contract between them, and `operations` is the way in.
"""
