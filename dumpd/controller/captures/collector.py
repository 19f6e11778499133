"""Receives the files of ranks that share no folder with the controller. It keeps no state but the files."""

import contextlib
import shutil
from pathlib import Path

from dumpd.controller.captures.catalog import Catalog
from dumpd.core.errors import DumpdError
from dumpd.protocol.messages import Chunk, Receipt
from dumpd.store.format.files import file_checksum, make_folder, partial_path, private_opener, rank_folder
from dumpd.store.space import floor_reached, spare_bytes


class Collector:
    """Writes the chunks that ranks upload into their captures' folders, and verifies each file."""

    def __init__(self, catalog: Catalog, min_free_bytes: int) -> None:
        self.received_bytes = 0
        self._catalog = catalog
        self._min_free_bytes = min_free_bytes

    def receive(self, chunk: Chunk, data: bytes) -> Receipt:
        ticket = chunk.ticket
        try:
            manifest = self._catalog.manifest(ticket.job, ticket.name, ticket.token)
            if manifest is None or ticket.rank not in manifest.members.get(ticket.replica, ()):
                return Receipt(refusal="The controller has deleted it, or left this rank out.", is_final=True)
            folder = rank_folder(self._catalog.place(ticket.job, ticket.name), ticket.replica, ticket.rank)
            if any(path.is_symlink() for path in (folder, folder / chunk.file, partial_path(folder / chunk.file))):
                return Receipt(refusal=f"{folder} holds a symlink, and the controller follows none. Remove it.")
            if spare_bytes(folder.parent, self._min_free_bytes) < len(data):
                return Receipt(refusal=f"At the controller, {floor_reached(self._min_free_bytes)}.")
            make_folder(folder, exist_ok=True)
            return self._append(folder / chunk.file, chunk, data)
        except OSError as error:
            return Receipt(refusal=f"The controller cannot write {chunk.file}: {error.strerror}.")
        except DumpdError as error:
            return Receipt(refusal=str(error))

    def _append(self, path: Path, chunk: Chunk, data: bytes) -> Receipt:
        """A file gets its name only once it is whole and verified. Until then, its size says where to go on."""
        partial, finished = partial_path(path), _size(path)
        if finished is not None and finished >= chunk.size:
            return Receipt(have=chunk.size)
        if (finished or 0) < chunk.base:
            return Receipt(have=0)
        have = chunk.base + (_size(partial) or 0)
        if have == chunk.offset:
            with open(partial, "ab", opener=private_opener) as file:
                have += file.write(data)
            self.received_bytes += len(data)
        if have < chunk.size:
            return Receipt(have=have)
        if have > chunk.size or file_checksum(partial, chunk.size - chunk.base) != chunk.checksum:
            partial.unlink()
            return Receipt(refusal=f"{chunk.file} failed its checksum at the controller.")
        if chunk.base:
            # Readers pass over a journal's last line until it is whole.
            with partial.open("rb") as new, open(path, "r+b", opener=private_opener) as journal:
                journal.seek(chunk.base)
                shutil.copyfileobj(new, journal)
            partial.unlink()
        else:
            partial.replace(path)
        return Receipt(have=have)


def _size(path: Path) -> int | None:
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_size
    return None
