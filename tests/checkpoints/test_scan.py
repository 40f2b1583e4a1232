import io
import json
import pathlib
import re
import shutil
import tracemalloc
import zipfile

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import serialization
from safetensors.numpy import save_file

from fp8debug.cli.scan import _IN_WORDS

MATRIX = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
TENSORS = {
    "fine": MATRIX,
    "big": np.float32([1, -1e5, 3]),
    "nan": np.float32([np.nan, np.inf, 2]),
    "tiny": np.array([1e-10, 1, 0], ml_dtypes.bfloat16),
    "ids": np.arange(3),
}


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


def npy(folder):
    for name, x in TENSORS.items():
        np.save(folder / f"{name}.npy", x)
    return folder


def msgpack(folder, name="model.msgpack"):
    (folder / name).write_bytes(serialization.msgpack_serialize(TENSORS | {"nothing": None}))
    return folder / name


def orbax_steps(folder):
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(step_prefix="step", step_format_fixed_length=4)
    with ocp.CheckpointManager(folder, options=options) as manager:
        manager.save(7, args=ocp.args.StandardSave(TENSORS))
    return folder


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
    "npy": npy,
    "msgpack": msgpack,
    "msgpack in a folder": lambda folder: msgpack(folder, "checkpoint_7").parent,
    "orbax step prefix": orbax_steps,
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
    assert found["version"] == 2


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
    assert "Not scanned: 1 of type int64 (first: ids)" in said


def test_the_verdict_has_words_for_every_finding_of_the_manual():
    manual = (pathlib.Path(__file__).parents[2] / "docs" / "checkpoints.md").read_text()
    manual = manual.partition("## Findings")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`\w+`.*?) \|", manual, re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(cells))) == set(_IN_WORDS)


def test_the_page_has_the_verdict_the_findings_and_one_picture(scan, tmp_path):
    path, page = one_file(tmp_path, TENSORS | {"<b>": MATRIX}), tmp_path / "scan.html"
    verdict = scan(path, "--recipes", "-o", page).splitlines()[0]
    assert verdict.startswith("Not fit for float16 (3). Scanned 5 tensors")
    for part in (verdict, "Largest finite magnitude", "1 of 3 saturate", "&lt;b&gt;"):
        assert part in page.read_text() and "<b>" not in page.read_text()
    path = one_file(tmp_path, {"fine": MATRIX})
    scan(path, "--against", path, "--json", "-o", page, status=0)
    assert "Error against the original" in page.read_text()
    scan(path, "--recipes", "mxfp8", "-o", page, status=0)
    assert "Error under each recipe" in page.read_text()


@pytest.mark.parametrize(("kind", "copies"), [("safetensors", 4), ("msgpack", 9)])
def test_one_tensor_is_in_memory_at_a_time(scan, tmp_path, kind, copies):
    x = np.ones(2**18, np.float32)
    scan(one_file(tmp_path, {"warm": x}), status=0)
    path = one_file(tmp_path, tensors := {str(i): x for i in range(24)})
    if kind == "msgpack":
        path.write_bytes(serialization.msgpack_serialize(tensors))
    tracemalloc.start()
    scan(path, status=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.nbytes <= peak < copies * x.nbytes


@pytest.mark.parametrize("write", [one_file, npz, msgpack])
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


@pytest.mark.parametrize("release", ["0.4.8", "0.6.4"])
def test_what_older_releases_of_orbax_saved(scan, tmp_path, release):
    shutil.unpack_archive(pathlib.Path(__file__).parent / f"older_orbax/{release}.zip", tmp_path)
    folders = list(tmp_path.iterdir())
    assert len(folders) == 3
    for folder in folders:
        found = {row["name"]: row["amax"] for row in scan(folder, status=0)["tensors"]}
        assert found == {"dense/kernel": 0.5, "dense/bias": 0}


def test_a_chunk_is_lost_if_orbax_stores_even_zeros(scan, tmp_path):
    folder = orbax(tmp_path, use_ocdbt=False, use_zarr3=True) / "7" / "params"
    (folder / "nan" / "c" / "0").unlink()
    assert "truncated or damaged" in scan(folder, status=2)


def test_a_missing_shard(scan, tmp_path):
    (shards(tmp_path) / "part-1.safetensors").unlink()
    assert "part-1.safetensors, which" in scan(tmp_path, status=2)


def test_foreign_files(scan, tmp_path):
    assert "holds no checkpoint" in scan(tmp_path, status=2)
    for absent in (tmp_path / "absent", "memory://bucket/model", ""):
        assert f"no checkpoint at {str(absent)!r}. Give a local" in scan(absent, status=2)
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


def test_a_msgpack_tree_with_lists_and_chunked_arrays(scan, tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 300)
    tree = {"a": {"big": MATRIX, "b": [np.float32([2]), {"c": np.float16(3)}]}, "step": 4, "e": {}}
    (path := tmp_path / "state").write_bytes(serialization.msgpack_serialize(tree))
    found = scan(path, status=0)
    assert {row["name"]: (row["shape"], row["amax"]) for row in found["tensors"]} == {
        "a/big": ([8, 64], abs(MATRIX).max()),
        "a/b/0": ([1], 2),
        "a/b/1/c": ([], 3),
    }
    assert found["skipped"] == [{"name": "step", "dtype": "int"}]


@pytest.mark.parametrize(
    ("numbers", "missing"), [([1, 2], 3), ([2, 3], 1), ([0, 2, 3], 1), ([0, 1, 2, 3], None)]
)
def test_numbered_shards_need_no_index_to_be_missed(scan, tmp_path, numbers, missing):
    for n in numbers:
        save_file({f"w{n}": MATRIX}, tmp_path / f"model-0000{n}-of-00003.safetensors")
    if missing:
        assert f"0000{missing}-of-00003.safetensors, one of 3, is" in scan(tmp_path, status=2)
    else:
        assert {row["name"] for row in scan(tmp_path, status=0)["tensors"]} == {
            f"w{n}" for n in numbers
        }


def test_subfolders_and_files_outside_the_index_are_read(scan, tmp_path):
    (tmp_path / "unet").mkdir()
    (tmp_path / "unet" / "loop").symlink_to(tmp_path)
    one_file(tmp_path / "unet", {"fine": np.float32([np.nan])})
    save_file({"extra": MATRIX}, shards(tmp_path) / "adapter.safetensors")
    (tmp_path / "README.md").write_text("A model.")
    found = scan(tmp_path)
    names = {row["name"] for row in found["tensors"]}
    assert {"unet/model.safetensors:fine", "adapter.safetensors:extra"} < names
    assert len(names) == 6 and not found["left_out"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("vae/pytorch_model.bin", "pickled"),
        ("model.gguf", "not read"),
        ("more.safetensors.part", "download has not finished"),
        ("8.orbax-checkpoint-tmp-1/x", "not finished saving"),
        ("old/manifest.ocdbt", "_METADATA"),
    ],
)
def test_what_a_folder_leaves_out_is_named_and_is_no_all_clear(scan, tmp_path, name, reason):
    one_file(tmp_path, {"fine": MATRIX})
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("content")
    found = scan(tmp_path, status=2)
    ((place, why),) = [item.values() for item in found["left_out"]]
    assert name.split("/")[0] in place and reason in why and not found["ok"]
    said = scan(tmp_path, "--recipes", status=2)
    assert "the scan is incomplete" in said and reason in said and "All fit" not in said


