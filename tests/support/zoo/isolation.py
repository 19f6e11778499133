"""Runs each piece of work in a process of its own, so that a crash or a hang costs only that piece."""

import multiprocessing
import time
from multiprocessing.connection import wait


def in_brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def each_apart(work, items, jobs, seconds):
    """Yields each item with `work(item)` and None, or with None and what went wrong."""
    # A fork has the parent's imports, which take longer than most of the work.
    context, waiting, running = multiprocessing.get_context("fork"), list(reversed(items)), {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                reader, writer = context.Pipe(duplex=False)
                process = context.Process(target=_answer, args=(writer, work, waiting[-1]))
                process.start()
                writer.close()
                running[reader] = waiting.pop(), process, time.monotonic() + seconds
            ready = wait(list(running), timeout=1)
            for reader, (item, process, deadline) in list(running.items()):
                if reader in ready or time.monotonic() > deadline:
                    answer = _received(reader) if reader in ready else (None, f"no answer in {seconds} s")
                    _end(process)
                    del running[reader]
                    yield item, *answer
    finally:
        for _, process, _ in running.values():
            _end(process)


def _answer(writer, work, item):
    try:
        writer.send((work(item), None))
    except Exception as error:
        writer.send((None, in_brief(error)))


def _received(reader):
    try:
        return reader.recv()
    except EOFError:
        return None, "its process died"


def _end(process):
    process.kill()
    process.join()
