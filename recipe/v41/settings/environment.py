"""Reading environment variables."""

import os


def variable(name: str) -> str | None:
    """The value of `name`. An empty one counts as unset, as unit files and compose files leave them so."""
    return os.environ.get(name) or None


def withhold(name: str) -> None:
    """Hides a variable from every process that this one starts."""
    os.environ.pop(name, None)


def names_with_prefix(prefix: str) -> list[str]:
    return sorted(name for name in os.environ if name.startswith(prefix))


def number_gpus_by_bus() -> None:
    """Makes CUDA number the cards in bus order, as NVML and so the plan do. Its default is the fastest first."""
    os.environ["CUDA_DEVICE_ORDER"] = variable("CUDA_DEVICE_ORDER") or "PCI_BUS_ID"


def visible_devices() -> str | None:
    """CUDA_VISIBLE_DEVICES, the one variable for which empty is not unset: it hides every GPU."""
    return os.environ.get("CUDA_VISIBLE_DEVICES")
