"""Copies captures from and to whatever fsspec reaches, such as S3.

A capture is stored as one object, its archive. An object store shows an object only once all of it has arrived, and on
any other file system it has a hidden name until then. Credentials are the file system's own concern.
"""

import contextlib
import functools
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec

from dumpd.core.errors import ConflictError, DumpdError, InvalidValueError, NotFoundError, UnreadableError
from dumpd.core.urls import shown, without_secrets
from dumpd.core.wording import first_line, listing, printable
from dumpd.store import archive
from dumpd.store.comparison_inputs import ComparisonInput
from dumpd.store.folders import is_capture
from dumpd.store.format.files import make_folder
from dumpd.store.space import spare_bytes

_CHECK_THE_SCHEME = "Check its scheme, and install fsspec's package for it. For S3: pip install 'dumpd[s3]'"
_CHECK_THE_ACCESS = "Check the URL, and the endpoint and the credentials that your environment gives for it."


class _Place:
    """A path on the file system that a URL names."""

    def __init__(self, url: str) -> None:
        self._url, self.shown = url, shown(url).rstrip("/")
        with self.reaching():
            try:
                # A cached instance would keep the credentials and the listings of an earlier call.
                self.files, path = fsspec.core.url_to_fs(url, skip_instance_cache=True)
            except (ImportError, ValueError) as error:
                raise self._failure(error, _CHECK_THE_SCHEME) from None
        self.path: str = path.rstrip("/")

    @property
    def name(self) -> str:
        return self.shown.rpartition("/")[2]

    def enter(self, name: str) -> None:
        self.path, self.shown = f"{self.path}/{name}", f"{self.shown}/{name}"

    def kind(self) -> str | None:
        """`file`, `directory`, or None if nothing is there."""
        with self.reaching(), contextlib.suppress(FileNotFoundError):
            self.files.invalidate_cache()
            return str(self.files.info(self.path)["type"])
        return None

    @contextlib.contextmanager
    def reaching(self) -> Iterator[None]:
        """Each file system has errors of its own, which may quote the URL."""
        try:
            yield
        except DumpdError:
            raise
        except Exception as error:
            raise self._failure(error, _CHECK_THE_ACCESS) from None

    def _failure(self, error: Exception, remedy: str) -> UnreadableError:
        reason = first_line(Exception(without_secrets(str(error) or type(error).__name__, self._url)))
        return UnreadableError(f"Cannot use {self.shown}: {printable(reason)}. {remedy}")


def upload(capture: Path, url: str) -> str:
    """Returns where it is now. A URL that ends with a slash is a prefix, under which the capture keeps its name."""
    place = _Place(url)
    if shown(url).endswith("/"):
        place.enter(capture.resolve().name)
    _refuse_existing(place)
    with place.reaching():
        # An object store has no root and no folders, and would make a bucket of a mistyped name.
        if place.files.root_marker:
            # fsspec's own commit copies from TMPDIR, and can be cut short under the final name.
            place.files.makedirs(parent := place.path.rpartition("/")[0], exist_ok=True)
            file = place.files.open(hidden := f"{parent}/{archive.INCOMING_PREFIX}{uuid.uuid4().hex}", "wb")
            commit = functools.partial(place.files.mv, hidden, place.path)
            discard = functools.partial(place.files.rm, hidden)
        else:
            file = place.files.open(place.path, "wb", autocommit=False)
            commit, discard = file.commit, file.discard
        try:
            with file:
                for block in archive.pack(capture):
                    file.write(block)
            _refuse_existing(place)
            commit()
        except BaseException:
            with contextlib.suppress(Exception):
                discard()
            raise
    return place.shown


