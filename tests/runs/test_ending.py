"""Nothing is lost at exit or on SIGTERM, and no bucket is created. S3 is moto, on loopback."""

import pathlib
import re
import signal
import subprocess
import sys
import uuid

import numpy as np
import pytest
from runs.made import course

import fp8debug as fd
from fp8debug import testing
from fp8debug.files import stored

JOB = pathlib.Path(__file__).with_name("job.py")


@pytest.fixture(scope="module")
def s3():
    server = pytest.importorskip("moto.server", reason="pip install 'moto[server]' s3fs")
    import fsspec
    import s3fs

    server = server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    with pytest.MonkeyPatch.context() as patch:
        for name in "AWS_ENDPOINT_URL", "FSSPEC_S3_ENDPOINT_URL":
            patch.setenv(name, endpoint)
        for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
            patch.setenv(name, "dummy")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        (store := s3fs.S3FileSystem()).mkdir("experiments")
        yield store
    server.stop()


def assert_keeps_every_step(url, folder, scenario, status):
    done = subprocess.run([sys.executable, JOB, url, folder, scenario], timeout=90)
    assert done.returncode == status
    logs = (stored.locate(url) / "nvdlfw_inspect_statistics_logs").iterdir()
    te = re.findall(rb"iteration=(\d+)", b"".join(file.read_bytes() for file in logs))
    for steps in te, (folder / "metrics").read_text().split():
        assert sorted(map(int, steps)) == list(range(40))
    assert [(r.step, r.count) for r in fd.load_run(url)] == [(i, 256 * 256) for i in range(40)]


@pytest.mark.jax_internals
def test_sigterm_loses_nothing_and_still_ends_the_job(tmp_path):
    assert_keeps_every_step(f"local://{tmp_path}/run", tmp_path, "no handler", -signal.SIGTERM)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "status"),
    [
        ("exit", 0),
        ("no handler", -signal.SIGTERM),
        ("handler before", 3),
        ("handler after", 3),
        ("handler that closes", 3),
        ("handler that goes on", -signal.SIGKILL),
        ("notifier before", -signal.SIGKILL),
        ("notifier after", -signal.SIGKILL),
        ("fork", signal.SIGTERM),
    ],
)
def test_a_bucket_gets_every_step_however_the_job_ends(s3, tmp_path, scenario, status):
    assert_keeps_every_step(f"s3://experiments/{uuid.uuid4().hex}", tmp_path, scenario, status)


RECORDS = course("max", [1])
WRITERS = {
    "RunWriter": fd.RunWriter,
    "TELogWriter": fd.TELogWriter,
    "TensorBoardWriter": fd.TensorBoardWriter,
    "write_report": lambda url: fd.write_report(RECORDS, url),
    "baseline": lambda url: testing.assert_no_drift(RECORDS, url, update=True),
    "dump": lambda url: stored.write_new(stored.locate(url), b""),
    "guard": lambda url: fd.guard(lambda x: x, url)(np.ones(1)),
    "cached": lambda url: stored.write(f"simplecache::{url}", b""),
    "within a folder": lambda url: stored.write(f"dir::{url}", b""),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_a_mistyped_bucket_is_an_error_and_is_not_created(s3, name):
    with pytest.raises(FileNotFoundError, match="experimnets"):
        WRITERS[name]("s3://experimnets/new/name")
    assert s3.ls("", refresh=True) == ["experiments"]
