"""Query parameters that several routes share."""

from typing import Annotated

from fastapi import Header, Query

from dumpd.controller.comparisons.bodies import MAX_WAIT_SECONDS

Wait = Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS, description="Hold the answer until it has ended, in seconds.")]
Offset = Annotated[int, Query(ge=0)]
Limit = Annotated[int, Query(ge=1, le=10_000)]
Search = Annotated[str, Query(max_length=1000, description="Words that must all be found, in any case.")]
MaxSteps = Annotated[int | None, Query(ge=2, description="Look at only this many steps, evenly spread.")]
RetryKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key", max_length=200, description="A request that is sent again with it is applied once."
    ),
]


def is_found(search: str, *texts: str | None) -> bool:
    whole = " ".join(filter(None, texts)).casefold()
    return all(word in whole for word in search.casefold().split())
