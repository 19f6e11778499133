"""Archives, `dumpd pull` and `push`, and captures named by URL."""

import asyncio
import io
import json
import shutil
import subprocess
import tarfile

import psutil
import pytest
import torch

import dumpd
from dumpd.library.references import local_capture
from dumpd.store.archive import pack
from dumpd_client import AsyncDumpClient, ConflictError, InvalidRequestError, NotFoundError
from tests.support.captures import compared, dumped
from tests.support.models import mlp
from tests.support.processes import Controller, new_job, run_dumpd, wait_until

TOKEN = "the-token-of-both-pods"


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def tar(*members, format=tarfile.GNU_FORMAT):
    """Each member is a name, or a name with TarInfo's attributes and the content."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=format) as archive:
        for name, attributes, content in (
            member if isinstance(member, tuple) else (member, {}, b"") for member in members
        ):
            info = tarfile.TarInfo(name)
            for key, value in {"size": len(content), **attributes}.items():
                setattr(info, key, value)
            archive.addfile(info, io.BytesIO(content))
    return stream.getvalue()


def header(name, size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT)


def test_a_stable_pod_is_compared_with_a_canary_pod_and_captures_move_between_them(tmp_path, monkeypatch):
    monkeypatch.setenv("DUMPD_TOKEN", TOKEN)
    models = {"stable": mlp(), "canary": mlp()}
    models["canary"][2].bias.data += 1
    with (
        Controller(tmp_path / "stable", DUMPD_TOKEN=TOKEN) as stable,
        Controller(tmp_path / "canary", DUMPD_TOKEN=TOKEN) as canary,
    ):
        for pod, (job, model) in zip((stable, canary), models.items(), strict=True):
            pod.attach(model, job)
            pod.client.step()
            model(torch.ones(4))
        urls = f"{stable.url}/captures/stable", f"{canary.url}/captures/canary/c1"
        with local_capture(urls[0]) as baseline, local_capture(urls[1]) as target:
            report = compared(dumpd.load(baseline), dumpd.load(target))
        assert (report.verdict, report.cause.module, report.problems, baseline.exists()) == ("diverged", "2", [], False)

        with_token = urls[0].replace("://", f"://:{TOKEN}@")
        done = run_dumpd("compare", with_token, urls[1], "--output-format", "json")
        assert (done.returncode, TOKEN in done.stdout, urls[1] in done.stdout) == (1, False, True)

        assert run_dumpd("push", urls[0], canary.url).stdout.startswith("Pushed stable/c1: complete; 1 step")
        assert canary.client.compare("stable", "canary").cause.module == "2"
        pulled = run_dumpd("pull", "canary", "--url", canary.url, cwd=tmp_path)
        assert pulled.stdout.startswith("Pulled dumps/canary/c1: complete")
        assert files(tmp_path / "dumps/canary/c1") == files(canary.folder / "canary/c1")
        assert run_dumpd("push", "dumps/canary", "kept/bug", "--url", stable.url, cwd=tmp_path).returncode == 0
        assert files(stable.folder / "kept/bug") == files(canary.folder / "canary/c1")

        for command in (("pull", urls[1]), ("push", urls[0], canary.url)):
            again = run_dumpd(*command, cwd=tmp_path)
            assert (again.returncode, "never overwrites" in again.stderr) == (2, True)


def test_a_reference_that_names_no_finished_capture_says_why(controller):
    job = controller.attach(mlp())
    controller.client.enable(job=job)
    for reference, error, cause in [
        (f"{controller.url}/captures/{job}", ConflictError, "still recording"),
        (f"{controller.url}/captures/{job}/c9", NotFoundError, "No capture fits"),
        (f"{controller.url}/{job}", dumpd.DumpdError, "names no capture"),
        ("no/such/folder", dumpd.DumpdError, "is not a folder or a file, here or in .* give its URL"),
    ]:
        with pytest.raises(error, match=cause), local_capture(reference):
            pass


def test_the_async_client_moves_an_incomplete_capture_as_it_is(controller, tmp_path):
    capture, job = dumped(tmp_path, {"x": torch.rand(2**19)}, {"x": torch.ones(1)}, skip=[1]), new_job()

    async def there_and_back(back):
        async with AsyncDumpClient(controller.url) as client:
            info = await client.upload_archive(f"{job}/c1", io.BytesIO(b"".join(pack(capture.path))))
            await client.download_archive(job, back)
            return info

    assert asyncio.run(there_and_back(back := io.BytesIO())).problems == ["rank 1 of 2 wrote nothing here."]
    assert back.getvalue() == b"".join(pack(capture.path))


def test_a_download_holds_its_capture_until_the_client_leaves(controller):
    path = f"/captures/{(job := new_job())}/c1"
    dumped(controller.folder / job, {"x": torch.rand(2**23)}).path.rename(controller.folder / job / "c1")
    with controller.http.stream("GET", f"{path}/archive"):
        assert "is being read" in controller.http.delete(path).json()["detail"]
    assert wait_until(lambda: controller.http.delete(path).status_code == 200)


@pytest.mark.skipif(shutil.which("tar") is None, reason="needs tar")
def test_tar_itself_makes_and_opens_archives(controller, tmp_path):
    capture, path = dumped(tmp_path, {"x": torch.ones(2)}), f"/captures/{new_job()}/c1/archive"
    (capture.path / ".pinned").touch()
    made = subprocess.check_output(["tar", "-C", capture.path, "-cf", "-", "."])
    assert controller.http.put(path, content=made).json().items() >= {"status": "complete", "pinned": False}.items()
    (tmp_path / "out").mkdir()
    subprocess.run(["tar", "-C", tmp_path / "out", "-xf", "-"], input=controller.http.get(path).content, check=True)
    assert files(tmp_path / "out") == files(capture.path)


OUTSIDE = "not a plain file within a capture"
BAD_ARCHIVES = {
    "parent": (tar("../escaped"), 400, OUTSIDE),
    "absolute": (tar("/escaped"), 400, OUTSIDE),
    "deep": (tar("a/" * 8 + "a"), 400, OUTSIDE),
    "symlink": (tar(("a.rank0", {"type": tarfile.SYMTYPE, "linkname": ".."}, b"")), 400, OUTSIDE),
    "hard link": (tar(("a", {"type": tarfile.LNKTYPE, "linkname": "../.dumpd/state.db"}, b"")), 400, OUTSIDE),
    "pipe": (tar(("a", {"type": tarfile.FIFOTYPE}, b"")), 400, OUTSIDE),
    "twice": (tar("a", "a"), 400, "one path twice"),
    "file as folder": (tar("a", "a/b"), 400, "one path twice"),
    "no capture": (tar("a"), 400, "holds no capture"),
    "empty": (b"", 400, "not a whole, uncompressed tar"),
    "gzip": (b"\x1f\x8b" + bytes(range(256)) * 4, 400, "not a whole, uncompressed tar"),
    "huge file": (header("a", 2**60), 413, "that there is room for"),
    "huge JSON": (header("capture.json", 2**28), 413, "larger than 128"),
    "huge header": (header("a", 2**30, tarfile.XHDTYPE) + bytes(2**19), 400, "a header is too long"),
    "endless headers": (header("a", 0, tarfile.GNUTYPE_LONGNAME) * 1000, 400, "not a whole"),
    "deep JSON": (tar(("capture.json", {}, b'{"a":' + b"[" * 100_000)), 400, "does not open"),
    "newer": (tar(("capture.json", {}, b'{"format": 9}')), 400, "Upgrade dumpd"),
}


@pytest.mark.parametrize("name", BAD_ARCHIVES)
def test_a_bad_archive_is_refused_and_leaves_nothing(controller, name):
    archive, status, cause = BAD_ARCHIVES[name]
    before = set(controller.folder.iterdir())
    answer = controller.http.put(f"/captures/{new_job()}/c1/archive", content=archive)
    assert (answer.status_code, cause in answer.json()["detail"]) == (status, True), answer.text
    assert set(controller.folder.iterdir()) == before


def test_an_archive_that_was_damaged_cut_or_made_up_is_refused(controller, tmp_path):
    capture, job = dumped(tmp_path, {"x": torch.ones(1000)}), new_job()
    whole = b"".join(pack(capture.path))
    (journal,) = capture.path.rglob("journal.jsonl")
    journal.write_text(json.dumps({"type": "end", "steps": 10**15, "reason": "steps"}) + "\n")
    for archive, cause in [
        (whole.replace(b'"selected":1', b'"selected":2'), r"journal\.jsonl' failed the checksum"),
        (whole[:-4000], "not a whole"),
        (b"".join(pack(capture.path)), "far more steps"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            controller.client.upload_archive(f"{job}/c1", io.BytesIO(archive))
    assert controller.client.captures(job=job) == []


def test_an_upload_beyond_the_quota_is_refused_with_or_without_a_length(tmp_path):
    archive = b"".join(pack(dumped(tmp_path, {"x": torch.ones(2**23)}).path))
    with Controller(tmp_path / "dumps", "--quota", "1MiB") as controller:
        with pytest.raises(InvalidRequestError, match=r"more than the 1\.0 MiB that there is room for"):
            controller.client.upload_archive("job/c1", io.BytesIO(archive))
        assert controller.http.put("/captures/job/c1/archive", content=iter([archive])).status_code == 413


def test_every_file_of_sglangs_dumper_travels_whatever_its_name(controller, tmp_path):
    names, job = ["short", "long" * 40, "cache[0]", "experts/0/gate"], new_job()
    for index, name in enumerate(names):
        path = tmp_path / f"step=0___rank=0___dump_index={index}___name={name}.pt"
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"value": torch.ones(2), "meta": {"name": name}}, path)
    assert controller.client.upload_archive(f"{job}/c1", io.BytesIO(b"".join(pack(tmp_path)))).tensors == 4
    with local_capture(f"{controller.url}/captures/{job}") as folder:
        assert dumpd.load(folder).names() == names
    assert [tensor.max for tensor in controller.client.tensors(job).tensors] == [1] * 4
    with pytest.raises(InvalidRequestError, match="filter"):
        controller.client.tensors(job, filter="(")
    assert not [each for each in psutil.Process(controller.process.pid).memory_maps() if "libtorch" in each.path]

    (tmp_path / "new\nline").touch()
    with pytest.raises(dumpd.DumpdError, match="cannot hold the path"):
        list(pack(tmp_path))


@pytest.mark.parametrize("rest", [b"", b"b.rank0/", b"x" * 2048], ids=["between files", "in a header", "garbled"])
def test_a_plain_tar_that_is_cut_after_one_replica_is_refused(controller, tmp_path, rest):
    first = [(str(name), {}, content) for name, content in files(dumped(tmp_path, {"x": torch.ones(2)}).path).items()]
    whole = tar(*first, "b.rank0/manifest.json")
    answer = controller.http.put(
        f"/captures/{new_job()}/c1/archive", content=whole[: whole.index(b"b.rank0/manifest.json")] + rest
    )
    assert (answer.status_code, "not a whole" in answer.text) == (400, True), answer.text


def test_a_url_in_the_wrong_place_is_named_without_its_token(controller):
    url = controller.url.replace("://", f"://:{TOKEN}@")
    with pytest.raises(dumpd.DumpdError) as raised:
        dumpd.attach(mlp(), controller=url)
    for message in (str(raised.value), run_dumpd("ls", url).stderr):
        assert (TOKEN in message, controller.url.removeprefix("http://") in message) == (False, True)
