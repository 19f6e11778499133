"""The base class of the adapters, which hide each engine's particulars. It imports torch only once there is a model."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from dumpd.agent.runtime import adapters
from dumpd.agent.runtime.engine_modules import HiddenResidual, OpaqueOperator, Product
from dumpd.agent.runtime.packing import EngineStep
from dumpd.core.imports import when_imported
from dumpd.engines.opt_in import is_asked_for

if TYPE_CHECKING:
    from torch import nn

    from dumpd.agent.session.tracker import Tracker

Hook = Generator[Mapping[str, Any] | None, Any, Any]
"""A generator that runs up to its `yield` before the call, and may yield keyword arguments to set.

It is then sent the call's result, and may return another.
"""


class Adapter:
    """Tells dumpd about one engine's models, steps and requests. No error of an adapter reaches its engine.

    Override the methods from `install` to `is_idle`, and call the others.
    """

    names_requests = False
    bookkeeping: Collection[str] = ()
    """The same as a step's `bookkeeping`, for the passes that the engine captures into CUDA graphs."""
    attaches_itself = False
    """Whether it says which model to attach to.

    If dumpd then finds the engine's model by searching, the adapter does not fit this version of the engine.
    """

    def __init__(self, package: str) -> None:
        self.package = package
        self.fits = True
        self._continued = contextlib.ExitStack()

    def install(self) -> None:
        """Is called once, when the engine's package has been imported. Its submodules may not have been."""

    def parallel(self, model: "nn.Module | None") -> Mapping[str, tuple[int, int]] | None:
        """Gives this rank's index and the size along each axis, if the engine has set them up."""
        return None

    def part_of_world(self) -> str | None:
        """Names this rank's replica, where one process group holds several replicas that step independently."""
        return None

    def layer_number(self, layer: "nn.Module") -> int | None:
        """Gives a layer's index in the whole model, from 0, where each pipeline stage numbers its own layers."""
        return None

    def is_compiled(self, module: "nn.Module") -> bool | None:
        """Returns True for a module that the engine compiles in a way of its own."""
        return None

    def product_of(self, module: "nn.Module") -> Product | None:
        """Describes a linear of the engine's own, so that its values can be named in compiled code."""
        return None

    def operator_of(self, module: "nn.Module") -> OpaqueOperator | None:
        """Describes a module whose work compiled code leaves to one of the engine's operators."""
        return None

    def residual_of(self, module: "nn.Module") -> HiddenResidual | None:
        """Describes a layer whose residual stream is neither among its arguments nor in its result."""
        return None

    def calls_forward_of(self, module: "nn.Module") -> bool | None:
        """Returns True for a module whose `forward` the engine may call directly, which no hook would see."""
        return None

    def is_idle(self) -> bool | None:
        """Whether the engine has no request in hand, where its stack cannot show that. Another thread asks this."""
        return None

    def after_import(self, module_name: str, prepare: Callable[[ModuleType], None]) -> None:
        def guarded_prepare(module: ModuleType) -> None:
            with self.guarded():
                prepare(module)

        when_imported(module_name, guarded_prepare)

    def wrap(self, owner: Any, name: str, hook: Callable[..., Hook]) -> None:
        """Runs `hook`, a generator that takes the call's arguments, around each call of `owner`'s function."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            running = None
            with self.guarded():
                if self.fits and (changes := next(running := hook(*args, **kwargs), None)):
                    inspect.signature(original).bind(*args, **kwargs | dict(changes))
                    kwargs.update(changes)
            if running is None:
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
                with self.guarded():
                    try:
                        running.send(result)
                    except StopIteration as stop:
                        return result if stop.value is None else stop.value
                return result
            finally:
                with self.guarded():
                    running.close()

        setattr(owner, name, wrapper)

    def expect_model(self) -> None:
        """Ends the search for a model in this process, since `attach` will name it."""
        if is_asked_for():
            from dumpd.engines import discovery

            discovery.stop_searching()

    def attach(self, model: "nn.Module") -> None:
        """Attaches to the model, if dumpd is asked for.

        From then on only `step` begins a step, and other calls of the model are warm-ups.
        """
        if is_asked_for():
            from dumpd.engines import discovery

            discovery.stop_searching()
            adapters.served[self.package] = model
            discovery.attach(model, only_engine_steps=True)

    @contextlib.contextmanager
    def step(self, model: "nn.Module", described: EngineStep) -> Iterator[bool]:
        """Wraps one forward pass. It gives whether the engine must run that pass without compiled code or graphs."""
        entered = [tracker for tracker in _trackers_of(model) if tracker.enter_pass(described)]
        try:
            yield any(tracker.eager.is_on for tracker in entered)
        finally:
            for tracker in entered:
                tracker.leave_pass()

    def continue_step(self, model: "nn.Module") -> None:
        """Inside `step`, says that the step goes on in a later call of the engine, until `end_step`."""
        for tracker in _trackers_of(model):
            self._continued.enter_context(tracker.keep_step_open())

    def end_step(self) -> None:
        """Ends the step that `continue_step` has kept open, if there is one."""
        self._continued.close()

    def note_tokens(self, model: "nn.Module") -> None:
        """Inside `step`, stores the tokens of a graph that ran in the root's place, on the current CUDA stream.

        The step's end does so too, which is out of order if the engine has left the model's stream by then.
        """
        for tracker in _trackers_of(model):
            if tracker.thread.is_in_pass and (captured := tracker.thread.captured) is not None:
                tracker.captures.note_tokens(captured)

    def note_problem(self, model: "nn.Module", problem: str) -> None:
        """Inside `step`, says why a capture of the step lacks something. It makes the capture incomplete."""
        for tracker in _trackers_of(model):
            if (captured := tracker.thread.captured) is not None:
                captured.step.note_problem(problem)

    @contextlib.contextmanager
    def warm_up(self, model: "nn.Module") -> Iterator[None]:
        """Wraps forward passes that are not steps."""
        with contextlib.ExitStack() as muted:
            for tracker in _trackers_of(model):
                muted.enter_context(tracker.warm_up())
            yield

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.give_up(f"{type(error).__name__}: {error}"[:200])

    def give_up(self, reason: str) -> None:
        if not self.fits:
            return
        self.fits = False
        self.end_step()
        version = getattr(sys.modules.get(self.package), "__version__", "")
        adapters.notify(
            f"dumpd's adapter does not fit {f'{self.package} {version}'.strip()} ({reason}). Capture is plain: it "
            "knows no requests, and takes warm-ups and padding for real. The docs list the versions that fit."
        )
        if (trackers := sys.modules.get("dumpd.agent.session.tracker")) is not None:
            for tracker in trackers.trackers:
                tracker.only_engine_steps = False
        if (discovery := sys.modules.get("dumpd.engines.discovery")) is not None and self.attaches_itself:
            discovery.resume()


if TYPE_CHECKING:
    _implements: type[adapters.EngineAdapter] = Adapter


def _trackers_of(model: "nn.Module") -> list["Tracker"]:
    from dumpd.agent.session.tracker import trackers_of

    return trackers_of(model)
