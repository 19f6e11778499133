"""The child of `ForeignReader`. It answers each line of stdin with one on stdout, and ends when stdin closes."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from dumpd.controller.captures.descriptions import facts_of, list_tensors
from dumpd.core.errors import DumpdError, InvalidValueError
from dumpd.store.archive import check_capture


def main() -> None:
    os.nice(10)  # A sidecar shares its cores with the served model.
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        task, folder, *arguments = json.loads(line)
        try:
            answer = {"result": _result(task, Path(folder), arguments)}
        except (DumpdError, OSError) as error:
            answer = {"error": str(error), "is_invalid": isinstance(error, InvalidValueError)}
        print(json.dumps(answer), file=answers, flush=True)


def _result(task: str, folder: Path, arguments: list[Any]) -> Any:
    if task == "check":
        check_capture(folder)
        return None
    if task == "facts":
        return facts_of(folder, is_recording=False)
    return list_tensors(folder, *arguments).model_dump()


if __name__ == "__main__":
    main()
