"""The questions that ranks have yet to answer. Each goes out with every Desired until then, so none is lost."""

import contextlib
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic

from dumpd.controller.ranks.roster import Rank
from dumpd.protocol.messages import HEARTBEAT_SECONDS, Answer, ProtocolError, Question, Result, unpack
from dumpd.protocol.topics import Arguments, Topic

_MAX_IN_ONE_MESSAGE = 8
_MISSED_HEARTBEATS = 3


@dataclass(frozen=True)
class Reply(Generic[Result]):
    """One rank's answer to a question, or why there is none."""

    rank: Rank
    result: Result | None = None
    fault: str | None = None
    """Why there is no result, as a sentence about the rank."""
    is_silent: bool = False
    clock_ahead: tuple[float, float] = (0.0, 0.0)
    """The least and the most by which the rank's wall clock is ahead of the controller's."""


class Inquiry(Generic[Result]):
    """One question to several ranks."""

    def __init__(self, ranks: list[Rank], question: Question, kind: type[Result]) -> None:
        self.question = question
        self.awaited = {rank.boot_id for rank in ranks}
        self._ranks = ranks
        self._kind = kind
        self._asked_at = time.time()
        self._answers: dict[str, tuple[Answer, bytes, float]] = {}

    def hear(self, boot_id: str, answer: Answer, packed: bytes) -> None:
        if boot_id in self.awaited:
            self.awaited.remove(boot_id)
            self._answers[boot_id] = answer, packed, time.time()

    def is_over(self) -> bool:
        return not any(rank.alive and rank.boot_id in self.awaited for rank in self._ranks)

    def replies(self) -> list[Reply[Result]]:
        return [self._reply(rank) for rank in self._ranks]

    def _reply(self, rank: Rank) -> Reply[Result]:
        if rank.boot_id not in self._answers:
            return Reply(rank, fault=explain_silence(rank), is_silent=True)
        answer, packed, received_at = self._answers[rank.boot_id]
        if answer.failure is not None:
            return Reply(rank, fault=answer.failure)
        try:
            clock_ahead = (answer.sent_at - received_at, answer.heard_at - self._asked_at)
            return Reply(rank, unpack(self._kind, packed), clock_ahead=clock_ahead)
        except ProtocolError as error:
            return Reply(rank, fault=str(error))


class Questions:
    """Holds the open questions, and hands each answer to its inquiry."""

    def __init__(self) -> None:
        self._open: dict[str, Inquiry[Any]] = {}

    @contextlib.contextmanager
    def posed(
        self, ranks: list[Rank], topic: Topic[Arguments, Result], arguments: Arguments
    ) -> Iterator[Inquiry[Result]]:
        question = Question(id=uuid.uuid4().hex, topic=topic.name, arguments=arguments.model_dump())
        inquiry = self._open[question.id] = Inquiry(ranks, question, topic.result)
        try:
            yield inquiry
        finally:
            del self._open[question.id]

    def open_for(self, rank: Rank) -> list[Question]:
        """The questions to send this rank: the oldest few of each topic, so that a blocked topic hides no other."""
        by_topic: dict[str, list[Question]] = {}
        for inquiry in self._open.values():
            if rank.boot_id in inquiry.awaited:
                by_topic.setdefault(inquiry.question.topic, []).append(inquiry.question)
        return [question for questions in by_topic.values() for question in questions[:_MAX_IN_ONE_MESSAGE]]

    def hear(self, boot_id: str, answer: Answer, packed: bytes) -> None:
        if (inquiry := self._open.get(answer.question)) is not None:
            inquiry.hear(boot_id, answer, packed)


def explain_silence(rank: Rank) -> str:
    silence, process = time.monotonic() - rank.heard_at, f"Process {rank.identity.pid} on {rank.identity.host}"
    if rank.status.leaving:
        return f"{process} exited or detached {silence:.0f} s ago, at step {rank.status.step}."
    if not rank.connected:
        return f"{process} was last heard {silence:.0f} s ago, and its connection has closed. See its log."
    if rank.silent or silence > _MISSED_HEARTBEATS * HEARTBEAT_SECONDS:
        return f"{process} has been silent for {silence:.0f} s: it is stopped or cut off, or a thread holds the GIL."
    return f"{process} sends heartbeats, but did not answer in time. Ask again, or raise --rank-timeout."
