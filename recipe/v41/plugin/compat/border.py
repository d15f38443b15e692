"""Checks that what v41 replaces in vLLM or torch is still there, so that a change fails at start and not in silence."""

from v41.errors import FaultError


def patch(owner: object, name: str, replacement: object) -> None:
    require(owner, name)
    setattr(owner, name, replacement)


def require(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            where = getattr(owner, "__name__", type(owner).__name__)
            raise FaultError(
                f"v41 relies on {where}.{name}, which is gone. Install the versions of vLLM and torch that v41 pins."
            )
