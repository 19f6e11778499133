"""`attach`, and the control thread that it starts."""

import atexit
import contextlib
import dataclasses
import functools
import multiprocessing.util
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Mapping

from torch import nn

from dumpd.agent.control.orders import Orders
from dumpd.agent.control.probes.answers import Answers
from dumpd.agent.output.uploader import SpoolUploader
from dumpd.agent.runtime import adapters, topology
from dumpd.agent.runtime.link import ControllerLink
from dumpd.agent.runtime.sites import check_model
from dumpd.agent.runtime.warning_log import WarningLog
from dumpd.agent.sources.registry import track
from dumpd.core.environment import Environment, read_environment
from dumpd.core.errors import DumpdError
from dumpd.protocol.messages import (
    HEARTBEAT_SECONDS,
    REDIAL_SECONDS,
    Desired,
    Identity,
    ProtocolError,
    ResourceUsage,
    Status,
    decode,
)
from dumpd.protocol.names import check_agent_address, check_name

_FLUSH_SECONDS = 10.0
"""The longest that `detach`, and so the end of the process, waits for files."""

_agents: list["Agent"] = []
_attaches_per_job: Counter[str] = Counter()


def attach(
    model: nn.Module,
    *,
    job: str | None = None,
    controller: str | None = None,
    parallel: Mapping[str, tuple[int, int]] | None = None,
    auto_step: bool = True,
    compiled: bool = False,
    graphs: bool = False,
) -> "Agent":
    """Let the controller capture `model`. Call it on every rank, at the same point of the program.

    It checks its arguments and returns at once. It raises nothing later, with or without a controller.
    Attaching a model to the same job again returns the agent that it has.
    `compiled=True`, before the model is compiled, leaves operators in its graph that capture from inside it.
    `graphs=True`, before the program makes its CUDA graphs, lets a capture add copies to them.
    """
    environment = read_environment()
    job = check_name(job or environment.job, "job")
    address = check_agent_address(controller or environment.controller)
    chosen = {
        "job": job,
        "controller": address,
        "dir": environment.dir.absolute(),
        "graphs": graphs or environment.graphs,
    }
    environment = environment.model_copy(update=chosen)
    _detach([agent for agent in _agents if agent._was_found])
    for agent in _agents:
        if agent._model() is model and agent._environment == environment:
            return agent
    return Agent(check_model(model), environment, topology.check_parallel(parallel), auto_step, compiled)


def attach_found(model: nn.Module, *, only_engine_steps: bool = False) -> bool:
    """Attaches to a model that dumpd found by itself, in place of the last such one.

    Returns False if the program has called `attach`.
    """
    if not all(agent._was_found for agent in _agents):
        return False
    for agent in _agents:
        _attaches_per_job[agent._environment.job] -= 1
    agent = attach(model)
    agent._was_found, agent._tracker.only_engine_steps = True, only_engine_steps
    return True


