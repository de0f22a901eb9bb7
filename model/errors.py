from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A file, option or request that cannot be used. The message is meant for whoever supplied it."""


class OutOfMemoryError(InputError):
    """Work is refused before it starts, for the memory that it would take. `could_fit` if there has been that much."""

    def __init__(self, message: str, could_fit: bool = False) -> None:
        super().__init__(message)
        self.could_fit = could_fit


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Starts the message of an InputError with the file or the line that it concerns."""
    try:
        yield
    except InputError as error:
        if str(error).startswith((f"{subject}:", f"{subject}/", f"{subject} is ", f"{subject} has ")):
            raise
        raise InputError(f"{subject}: {error}") from error
