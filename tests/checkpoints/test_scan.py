import json
import shutil
import tracemalloc
import zipfile

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from fp8debug.cli import main

MATRIX = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
TENSORS = {
    "fine": MATRIX,
    "big": np.float32([1, -1e5, 3]),
    "nan": np.float32([np.nan, np.inf, 2]),
    "tiny": np.array([1e-10, 1, 0], ml_dtypes.bfloat16),
    "ids": np.arange(3),
}


@pytest.fixture
def scan(capsys):
    def scan(path, *options, status=1):
        found = main(["scan", str(path), *(options or ["--json", "--recipes"])])
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status == 2 else json.loads(out) if out[0] == "{" else out

    return scan


def one_file(folder, tensors=TENSORS):
    save_file(tensors, folder / "model.safetensors")
    return folder / "model.safetensors"


def shards(folder):
    files = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(TENSORS)}
    for file in set(files.values()):
        save_file({name: x for name, x in TENSORS.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def npz(folder):
    np.savez_compressed(folder / "model.npz", **TENSORS)
    return folder / "model.npz"


def orbax(folder, **options):
    import orbax.checkpoint as ocp

    tree = TENSORS | {"fine": jnp.asarray(MATRIX), "nothing": None}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(folder / "7" / "params", tree)
    return folder


WRITERS = {
    "safetensors": one_file,
    "folder of shards": shards,
    "index": lambda folder: shards(folder) / "model.safetensors.index.json",
    "npz": npz,
    "orbax": lambda folder: orbax(folder) / "7" / "params",
    "orbax zarr3": lambda folder: orbax(folder, use_zarr3=True) / "7",
    "orbax files": lambda folder: orbax(folder, use_ocdbt=False),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_kind_of_checkpoint_gives_the_same_audit(scan, tmp_path, kind):
    found = scan(WRITERS[kind](tmp_path))
    keys = ("name", "dtype", "nonfinite", "saturated", "flushed", "amax")
    assert [tuple(row[key] for key in keys) for row in found["tensors"]] == [
        ("nan", "float32", 2, 0, 0, 2),
        ("big", "float32", 0, 1, 0, 1e5),
        ("tiny", "bfloat16", 0, 0, 1, 1),
        ("fine", "float32", 0, 0, 0, abs(MATRIX).max()),
    ]
    assert [row["name"] for row in found["skipped"]] == ["ids"]


def test_the_error_of_a_recipe_follows_the_contracted_axis(scan, tmp_path):
    x = MATRIX * np.float32(2.0 ** (6 * np.arange(8)[:, None] - 30))
    blocks = x.astype(float).reshape(8, 2, 32)
    scale = 2 ** np.ceil(np.log2(abs(blocks).max(-1, keepdims=True) / 448))
    error = np.float64((blocks / scale).astype(ml_dtypes.float8_e4m3fn)) * scale - blocks
    want = {"mse": np.mean(error**2), "underflows%": 0}
    want["sqnr_db"] = 10 * np.log10(np.mean(blocks**2) / want["mse"])
    path = one_file(tmp_path, {"up.weight": x, "up.kernel": x.T.copy()})
    for row in scan(path, "--json", "--recipes", "mxfp8", "--dtype", "bfloat16", status=0)[
        "tensors"
    ]:
        assert row["recipes"]["mxfp8"] == pytest.approx(want, rel=1e-4)


def test_the_report_names_findings_as_text(scan, tmp_path):
    tensors = TENSORS | {"\x1b[2J": np.array([[448]], ml_dtypes.float8_e4m3fn)}
    said = scan(one_file(tmp_path, tensors), "--recipes", "mxfp8")
    assert "Not fit for float16 (3)" in said and "big: 1 of 3 saturate (up to 100000)" in said
    assert "\\x1b[2J" in said and "float8_e4m3fn[1, 1]" in said
    assert "Not scanned: 1 of type I64 (first: ids)" in said


def test_one_tensor_is_in_memory_at_a_time(scan, tmp_path):
    x = np.ones(2**18, np.float32)
    scan(one_file(tmp_path, {"warm": x}), status=0)
    path = one_file(tmp_path, {str(i): x for i in range(24)})
    tracemalloc.start()
    scan(path, status=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.nbytes <= peak < 4 * x.nbytes


@pytest.mark.parametrize("write", [one_file, npz])
@pytest.mark.parametrize("kept", [0, 5, 40, -3])
def test_a_truncated_file(scan, tmp_path, write, kept):
    path = write(tmp_path)
    path.write_bytes(path.read_bytes()[:kept])
    assert "truncated" in (said := scan(path, status=2)) and path.name in said


@pytest.mark.parametrize("use_ocdbt", [True, False])
def test_lost_orbax_data_does_not_read_as_zeros(scan, tmp_path, use_ocdbt):
    folder = orbax(tmp_path, use_ocdbt=use_ocdbt) / "7" / "params"
    for file in folder.glob("ocdbt.process_0/d/*" if use_ocdbt else "fine/0.0"):
        file.unlink()
    assert "truncated or damaged" in scan(folder, status=2)
    shutil.copytree(tmp_path / "7", tmp_path / "10")
    assert f"2 checkpoints. Name one, such as {tmp_path / '10'}" in scan(tmp_path, status=2)


def test_a_missing_shard(scan, tmp_path):
    (shards(tmp_path) / "part-1.safetensors").unlink()
    assert "part-1.safetensors, which" in scan(tmp_path, status=2)


def test_foreign_files(scan, tmp_path):
    assert "holds no checkpoint" in scan(tmp_path, status=2)
    assert "No such file" in scan(tmp_path / "absent", status=2)
    for name, (content, message) in {
        "a.safetensors": ("<html>Not found</html>", "not a checkpoint of a known kind"),
        "b.safetensors": ("version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        "config.json": ('{"layers": 12}', "no weight_map"),
    }.items():
        (tmp_path / name).write_text(content)
        assert message in scan(tmp_path / name, status=2)
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", "")
    assert "PyTorch" in scan(tmp_path / "model.pt", status=2)
    np.savez(tmp_path / "objects.npz", tree={"w": MATRIX})
    assert "1 of type pickled objects" in scan(tmp_path / "objects.npz", status=2)
