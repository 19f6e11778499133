"""Captures by fsspec URL, on a real S3 server and on a local folder."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest
import safetensors.numpy
import torch

import dumpd
from dumpd.cli.transfer import pull, push
from dumpd.core.urls import shown, without_secrets
from dumpd.library import object_storage
from dumpd.store import archive
from tests.support.captures import dumped, recorded
from tests.support.models import mlp
from tests.support.processes import run_dumpd, wait_until

KEY, SECRET = "the-access-key", "the/secret+of9the0bucket"
LISTENERS = [f"{server}.port{kind}" for server in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def free_ports(count):
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """SeaweedFS, with an environment that leads to it and to no other account."""
    if shutil.which("weed") is None:
        pytest.skip("needs SeaweedFS, which `make test-storage` installs")
    folder, ports = tmp_path_factory.mktemp("s3"), dict(zip(LISTENERS, free_ports(len(LISTENERS)), strict=True))
    user = {"name": "ci", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    flags = {**ports, "dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3": "true", "s3.port.iceberg": 0}
    flags |= {"s3.config": folder / "users.json", "master.telemetry": "false", "master.electionTimeout": "200ms"}
    flags |= {"master.volumeSizeLimitMB": 256, "volume.max": 64, "volume.minFreeSpace": "1MiB"}
    flags |= {f"{server}.localSocket": folder / f"{server}.sock" for server in ("filer", "s3")}
    with (folder / "log").open("w") as log, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        server = subprocess.Popen(
            ["weed", f"-logdir={folder}", "server", *(f"-{flag}={value}" for flag, value in flags.items())],
            cwd=folder,
            stderr=log,
        )
        for name, value in {
            "ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "ACCESS_KEY_ID": KEY,
            "SECRET_ACCESS_KEY": SECRET,
            "EC2_METADATA_DISABLED": "true",
            "CONFIG_FILE": os.devnull,
            "SHARED_CREDENTIALS_FILE": os.devnull,
        }.items():
            patch.setenv(f"AWS_{name}", value)

        def is_listening():
            assert server.poll() is None, (folder / "log").read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

        try:
            wait_until(is_listening)
            fsspec.filesystem("s3", skip_instance_cache=True).mkdir("bucket")
            yield "s3://bucket"
        finally:
            server.kill()
            server.wait()
            for listener, port in ports.items():  # No flag moves these sockets.
                Path(f"/tmp/seaweedfs-{listener.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


@pytest.fixture(params=[pytest.param("s3", marks=pytest.mark.storage), "file"])
def prefix(request, tmp_path):
    root = request.getfixturevalue("s3") if request.param == "s3" else f"file://{tmp_path}/bucket"
    return f"{root}/{uuid.uuid4().hex}/nightly"


def files_of(url):
    return fsspec.core.url_to_fs(url, skip_instance_cache=True)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_nightly_job_compares_with_last_nights(prefix, tmp_path, capsys, monkeypatch):
    models = [mlp(), mlp(), mlp()]
    models[2][2].bias.data += 1
    monday, tuesday, tonight = (recorded(tmp_path, model, torch.ones(4)).path for model in models)
    push(str(monday), f"{prefix}/day1")
    assert capsys.readouterr().out.startswith(f"Pushed {prefix}/day1: complete; 1 step")
    assert dumpd.compare(prefix, tuesday).verdict == "match"
    object_storage.upload(tuesday, f"{prefix}/day2")
    files, path = files_of(prefix)
    files.pipe_file(f"{path}/report.html", b"<html>")

    summary = dumpd.compare(prefix, tonight)
    assert (summary.verdict, f"{prefix}/day2" in "".join(str(summary).split())) == ("diverged", True)
    for target in (tuesday, f"{prefix}/day2"):
        with pytest.raises(dumpd.DumpdError, match="nothing could differ"):
            dumpd.compare(prefix, target)
    for taken in (f"{prefix}/day1", prefix):
        with pytest.raises(dumpd.DumpdError, match="never overwrites"):
            object_storage.upload(tonight, taken)

    monkeypatch.chdir(tmp_path)
    pull(f"{prefix}/day1")
    assert capsys.readouterr().out.startswith("Pulled dumps/nightly/day1: complete")
    assert contents(tmp_path / "dumps/nightly/day1") == contents(monday)
    with dumpd.load(f"{prefix}/day1") as capture:
        assert torch.equal(capture.tensor("output"), models[0](torch.ones(4)))
    assert not capture.path.exists()


def test_what_other_tools_copied_there_is_read_too(prefix, tmp_path):
    capture, (files, path) = dumped(tmp_path, {"x": torch.arange(4.0)}), files_of(prefix)
    np.savez(tmp_path / "port.npz", x=np.arange(4, dtype=np.float32))
    files.put(str(capture.path), f"{path}/synced", recursive=True)
    files.put_file(str(tmp_path / "port.npz"), f"{path}/port.npz")
    assert dumpd.compare(f"{prefix}/synced", f"{prefix}/port.npz").verdict == "match"
    assert object_storage.upload(tmp_path / "port.npz", f"{prefix}/pushed/") == f"{prefix}/pushed/port.npz"
    assert dumpd.compare(capture, f"{prefix}/pushed/port.npz").verdict == "match"
    safetensors.numpy.save_file({"x": np.arange(4, dtype=np.float32)}, tmp_path / "port.safetensors")
    object_storage.upload(tmp_path / "port.safetensors", f"{prefix}/first/")
    assert dumpd.compare(f"{prefix}/first", capture).verdict == "match"
    files.pipe_file(f"{path}/notes.txt", b"")
    for name, message in [("/notes.txt", "is no capture"), ("/absent", "nothing at"), ("", "It holds: ")]:
        with pytest.raises(dumpd.DumpdError, match=message):
            dumpd.load(prefix + name)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_upload_leaves_no_capture_and_can_be_repeated(prefix, tmp_path, how):
    """The capture is larger than a part of S3's uploads, so some of it has arrived."""
    capture = dumped(tmp_path, {"x": torch.zeros(2**21 if prefix.startswith("s3") else 8)})
    code = f"""
import fsspec, signal, sys
from pathlib import Path
from dumpd.library import object_storage
from dumpd.store import archive

def cut_short(capture, pack=archive.pack):
    yield from list(pack(capture))[:-4]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.raise_signal({int(how)})

archive.pack = cut_short
fsspec.config.conf["s3"] = {{"default_block_size": 5 * 2**20}}
object_storage.upload(Path(sys.argv[1]), sys.argv[2])
"""
    command = [sys.executable, "-c", code, capture.path, f"{prefix}/day1"]
    assert subprocess.run(command, capture_output=True).returncode == -how
    files, path = files_of(prefix)
    if prefix.startswith("s3"):
        parts = [each for each in files.list_multipart_uploads("bucket") if path.endswith(each["Key"][:-5])]
    else:  # It lies beside its place, since a move from another disk could itself be cut short.
        parts = list(Path(path).glob(".incoming-*"))
    assert len(parts) == (how == signal.SIGKILL)
    for url in (prefix, f"{prefix}/day1"):
        with pytest.raises(dumpd.DumpdError, match=r"nothing at|It holds: nothing"):
            dumpd.load(url)
    object_storage.upload(dumped(tmp_path, {"x": torch.ones(2)}).path, f"{prefix}/day1")
    assert dumpd.load(prefix).status == "complete"


