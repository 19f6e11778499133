"""Finds the serving loop that hands its steps to a pool or to a task, and so is on no step's own stack."""

import dis
import re
from types import CodeType

from dumpd.agent.control.probes.event_loops import EVENT_LOOP, in_words
from dumpd.agent.runtime.bytecode import loops_around, names_on_line
from dumpd.agent.session.step_paths import Path

MACHINERY = re.compile(r"/python3\.\d+/(?!(site|dist)-packages/)|/torch/|/dumpd/agent/")
LIBRARY = re.compile(r"/python3\.\d+/|/(site|dist)-packages/")

_POOL = re.compile(r"/concurrent/futures/thread\.py:run$")
_HANDING_OVER = ("submit", "to_thread", "run_in_executor", "create_task", "ensure_future", "wait_for", "gather")


def handed_over(step: Path) -> Path | None:
    """The part of the way to a step that a pool or an event loop was given to run."""
    runners = (at for at, each in enumerate(step) if _POOL.search(call := in_words([each])) or EVENT_LOOP.search(call))
    return None if (at := max(runners, default=None)) is None else step[at + 1 :]


def way_from(stack: Path, work: Path) -> Path | None:
    """The way from this stack's loop to the step, as if it made the call itself. None if it hands over no such work."""
    own = [at for at, (code, _) in enumerate(stack) if not MACHINERY.search(code.co_filename)]
    entry = next((code for code, _ in work if not MACHINERY.search(code.co_filename)), None)
    for at in reversed(own):
        code, now = stack[at]
        for offset in _hand_offs(code, entry):
            callers = (each for each in stack[:at] if not LIBRARY.search(each[0].co_filename))
            is_in_its_loop = loops_around(code, offset).keys() & loops_around(code, now).keys()
            if is_in_its_loop or any(loops_around(*each) for each in callers):  # Otherwise it was a warm-up.
                return [*stack[:at], (code, offset), *work]
    return None


def _hand_offs(code: CodeType, entry: CodeType | None) -> list[int]:
    """Where it names the function that was handed over. Without one, the model itself was."""
    if not any(name in code.co_names for name in _HANDING_OVER):
        return []
    loads = [each for each in dis.get_instructions(code) if "LOAD_" in each.opname]
    if entry is not None:
        return [each.offset for each in loads if each.argval is entry or each.argval == entry.co_name]
    calls = (each.offset for each in loads if each.argval in _HANDING_OVER)
    return [at for at in calls if any("model" in name for name in names_on_line(code, at, with_variables=True))]
