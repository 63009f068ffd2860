"""The function that is being traced."""

from contextvars import ContextVar

from tilery.errors import TileryError
from tilery.ir import Builder

ACTIVE: ContextVar[Builder | None] = ContextVar("tilery_builder", default=None)


def builder() -> Builder:
    active = ACTIVE.get()
    if active is None:
        raise TileryError("tile operations work only inside a kernel that is being traced")
    return active
