"""Reads other tools' dumps in a child process. They need torch's loader, which the controller keeps out of its own."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from dumpd.core import errors
from dumpd_client import TensorPage

_IDLE_SECONDS = 30.0
_TASK_SECONDS = 600.0


class ForeignReader:
    """One child serves one task at a time. It stays for a while, since importing torch takes seconds."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        self._idling: threading.Timer | None = None
        self._facts = functools.lru_cache(maxsize=1024)(self._read_facts)

    def check(self, folder: Path) -> None:
        self._ask("check", folder)

    def facts(self, folder: Path) -> dict[str, Any]:
        status = folder.stat()
        return self._facts(folder, (status.st_ino, status.st_ctime_ns))

    def tensors(self, folder: Path, filter_text: str, offset: int, limit: int, max_steps: int | None) -> TensorPage:
        return TensorPage.model_validate(self._ask("tensors", folder, filter_text, offset, limit, max_steps))

    def _read_facts(self, folder: Path, version: object) -> dict[str, Any]:
        return dict(self._ask("facts", folder))

    def _ask(self, task: str, folder: Path, *arguments: object) -> Any:
        with self._lock:
            if self._idling is not None:
                self._idling.cancel()
            line = self._exchange(json.dumps([task, str(folder.absolute()), *arguments]).encode() + b"\n")
            if not line.endswith(b"\n"):
                self._end_child()
                raise errors.UnreadableError(
                    "The process that reads SGLang's dumps ended, or took too long. Check the files, and the memory."
                )
            self._idling = _timer(_IDLE_SECONDS, self._end_idle_child)
        answer = json.loads(line)
        if "error" in answer:
            raise (errors.InvalidValueError if answer["is_invalid"] else errors.UnreadableError)(answer["error"])
        return answer["result"]

    def _exchange(self, request: bytes) -> bytes:
        if self._child is None or self._child.poll() is not None:
            self._end_child()
            # Not in the user's folder, whose files would shadow modules, nor in reach of the terminal's Ctrl-C.
            self._child = subprocess.Popen(
                [sys.executable, "-m", "dumpd.controller.captures.foreign_worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=Path(__file__).parents[3],
                start_new_session=True,
                env={**os.environ, "DUMPD_TOKEN": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            )
        child = self._child
        assert child.stdin is not None
        assert child.stdout is not None
        deadline = _timer(_TASK_SECONDS, child.kill)
        try:
            child.stdin.write(request)
            child.stdin.flush()
            return bytes(child.stdout.readline())
        except BrokenPipeError:
            return b""
        finally:
            deadline.cancel()

    def _end_idle_child(self) -> None:
        with self._lock:
            if self._idling is threading.current_thread():
                self._end_child()

    def _end_child(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            with contextlib.suppress(BrokenPipeError), child:
                child.kill()


def _timer(seconds: float, action: Any) -> threading.Timer:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer
