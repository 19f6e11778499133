"""The baselines of one test: where they lie, and how a capture is held against them or takes their place."""

import contextlib
import itertools
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

import dumpd
from dumpd.library.comparing import Reference, name_of
from dumpd.library.references import local_capture
from dumpd.store.archive import INCOMING_PREFIX
from dumpd.testing import assert_matches

_LONGEST_NAME = 100


def folder_name(test: str) -> str:
    """A parameter's id can be any text, and some disks ignore case. A hash keeps such tests' folders apart."""
    safe = re.sub(r"[^a-z0-9_.-]+", "_", test.lower())[:_LONGEST_NAME]
    return test if safe == test else f"{safe.rstrip('_')}-{xxhash.xxh3_64_hexdigest(ascii(test).encode())[:8]}"


class Baselines:
    """What the fixture `dumpd_baseline` gives. Each check within a test has a baseline of its own."""

    def __init__(self, path: Path, scratch: Path, *, rewrites: bool) -> None:
        self._paths = itertools.chain([path], (path.with_name(f"{path.name}+{at}") for at in itertools.count(2)))
        self._targets = (scratch / f"capture{at}" for at in itertools.count(1))
        self._rewrites = rewrites

    @contextlib.contextmanager
    def record(self, model: Any = None, *, options: Mapping[str, Any] | None = None, **settings: Any) -> Iterator[None]:
        """Capture the block as `dumpd.record` does with `settings`, and then `check` that with `options`."""
        __tracebackhide__ = True
        with dumpd.record(target := next(self._targets), model, **settings):
            yield
        self.check(target, **options or {})

    def check(self, target: Reference, **options: Any) -> None:
        """Assert that `target` matches the baseline. With `--dumpd-update`, make it the baseline."""
        __tracebackhide__ = True
        baseline = next(self._paths)
        if self._rewrites:
            with local_capture(name_of(target)) as capture:
                _replace(baseline, capture, options)
        elif baseline.exists():
            try:
                assert_matches(baseline, target, **options)
            except AssertionError as error:
                raise AssertionError(f"{error}\nIf the change is meant, run pytest with --dumpd-update.") from None
        else:
            raise AssertionError(f"There is no baseline at {baseline}. Run pytest with --dumpd-update to record it.")


def _replace(baseline: Path, capture: Path, options: Mapping[str, Any]) -> None:
    """The old baseline stays until the new one is whole, and is one that a run can match."""
    __tracebackhide__ = True
    baseline.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=INCOMING_PREFIX, dir=baseline.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        if capture.is_dir():
            shutil.copytree(capture, new, ignore=shutil.ignore_patterns(".*"))
        else:
            new.mkdir()
            shutil.copyfile(capture, new / capture.name)
        if (summary := dumpd.compare(new, capture, **options)).verdict != "match":
            raise AssertionError(f"The capture does not match its own copy, so it is no baseline.\n{summary}")
        try:
            with contextlib.suppress(FileNotFoundError):
                baseline.rename(old)
            new.rename(baseline)
        except BaseException:
            if old.exists() and new.exists():
                old.rename(baseline)
            raise
