"""Recognizes a request that is sent again because its answer was lost."""

import hashlib
from dataclasses import dataclass

from pydantic import BaseModel

from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import shortened


@dataclass(frozen=True)
class Retry:
    """A request's Idempotency-Key, with a digest of what the request asked for."""

    key: str
    digest: str

    @classmethod
    def of(cls, key: str | None, body: BaseModel) -> "Retry | None":
        asked = f"{type(body).__name__} {body.model_dump_json(exclude_unset=True, exclude={'wait'})}"
        return cls(key, hashlib.sha256(asked.encode()).hexdigest()[:16]) if key else None

    def repeats(self, earlier_digest: str | None) -> bool:
        """Whether this key has been used before. `earlier_digest` is that of its earlier request, if there was one."""
        if earlier_digest not in (None, self.digest):
            raise InvalidValueError(
                f"The Idempotency-Key {shortened(self.key)} came with a different request before. Use a new key."
            )
        return earlier_digest is not None
