"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def optional(extra: str) -> Iterator[None]:
    """Name the extra that installs whatever the enclosed imports lack."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"this needs {error.name}, which comes with the extra pyro_urcd[{extra}]"
        raise ModuleNotFoundError(message, name=error.name) from error
