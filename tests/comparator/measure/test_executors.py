"""Whoever measures the tensors, the report is the same."""

import contextlib
import json
import os
import shutil
import sys

import psutil
import pytest
import torch

from dumpd.comparator.judges import threshold
from dumpd.comparator.measure.executors.choice import check_scheduler
from dumpd.comparator.measure.executors.cores import allowed_cores
from dumpd.comparator.measure.executors.pool import Pool
from dumpd.comparator.model.regexes import SlowRegexError
from dumpd.core.errors import InvalidValueError
from tests.support.captures import compared, dumped
from tests.support.measuring import report_lines, zero_some_bytes
from tests.support.processes import wait_until


def workers():
    return [
        each for each in psutil.Process().children() if "dumpd.comparator.measure.executors.worker" in each.cmdline()
    ]


@contextlib.contextmanager
def busy_pool(folders, run_here):
    with contextlib.closing(Pool(cores=2)) as pool:
        pool.start([], seconds=60)

        def has_taken_most():
            run_here.clear()
            return len(report_lines(folders, pool)) > 2 * len(run_here)

        wait_until(has_taken_most)
        yield pool
    assert not workers()


def test_a_pool_gives_the_same_bytes_also_when_its_workers_are_killed(folders, run_here):
    expected = report_lines(folders)
    assert json.loads(expected[-1])["cause"]["name"] == "layers.3.sharded"
    with busy_pool(folders, run_here) as pool:
        assert report_lines(folders, pool) == expected
        doomed = workers()
        assert len(doomed) == 2

        def kill_one_after_another(fraction):
            if doomed and fraction > 0.9 - 0.3 * len(doomed):
                doomed.pop().kill()

        assert report_lines(folders, pool, kill_one_after_another) == expected
        assert not doomed


def test_a_worker_that_has_read_a_file_before_still_finds_damage(folders, run_here, tmp_path):
    copies = [shutil.copytree(folder, tmp_path / folder.name) for folder in folders]
    with busy_pool(copies, run_here) as pool:
        zero_some_bytes(file := next(copies[1].glob("*rank1/step000001*")))
        lines = report_lines(copies, pool)
    assert lines == report_lines(copies)
    assert f"{file} cannot be read" in " ".join(json.loads(lines[-1])["problems"])


def test_a_small_comparison_starts_no_worker(folders):
    with contextlib.closing(Pool(cores=8)) as pool:
        report_lines(folders, pool)
        assert not workers()


@pytest.mark.parametrize("side", [0, 1])
def test_equal_checksums_do_not_excuse_damaged_bytes(tmp_path, side):
    x = torch.randn(64, 512)
    captures = [dumped(tmp_path, {"x": x}) for _ in range(2)]
    zero_some_bytes(file := next(captures[side].path.glob("*/*.safetensors")))
    report = compared(*captures)
    assert report.verdict == "incomplete"
    assert f"{file} cannot be read: the bytes of 'x' fail their checksum" in report.gaps


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/own", {"pod/cpu.max": "200000 100000", "pod/own/cpu.max": "max 100000"}, 2),
        ("0::/not/mounted", {"cpu.max": "400000 100000"}, 4),
        (
            "4:cpu,cpuacct:/a\n3:memory:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "5", "cpu,cpuacct/cpu.cfs_period_us": "1"},
            5,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_cores_are_limited_by_affinity_and_by_cgroups(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert allowed_cores(tmp_path) == cores


def test_a_scheduler_needs_an_address_and_dask(monkeypatch):
    for address in ("", "scheduler", "inproc://x:1", "tcp://:8786"):
        with pytest.raises(InvalidValueError, match="Give a Dask scheduler's address"):
            check_scheduler(address)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InvalidValueError, match=r"pip install 'dumpd\[dask\]'"):
        check_scheduler("tcp://127.0.0.1:8786")


def test_a_comparison_ends_at_the_first_name_on_which_a_regex_is_slow(tmp_path, monkeypatch):
    names = []

    def too_slow(pattern, name):
        names.append(name)
        raise SlowRegexError(pattern, name)

    monkeypatch.setattr(threshold, "is_whole_of", too_slow)
    capture = dumped(tmp_path, {f"x{number}": torch.ones(number + 1) for number in range(9)})
    with pytest.raises(SlowRegexError):
        compared(capture, capture, diff_threshold=1.0)
    assert names == ["x0"]