def test_several_steps_under_a_prefix(scan, tmp_path):
    shutil.copytree(orbax_steps(tmp_path) / "step_0007", tmp_path / "step_0010")
    assert f"Name one, such as {tmp_path / 'step_0010'}" in scan(tmp_path, status=2)


@pytest.mark.parametrize(
    ("dtype", "reason"),
    [
        (ml_dtypes.float8_e5m2, "name of its type"),
        (ml_dtypes.float8_e4m3fn, "name of its type"),
        ([("a", "f4")], "records"),
        (object, "unpickling"),
        *[(np.longdouble, "wider than float64")] * (np.dtype(np.longdouble).itemsize > 8),
    ],
)
def test_an_odd_array_is_left_out_with_the_reason(scan, tmp_path, dtype, reason):
    np.savez(tmp_path / "odd.npz", odd=np.ones(2, dtype), fine=MATRIX.astype(">f4", order="F"))
    found = scan(tmp_path / "odd.npz", status=2)
    assert found["left_out"][0]["name"] == "odd" and reason in found["left_out"][0]["reason"]
    assert [row["amax"] for row in found["tensors"]] == [abs(MATRIX).max()]


def test_a_header_that_claims_more_than_its_file_holds(scan, tmp_path):
    header = io.BytesIO()
    about = {"descr": "<f4", "fortran_order": False, "shape": (2**22, 2**22)}
    np.lib.format.write_array_header_1_0(header, about)
    (tmp_path / "huge.npy").write_bytes(header.getvalue())
    assert "needs 70,368,744,177,664 bytes, and it holds 0" in scan(tmp_path / "huge.npy", status=2)


def test_an_array_too_large_for_memory(scan, tmp_path):
    about = orbax(tmp_path, use_ocdbt=False) / "7" / "params" / "fine" / ".zarray"
    about.write_text(json.dumps(json.loads(about.read_text()) | {"shape": [2**28, 2**28]}))
    (item,) = scan(tmp_path)["left_out"]
    assert item["name"] == "fine" and "do not fit in memory" in item["reason"]


@pytest.mark.filterwarnings("ignore")  # NumPy remarks on some headers.
@pytest.mark.parametrize("write", [one_file, npz, msgpack, lambda folder: npy(folder) / "big.npy"])
def test_a_changed_byte_never_gives_a_traceback(scan, tmp_path, write):
    path, rng = write(tmp_path), np.random.default_rng(0)
    sound = path.read_bytes()
    for position in rng.integers(-130, 130, 40):
        content = bytearray(sound)
        content[position] = rng.integers(256)
        path.write_bytes(content)
        assert scan(path, status=None)