def test_a_damaged_object_is_named_and_leaves_nothing_behind(prefix, tmp_path, monkeypatch):
    whole = b"".join(archive.pack(dumped(tmp_path, {"x": torch.ones(4096)}).path))
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    with fsspec.open(f"{prefix}/cut", "wb") as cut, fsspec.open(f"{prefix}/flipped", "wb") as flipped:
        cut.write(whole[: len(whole) // 2])
        flipped.write(whole[:12000] + b"?" + whole[12001:])
    for name in ("cut", "flipped"):
        with pytest.raises(dumpd.DumpdError, match=f"^{prefix}/{name} cannot be read"):
            dumpd.load(f"{prefix}/{name}")
    assert list(scratch.iterdir()) == []


@pytest.mark.storage
def test_no_credential_is_printed_or_stored(s3, tmp_path):
    capture = dumped(tmp_path, {"x": torch.ones(2)}).path
    runs = [
        run_dumpd("push", capture, f"{s3}/secrets/c1"),
        run_dumpd("compare", f"{s3}/secrets/c1", capture, "--json", "--html", tmp_path / "report.html"),
        run_dumpd("pull", f"{s3}/secrets/c1", tmp_path / "pulled"),
        run_dumpd("pull", f"{s3}/secrets/c1", cwd=tmp_path, AWS_SECRET_ACCESS_KEY=f"{SECRET}x"),
        run_dumpd("push", capture, f"s3://{KEY}:{SECRET}@bucket/secrets/c2"),
    ]
    assert [each.returncode for each in runs] == [0, 0, 0, 2, 2]
    assert all(each.stderr.startswith("dumpd: Cannot use s3://") for each in runs[3:]), [it.stderr for it in runs]
    assert f"{s3}/secrets/c1" in runs[1].stdout
    files, path = files_of(f"{s3}/secrets/c1")
    written = repr([files.cat_file(path), contents(tmp_path), [(each.stdout, each.stderr) for each in runs]])
    assert [secret for secret in (KEY, SECRET[4:]) if secret in written] == []


@pytest.mark.parametrize(
    ("url", "public", "secret"),
    [
        ("sftp://me:hunter2@host/dumps", "sftp://host/dumps", "hunter2"),
        ("simplecache::s3://key:a/b%2Bc9@bucket/x", "simplecache::s3://bucket/x", "b+c9"),
        ("abfs://dumps@account/x?sig=a1b2", "abfs://dumps@account/x", "a1b2"),
    ],
)
def test_a_urls_secrets_are_left_out_of_messages(url, public, secret):
    assert (shown(url), without_secrets(f"Bad '{secret}'", url)) == (public, "Bad '***'")


def test_a_lone_file_that_the_disk_has_no_room_for_is_not_fetched(tmp_path, monkeypatch):
    np.savez(tmp_path / "port.npz", x=np.zeros(1000))
    monkeypatch.setattr(object_storage, "spare_bytes", lambda *_: 100)
    with pytest.raises(dumpd.DumpdError) as refusal:
        object_storage.download(f"file://{tmp_path}/port.npz", tmp_path, tmp_path / "copy")
    assert (str(refusal.value), (tmp_path / "copy").exists()) == (str(archive.too_large(100)), False)


def test_a_url_never_becomes_a_folder_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(dumpd.DumpdError, match="dumpd push"), dumpd.record("memory://bucket/c1"):
        pass
    assert "use push" in run_dumpd("pull", "memory://bucket/a", "memory://bucket/b", cwd=tmp_path).stderr
    with pytest.raises(dumpd.DumpdError, match=r"Protocol not known.*Check its scheme"):
        dumpd.load("s33://bucket/c1")
    assert list(tmp_path.iterdir()) == []
