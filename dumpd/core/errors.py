"""Errors whose message is written for the user: it names the cause and the remedy."""


class DumpdError(Exception):
    """The base of every error that dumpd raises on purpose, outside the HTTP client."""


class InvalidValueError(DumpdError, ValueError):
    """A setting, name, filter or argument that cannot be used."""


class NotFoundError(DumpdError, LookupError):
    """No such job, capture, comparison or tensor."""


class AmbiguousError(DumpdError, LookupError):
    """More than one tensor fits."""


class ConflictError(DumpdError):
    """The request is well formed, but the present state does not allow it."""


class UnreadableError(DumpdError):
    """A capture's file is damaged, missing or from a newer format."""


class SilentRanksError(DumpdError):
    """Some ranks did not answer in time."""


class TooLargeError(InvalidValueError):
    """A body or an archive beyond what is accepted."""


class NoDiskSpaceError(ConflictError):
    """The disk is down to its floor of free space, or the quota is used up."""


class StalledDiskError(DumpdError):
    """The controller's disk did not answer in time."""
