import json

import pytest

from fp8debug.cli import main


@pytest.fixture
def scan(capsys):
    """Runs the command, checks its status unless that is None, and returns what it printed."""

    def scan(path, *options, status=1):
        found = main(["scan", str(path), *map(str, options or ["--json", "--recipes"])])
        out, err = capsys.readouterr()
        assert status in (None, found), out + err
        return json.loads(out) if out.startswith("{") else out or err

    return scan
