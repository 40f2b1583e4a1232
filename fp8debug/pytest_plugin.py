"""The pytest plugin. Every pytest run loads it, so it imports JAX only when its fixture is used."""

import re
import zlib
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from fp8debug.testing import Recorder


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("fp8debug").addoption(
        "--fp8debug-update",
        action="store_true",
        help="write the baselines of fp8_stats.assert_no_drift() instead of comparing with them",
    )


@pytest.fixture
def fp8_stats(request: pytest.FixtureRequest) -> "Recorder":
    """Records this test's statistics. Its baseline is baselines/<module>/<test>.json."""
    from fp8debug.testing import Recorder

    nodes = [n for n in request.node.listchain() if isinstance(n, pytest.Class | pytest.Item)]
    name = ".".join(node.name for node in nodes)
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("_")[:100]
    if stem != name:  # Two sets of parameters may differ only in what a file's name cannot hold.
        stem += f"-{zlib.crc32(name.encode()):08x}"
    path = request.path.parent / "baselines" / request.path.stem / f"{stem}.json"
    return Recorder(path, bool(request.config.getoption("--fp8debug-update")))