class Agent:
    """One model's connection to the controller."""

    def __init__(
        self,
        model: nn.Module,
        environment: Environment,
        parallel: topology.Parallel | None,
        auto_step: bool,
        compiled: bool,
    ) -> None:
        self._model = weakref.ref(model)
        self._environment = environment
        self._parallel = parallel
        self._was_found = False
        self._ordinal = _attaches_per_job[environment.job]
        _attaches_per_job[environment.job] += 1
        self._tracker = track(
            model,
            auto_step=auto_step,
            offline=False,
            queue_bytes=environment.queue_bytes,
            compiled=compiled,
            graphs=environment.graphs,
        )
        self._tracker.on_late_activity = self._wake
        adapters.active()
        self._reset()
        self._start()
        _agents.append(self)

    def detach(self) -> None:
        """End any capture, wait briefly for its files, and leave the model as it was before `attach`."""
        _detach([self])

    def _reset(self) -> None:
        self._leaving = threading.Event()
        self._uploader = SpoolUploader(self._environment, self._wake)
        self._orders = Orders(self._tracker, self._environment, self._uploader)
        self._answers = Answers(self._model, self._tracker, self._orders, self._wake)
        self._link: ControllerLink | None = None
        self._thread: threading.Thread | None = None
        self._identity: Identity | None = None
        self._identified_when = (False, False)
        self._serial = 0
        self._warn = WarningLog()

    def _wake(self) -> None:
        if self._link is not None:
            self._link.wake()

    def _start(self) -> None:
        _detach_when_worker_ends(os.getpid())
        thread = threading.Thread(target=self._run, name="dumpd-control", daemon=True)
        try:
            thread.start()
            self._thread = thread
        except RuntimeError as error:
            self._warn(f"cannot start its thread ({error}), so this process cannot be captured.")

    def _run(self) -> None:
        try:
            link = self._link = ControllerLink(self._environment, is_control=True)
            self._uploader.take()
        except Exception as error:
            self._warn(f"cannot start ({error}), so this process cannot be captured.")
            return
        while not self._leaving.is_set() and self._model() is not None:
            try:
                self._serve(link)
            except Exception as error:
                self._warn(f"will retry. {error}" if isinstance(error, DumpdError) else f"will retry after {error!r}")
                with contextlib.suppress(Exception):  # The tick may be what has just failed.
                    self._orders.tick()  # Time limits must apply whatever becomes of the link.
                self._leaving.wait(HEARTBEAT_SECONDS)
        self._tracker.close("detached")
        self._orders.wait_for_files(_FLUSH_SECONDS)
        with contextlib.suppress(DumpdError):
            if self._identity is not None:
                link.send(self._status(self._identity).model_copy(update={"leaving": True}).encode())
        link.close()

    def _serve(self, link: ControllerLink) -> None:
        sent, sent_at = None, 0.0
        while not self._leaving.is_set() and self._model() is not None:
            # This is asked before the report is made. Otherwise a writer that finished in between would not be reported
            # until the next heartbeat.
            until_tick = self._orders.seconds_until_tick
            status = self._status(self._identify())
            news = (status.identity, status.serial, status.windows, status.warnings)
            is_due = news != sent or time.monotonic() - sent_at >= HEARTBEAT_SECONDS
            if is_due and link.send(status.encode()):
                sent, sent_at, is_due = news, time.monotonic(), False
            until_heartbeat = HEARTBEAT_SECONDS if is_due else sent_at + HEARTBEAT_SECONDS - time.monotonic()
            # Each message holds the controller's whole desired state, so a rank that was frozen needs only the last.
            if frames := link.receive(min(until_tick, until_heartbeat), until_writable=is_due):
                self._obey(frames[-1])
            elif link.silent_seconds > REDIAL_SECONDS:
                link.disconnect()
            if link.was_refused:
                self._warn(f"is refused by {self._environment.controller}. Give it the controller's DUMPD_TOKEN.")
            self._answers.work(link)
            self._orders.tick()

    def _obey(self, frame: bytes) -> None:
        try:
            desired = decode(Desired, frame)
        except ProtocolError as error:
            self._warn(f"ignores the controller. {error}")
            return
        if (model := self._model()) is not None and not self._leaving.is_set():
            self._orders.apply(desired, model, self._identify())
            self._answers.take(desired.questions, self._identify())
            self._serial = desired.serial

    def _status(self, identity: Identity) -> Status:
        tracker = self._tracker
        return Status(
            identity=identity,
            serial=self._serial,
            step=tracker.steps.count,
            quiet_seconds=max(0.0, tracker.steps.quiet_seconds),
            windows=self._orders.reports(),
            warnings=adapters.warnings(has_run=tracker.steps.count > 0),
            usage=ResourceUsage(
                queue_bytes=tracker.captures.budget.used,
                queue_limit_bytes=tracker.captures.budget.limit,
                spool_bytes=self._uploader.waiting_bytes,
                **dataclasses.asdict(tracker.captures.meter),
            ),
        )

    def _identify(self) -> Identity:
        """Describes this rank.

        It looks again once there is a process group and once the model has run, since `attach` may precede both.
        """
        now = (topology.in_process_group(), self._tracker.steps.count > 0)
        if self._identity is None or now > self._identified_when:
            named = self._environment.replica
            identity = topology.identify(self._model(), self._environment.job, self._parallel, named)
            replica = topology.derive_replica(identity, self._ordinal, named)
            self._identity, self._identified_when = identity.model_copy(update={"replica": replica}), now
        return self._identity


def _after_fork() -> None:
    # A child becomes an agent of its own only if it runs the model, which data loaders' workers never do.
    for agent in _agents:
        _inherited.append(agent._link)
        agent._uploader.let_go_after_fork()
        agent._reset()
        agent._tracker.on_next_step = agent._start


def _detach(agents: list[Agent]) -> None:
    """Detaches the agents together, so that the wait for files does not grow with the number of models."""
    for agent in agents:
        agent._leaving.set()
        agent._tracker.close("detached")
        agent._wake()
    deadline = time.monotonic() + _FLUSH_SECONDS + HEARTBEAT_SECONDS
    for agent in agents:
        if agent._thread is not None:
            agent._thread.join(max(0.0, deadline - time.monotonic()))
        if agent in _agents:
            _agents.remove(agent)


def _detach_all() -> None:
    _detach(list(_agents))


@functools.cache
def _detach_when_worker_ends(pid: int) -> None:
    """Registers an exit handler, once for each process.

    A worker that multiprocessing forked ends with `os._exit`, which skips atexit.
    """

    def detach_unless_threads_serve_on() -> None:
        if all(thread.daemon or thread is threading.current_thread() for thread in threading.enumerate()):
            _detach_all()

    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, detach_unless_threads_serve_on, exitpriority=0)


_inherited: list[ControllerLink | None] = []
"""The parent's sockets. Closing them in a child would disturb the parent, so they are kept and never used."""

os.register_at_fork(after_in_child=_after_fork)
atexit.register(_detach_all)
