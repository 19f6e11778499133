"""The worker process of `CaptureReading`. It answers each request with a result or an error."""

from pathlib import Path
from typing import Any

from dumpd.controller.captures.descriptions import facts_of, list_tensors
from dumpd.controller.workers import reply, requests
from dumpd.core.errors import DumpdError, InvalidValueError
from dumpd.store.archive import check_capture


def main() -> None:
    for request in requests():
        try:
            reply(result=_result(request["task"], Path(request["folder"]), request["arguments"]))
        except (DumpdError, OSError) as error:
            reply(error=str(error), is_invalid=isinstance(error, InvalidValueError))


def _result(task: str, folder: Path, arguments: list[Any]) -> Any:
    if task == "check":
        check_capture(folder)
        return None
    if task == "facts":
        return facts_of(folder, is_recording=False)
    return list_tensors(folder, *arguments).model_dump()


if __name__ == "__main__":
    main()
