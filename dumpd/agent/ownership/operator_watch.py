"""The dispatch mode on which a step's watches are built."""

from typing import Any

from dumpd.agent.ownership.accesses import Access
from dumpd.agent.ownership.unwritten import Unwritten
from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime import torch_private_dispatch as dispatch


class OperatorWatch(dispatch.QuietMode):
    """Runs each operator as it was called, and tells its subclass what that did. It raises nothing into the model."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.unwritten = Unwritten()
        self._has_failed = False
        """Notes that it should have changed would be wrong from then on."""

    @property
    def _is_ready(self) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(dispatch.runs_local_operators, types)):
            return NotImplemented
        if not self._is_ready or dispatch.is_faking():
            return dispatch.run_as_called(func, args, kwargs)
        if dispatch.has_parts(func) and dispatch.are_plain(types, args):
            return dispatch.run_in_parts(self, func, args, kwargs)
        access = self._before(func, args, kwargs)
        result = dispatch.run_as_called(func, args, kwargs)
        self._after(func, args, kwargs, result, access)
        return result

    def note_result(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if self._is_ready:
            self._after(func, args, kwargs, result, self._before(func, args, kwargs))

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any, access: Access | None) -> None:
        """It must tell `unwritten` of the result, once it has looked at what the operator read."""
        raise NotImplementedError

    def _before(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Access | None:
        try:
            with torch_private.without_overrides():
                return self.unwritten.before(func, args, kwargs)
        except Exception:
            self._has_failed = True
            return None

    def _after(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any, access: Access | None) -> None:
        try:
            with torch_private.without_overrides():
                if access is not None:
                    self.unwritten.note_kernel_ran(access)
                self._note(func, args, kwargs, result, access)
        except Exception:
            self._has_failed = True
