"""Answers the controller's questions. Each topic is worked on by a thread of its own, which lasts for one answer."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from dumpd.agent.control.orders import Orders
from dumpd.agent.control.probes.flight_recorder import read_groups
from dumpd.agent.control.probes.stacks import read_front_ends, read_threads, read_threads_with_roles
from dumpd.agent.runtime import adapters, torch_distributed
from dumpd.agent.runtime.link import ControllerLink
from dumpd.agent.runtime.sites import check_model
from dumpd.agent.runtime.tags import tags_in_use
from dumpd.agent.runtime.warning_log import describe
from dumpd.agent.session.tracker import Tracker
from dumpd.core.errors import DumpdError
from dumpd.core.wording import shortened
from dumpd.protocol import topics
from dumpd.protocol.messages import (
    HEARTBEAT_SECONDS,
    RELEASE,
    SAME_RELEASE,
    Answer,
    Identity,
    Question,
    pack,
    read_settings,
)


@dataclass
class _Task:
    question: Question
    identity: Identity
    heard_at: float
    outcome: tuple[bytes, str | None] | None = None
    """The packed result, or why there is none."""
    sent_at: float | None = None


class Answers:
    """The control thread only hands over and sends, so a topic that blocks holds up neither it nor the others."""

    def __init__(
        self, model: Callable[[], nn.Module | None], tracker: Tracker, orders: Orders, wake: Callable[[], None]
    ) -> None:
        self._model = model
        self._tracker = tracker
        self._orders = orders
        self._wake = wake
        self._tasks: dict[str, _Task] = {}
        self._latest: dict[str, _Task] = {}
        """For each topic, the task that a thread has taken."""

    def take(self, questions: list[Question], identity: Identity) -> None:
        """These are all that are open, so any other is forgotten."""
        self._tasks = {each.id: self._tasks.get(each.id) or _Task(each, identity, time.time()) for each in questions}
        for task in self._tasks.values():
            if task.sent_at is not None and time.monotonic() - task.sent_at > HEARTBEAT_SECONDS:
                task.sent_at = None  # The answer was lost.

    def work(self, link: ControllerLink) -> None:
        self._latest = {topic: task for topic, task in self._latest.items() if task.outcome is None}
        for task in self._tasks.values():
            if task.outcome is None:
                if task.question.topic not in self._latest:
                    self._begin(task)
            elif task.sent_at is None:
                packed, failure = task.outcome
                answer = Answer(question=task.question.id, failure=failure, heard_at=task.heard_at, sent_at=time.time())
                if link.send(answer.encode(), packed):
                    task.sent_at = time.monotonic()

    def _begin(self, task: _Task) -> None:
        self._latest[task.question.topic] = task
        try:
            threading.Thread(target=self._answer, args=(task,), name="dumpd-answer", daemon=True).start()
        except RuntimeError as error:
            task.outcome = b"", f"It cannot start a thread ({error})."

    def _answer(self, task: _Task) -> None:
        try:
            task.outcome = self._result(task.question, task.identity), None
        except Exception as error:
            task.outcome = b"", str(error) if isinstance(error, DumpdError) else f"It failed with {describe(error)}."
        self._wake()

    def _result(self, question: Question, identity: Identity) -> bytes:
        match question.topic:
            case topics.STACKS.name:
                return pack(topics.Threads(threads=read_threads()))
            case topics.LOOK.name:
                return pack(self._look(topics.LOOK.arguments(**question.arguments)))
            case topics.REQUEST.name:
                query = topics.REQUEST.arguments(**question.arguments)
                was_seen = self._tracker.watched_requests.has_seen(
                    query.request_id, keeps_watching=query.keeps_watching
                )
                return pack(topics.RequestSeen(was_seen=was_seen))
            case topics.PREVIEW.name:
                return pack(self._preview(topics.PREVIEW.arguments(**question.arguments), identity))
        raise DumpdError(f"It runs dumpd {RELEASE}, which knows no topic {shortened(question.topic)}. {SAME_RELEASE}")

    def _look(self, depth: topics.ActivityQuery) -> topics.RankActivity:
        at, step, in_model = time.time(), self._tracker.steps.count, self._tracker.steps.is_in_step
        is_idle = adapters.ask(lambda adapter: adapter.is_idle())
        threads = read_threads_with_roles(self._tracker.paths, is_idle)
        world_rank, world_size = torch_distributed.place_in_world()
        groups, blind_spots = read_groups(depth.limit)
        return topics.RankActivity(
            at=at,
            step=step,
            in_model=in_model,
            has_work=is_idle is False,
            world_rank=world_rank,
            world_size=world_size,
            groups=groups,
            threads=threads,
            front_ends=read_front_ends(threads),
            blind_spots=blind_spots,
        )

    def _preview(self, draft: topics.PreviewQuery, identity: Identity) -> topics.PreviewMatches:
        settings, model = read_settings(draft.settings), check_model(self._model())
        plan, sites, warnings = self._orders.plan(settings, model, identity, "preview")
        matching = set(plan.selector.matching(sites, list(tags_in_use)))
        modules = [
            topics.Module(path=info.path, module_class=info.module_class, layer_id=info.layer_id, matches=matches)
            for info, matches in ((site.info, site in matching) for site in sites)
        ]
        return topics.PreviewMatches(modules=modules, warnings=warnings)
