from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A file, option or request that cannot be used. The message is meant for whoever supplied it."""


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Starts the message of an InputError with the file or the line that it concerns."""
    try:
        yield
    except InputError as error:
        if str(error).startswith((f"{subject}:", f"{subject}/", f"{subject} is ", f"{subject} has ")):
            raise
        raise InputError(f"{subject}: {error}") from error
