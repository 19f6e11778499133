"""Steps through an operation. It does no I/O, so the sync and the async client share it."""

from inspect import GEN_CLOSED, getgeneratorstate
from typing import Any, Generic

import httpx

from dumpd_client._operations import Action, Operation, Request, Result
from dumpd_client._transport import Endpoint

_ANSWER_LOST = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)


class Run(Generic[Result]):
    """Carry out each action in a `with` block of this. An error or interrupt there is raised inside the operation."""

    result: Result

    def __init__(self, operation: Operation[Result], endpoint: Endpoint) -> None:
        self.has_ended = False
        self._operation, self._endpoint = operation, endpoint
        self._answer: Any = None
        self._error: BaseException | None = None
        self._repeatable: Request | None = None
        """The request under way, if its key makes it safe to send once more."""

    def next_action(self) -> Action:
        error, repeatable = self._error, self._repeatable
        self._error = self._repeatable = None
        if error and repeatable and isinstance(error.__cause__, _ANSWER_LOST):
            return repeatable
        action = self._operation.send(self._answer) if error is None else self._operation.throw(error)
        if isinstance(action, Request) and action.key:
            self._repeatable = action
        return action

    def answer(self, answer: Any) -> None:
        self._answer = answer

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, StopIteration):
            self.has_ended, self.result = True, error.value
        elif error is not None:
            if own := self._endpoint.own_error(error):
                own.__cause__ = error
            self._error = own or error
            if getgeneratorstate(self._operation) == GEN_CLOSED:
                raise self._error
        return True
