"""Python imports this at start-up when its folder is on PYTHONPATH, as `dumpd run` arranges.

The command may start any Python, also an old one or one without dumpd.
"""

import os
import sys
from importlib.machinery import PathFinder


def _start_dumpd() -> None:
    try:
        from dumpd.engines.startup import start_if_asked
    except Exception as error:
        if PathFinder.find_spec("torch") is not None:
            sys.stderr.write(
                f"dumpd: cannot attach in {sys.executable} ({error}). Install dumpd in that Python's environment.\n"
            )
    else:
        start_if_asked()


def _run_the_programs_own() -> None:
    """It takes this module's place, as if this one had never been there."""
    here = os.path.dirname(__file__)  # noqa: PTH120, since importing pathlib would slow every process.
    sys.path[:] = [folder for folder in sys.path if os.path.normpath(folder) != here]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


# The program's own comes first, since it may be what puts dumpd or torch on the path.
try:
    _run_the_programs_own()
finally:
    _start_dumpd()
