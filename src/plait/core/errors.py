"""The errors that plait raises on purpose."""

from plait.core.redaction import redact


class _Redacted(Exception):
    """An error whose message has the secrets of any URL in it redacted."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class Failure(_Redacted):
    """An error that ends a command with a message."""

    is_to_report: bool | None = None
    """Whether this rank is the one to print it, where the ranks could settle that."""


class PlaitError(Failure):
    """An error that the user can fix. The message names the cause and the remedy."""


class RowError(_Redacted):
    """One row cannot be trained on. The message is the reason; the run goes on without the row."""


class ProgramError(Exception):
    """A compiled step is unsound. This is a fault in plait, never in the user's input."""


class RankError(Failure):
    """A rank failed unexpectedly. The message holds its traceback or exit status."""


def cause_of(error: BaseException) -> str:
    """Another library's error, as a clause for one of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
