"""Starts child processes as forks of one that has imported torch, which saves each of them several seconds."""

import multiprocessing
import os
import runpy
import sys
import tempfile
import threading

_context = multiprocessing.get_context("forkserver")

Pipe = _context.Pipe


def fork(function, *arguments, **environment):
    """Calls `function` in a new process, which ends when this one does."""
    # Where the tests use transformers, so do their ranks. Only the first call's list counts.
    models = ["transformers.models.llama.modeling_llama"] * ("transformers" in sys.modules)
    _context.set_forkserver_preload([*models, "tests.support.preloaded"])
    process = _context.Process(target=_run, args=(function, arguments, os.environ | environment), daemon=True)
    process.start()
    return process


def _run(function, arguments, environment):
    threading.Thread(target=lambda: (multiprocessing.parent_process().join(), os._exit(0)), daemon=True).start()
    # The fork server keeps the variables of whichever test started it.
    os.environ.clear()
    os.environ.update(environment)
    function(*arguments)


def run_ranks(program, size, folder):
    """Runs a module of tests/support as the script of each rank. Its arguments are `folder` and the rank."""
    ranks = [fork(_run_script, f"tests.support.{program}", str(folder), str(rank)) for rank in range(size)]
    try:
        for rank in ranks:
            rank.join()
        assert [rank.exitcode for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
    return folder


def run_module(module, *arguments):
    """Gives the exit code and the output of `python -m MODULE`, for a program that would import transformers."""
    with tempfile.NamedTemporaryFile("r") as output:
        (process := fork(_print_to, output.name, module, *map(str, arguments))).join()
        return process.exitcode, output.read()


def _print_to(path, *command):
    os.dup2(os.open(path, os.O_WRONLY), sys.stdout.fileno())
    _run_script(*command)


def _run_script(module, *arguments):
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")
