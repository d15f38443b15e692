"""Reading environment variables."""

import os


def variable(name: str) -> str | None:
    """The value of `name`. An empty one counts as unset, as unit files and compose files leave them so."""
    return os.environ.get(name) or None


def names_with_prefix(prefix: str) -> list[str]:
    return sorted(name for name in os.environ if name.startswith(prefix))


def visible_devices() -> str | None:
    """CUDA_VISIBLE_DEVICES, the one variable for which empty is not unset: it hides every GPU."""
    return os.environ.get("CUDA_VISIBLE_DEVICES")
