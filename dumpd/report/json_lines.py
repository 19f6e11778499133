"""Records as strict JSON: a number that is not finite becomes null."""

import msgspec

from dumpd.comparator.model.records import Record


def json_line(record: Record) -> bytes:
    return msgspec.json.encode(record) + b"\n"
