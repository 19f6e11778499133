"""Follows old memory through a step that one request has to itself."""

from typing import Any

from torch import Tensor

from dumpd.agent.ownership.accesses import Access
from dumpd.agent.ownership.call import tensors_in
from dumpd.agent.ownership.operator_watch import OperatorWatch
from dumpd.agent.runtime import torch_private_dispatch as dispatch


class OwnWatch(OperatorWatch):
    """No rows are followed in such a step, so whatever is computed from old memory counts as old throughout."""

    def may_hold_old_memory(self, tensor: Tensor, kind: str) -> bool:
        """For a tensor that is about to be stored. `kind` is that of its entry."""
        return self._has_failed or self.unwritten.still_awaits_kernel(tensor, kind) or self.unwritten.lies_in(tensor)

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any, access: Access | None) -> None:
        if access is None:
            return
        is_spoiled = any(map(self.unwritten.lies_in, access.read))
        self.unwritten.after(access, result)
        if is_spoiled:
            given = {dispatch.storage_address(each) for each in tensors_in([args, [*kwargs.values()]])}
            made = [each for each in tensors_in(result) if dispatch.storage_address(each) not in given]
            for tensor in (*made, *access.changed):
                self.unwritten.spoil(tensor)
