import textwrap

import pytest

import fp8debug as fd


@pytest.fixture
def load(tmp_path):
    """Loads text or bytes as the file debug.yaml."""

    def load(content, **options):
        path = tmp_path / "debug.yaml"
        path.write_bytes(textwrap.dedent(content).encode() if isinstance(content, str) else content)
        return fd.load_config(path, **options)

    return load


@pytest.fixture
def load_features(load):
    """Loads one section, in which each feature takes one line, from line 5."""

    def load_features(*features, layers="{layer_types: all}", **options):
        head = f"s:\n  enabled: true\n  layers: {layers}\n  transformer_engine:\n"
        return load(head + "".join(f"    {feature}\n" for feature in features), **options)

    return load_features
