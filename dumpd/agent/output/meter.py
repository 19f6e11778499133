"""What captures have cost one rank since it attached."""

from dataclasses import dataclass


@dataclass(slots=True)
class Meter:
    """No lock guards it, since the serving thread must not wait and these are statistics."""

    written_bytes: int = 0
    dropped_tensors: int = 0
    hook_seconds: float = 0.0