def download(url: str, root: Path, folder: Path | None = None) -> ComparisonInput:
    """Into `folder`, or else under `root`, by the last two parts of its URL. A prefix stands for its newest archive."""
    place = _Place(url)
    if (kind := place.kind()) is None:
        raise NotFoundError(f"There is nothing at {place.shown}. Check the URL, or put a capture there: dumpd push.")
    with place.reaching():
        sizes = _sizes_under(place) if kind == "directory" else {}
        # A file of arrays that was pushed keeps its name, so a prefix can look like a capture's folder.
        is_a_copy = _is_a_capture(sizes) and not _holds_an_archive(place, f"{place.path}/{min(sizes)}")
        if is_newest := kind == "directory" and not is_a_copy:
            place.enter(_newest_archive(place, sizes))
        is_archive = is_newest or (kind != "directory" and _holds_an_archive(place, place.path))
    job = place.shown.rpartition("/")[0].rpartition("/")[2]
    folder = folder or root.joinpath(*filter(lambda part: archive.is_plain_path([part]), (job, place.name)))
    archive.refuse_existing(folder)
    make_folder(folder.parent, parents=True, exist_ok=True)
    if is_archive:
        _unpack(place, folder)
    else:
        _copy(place, sizes, folder)
    return ComparisonInput(folder, place.shown, job, place.shown, is_newest_upload=is_newest)


def _refuse_existing(place: _Place) -> None:
    if place.kind():
        raise ConflictError(
            f"{place.shown} exists, and dumpd never overwrites a capture. "
            "Give each capture a name of its own under one prefix, such as its date."
        )


def _sizes_under(place: _Place) -> dict[str, int]:
    found: dict[str, Any] = place.files.find(place.path, detail=True)
    sizes = {path.removeprefix(f"{place.path}/"): info["size"] for path, info in found.items()}
    return {name: size for name, size in sizes.items() if archive.is_plain_path(name.split("/"))}


def _is_a_capture(sizes: dict[str, int]) -> bool:
    """Whether another tool has copied a capture's folder there. Formats go by names, so empty files show it."""
    with tempfile.TemporaryDirectory(prefix="dumpd-") as scratch:
        for name in sizes:
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).touch()
        return is_capture(Path(scratch))


def _newest_archive(place: _Place, sizes: dict[str, int]) -> str:
    names = sorted((place.files.modified(f"{place.path}/{name}"), name) for name in sizes if "/" not in name)
    if newest := next((name for _, name in reversed(names) if _holds_an_archive(place, f"{place.path}/{name}")), None):
        return str(newest)
    inside = listing(dict.fromkeys(printable(name.partition("/")[0]) for name in sizes)) or "nothing"
    raise NotFoundError(f"{place.shown} is no capture, and holds none that was pushed. It holds: {inside}.")


def _holds_an_archive(place: _Place, path: str) -> bool:
    is_long_enough = place.files.size(path) >= archive.START_BYTES
    return is_long_enough and archive.is_start_of_archive(place.files.cat_file(path, start=0, end=archive.START_BYTES))


def _unpack(place: _Place, folder: Path) -> None:
    def read(file: Any, size: int) -> bytes:
        with place.reaching():
            return bytes(file.read(size))

    with place.reaching(), place.files.open(place.path, "rb") as file:
        try:
            archive.unpack(functools.partial(read, file), folder, spare_bytes(folder.parent, 0), folder.parent)
        except InvalidValueError as error:
            raise UnreadableError(f"{place.shown} cannot be read. {error}") from None


def _copy(place: _Place, sizes: dict[str, int], folder: Path) -> None:
    """Copies the files under a prefix, or else the one object, such as a `.npz` file."""
    with place.reaching():
        size = sum(sizes.values()) if sizes else place.files.size(place.path)
    if size > (room := spare_bytes(folder.parent, 0)):
        raise archive.too_large(room)
    sources = {name: f"{place.path}/{name}" for name in sizes} or {place.name: place.path}
    if not _is_a_capture(dict.fromkeys(sources, 0)):
        raise NotFoundError(f"{place.shown} is no capture. Give one that was pushed, or a .npz or .safetensors file.")
    with tempfile.TemporaryDirectory(prefix=archive.INCOMING_PREFIX, dir=folder.parent) as scratch:
        for name, source in sources.items():
            make_folder((file := Path(scratch, "capture", name)).parent, parents=True, exist_ok=True)
            with place.reaching():
                place.files.get_file(source, str(file))
        archive.publish(Path(scratch, "capture"), folder)
