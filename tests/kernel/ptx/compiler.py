"""Compiles a lowered function that is one Mosaic kernel, and reads what the compiler dumps."""

import os
import pathlib
import re
import tempfile
from unittest import mock

from kernel.ptx import syntax
from kernel.ptx.machine import Kernel
from kernel.ptx.memory import THREADS

# The compiler dumps a kernel only the first time that it meets it.
_BY_HASH = {}
_LAUNCH = re.compile(r"call.*(?:launch_kernel|build_kernel_spec)\((.*)\)")  # the second from 0.12


def compile_kernel(lowered):
    (key,) = re.findall(r'kernel_hash = "([^"]*)"', lowered.as_text())
    if key not in _BY_HASH:
        with tempfile.TemporaryDirectory() as folder:
            dumps = {"MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_HOST_LLVM": "1"}
            with mock.patch.dict(os.environ, dumps, MOSAIC_GPU_DUMP_TO=folder):
                lowered.compile()
            (device,), (host,) = (pathlib.Path(folder).glob(name) for name in ("*.ptx", "*.ll"))
            _BY_HASH[key] = _read(device.read_text(), host.read_text())
    return _BY_HASH[key]


def _read(device, host):
    """The host's code gives the grid, and says which buffer each parameter is."""
    launcher = next(function for function in host.split("\ndefine ") if _LAUNCH.search(function))
    call = _LAUNCH.search(launcher)[1]
    sizes = [int(size) for size in re.findall(r"i32 (\d+)", call)]
    grid, block, shared_bytes = sizes[:3], sizes[6:9], sizes[9]
    assert block == [THREADS, 1, 1], call
    table = re.search(r"(%\d+)\)", launcher)[1]  # of buffers: the launcher's last argument
    entries = re.findall(rf"(%\d+) = getelementptr ptr, ptr {table}, i32 (\d+)", launcher)
    index_at = {table: 0} | {name: int(index) for name, index in entries}
    loads = re.findall(r"(%\d+) = load ptr, ptr (%\d+)", launcher)
    buffer_in = {name: index_at[entry] for name, entry in loads if entry in index_at}
    stored = re.findall(r"store ptr (%\d+),", launcher)
    parameters = tuple(buffer_in[name] for name in stored if name in buffer_in)
    assert len(parameters) == device.count(".param .u64")
    return Kernel(syntax.parse(device), tuple(grid), shared_bytes, parameters)
