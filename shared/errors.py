"""The errors that a user may meet. Each message names its cause and holds no secret."""


class AuditError(Exception):
    """Base of our errors. The command line prints the message as one line and exits with 1."""


class AuditWriteError(AuditError):
    """The run is nowhere safe. Fix the cause that the message names, then record it again."""


class SetupError(AuditError):
    """A setting is wrong or a server cannot be reached. The message says what to change."""


class InvalidEventError(AuditError):
    """An event from a file or over HTTP cannot be taken. Fix the field named and send it again."""

    def __init__(self, cause: str, place: str = "") -> None:
        super().__init__(f"{place}: {cause}" if place else cause)
        self.cause = cause
        self.place = place


class EventTooLargeError(InvalidEventError):
    """An event is past a limit. Send less, or raise the setting that the message names."""
