import pathlib

from fp8debug.cli import main

EXAMPLE = pathlib.Path(__file__).parents[2] / "examples" / "debug.yaml"


def test_validate_says_what_a_file_does(capsys):
    assert main(["validate", str(EXAMPLE), "--layer", "h_1/mlp/up", "--layer", "h_1/attn/q"]) == 0
    said = capsys.readouterr().out
    assert "log mse of the weight at steps 0, 1000, ..." in said
    assert "dump the high-precision activation at step 500" in said
    assert "leave the gradient, activation of wgrad unquantized" in said
    assert "h_1/mlp/up: not selected" in said and "h_1/attn/q: Section 'attention'" in said


def test_validate_exit_status(capsys, tmp_path):
    assert main(["validate", str(EXAMPLE), "--layer", "h_0/attn/mlp"]) == 1
    assert "selected by 2 sections" in capsys.readouterr().out
    path = tmp_path / "own.yaml"
    path.write_text(EXAMPLE.read_text().replace("DumpTensors", "Mine"))
    assert main(["validate", str(path)]) == 2
    assert "own.yaml:21: Unknown feature 'Mine'" in capsys.readouterr().err
    assert main(["validate", str(path), "--feature", "Mine"]) == 0
