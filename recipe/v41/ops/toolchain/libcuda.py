"""Calls into the CUDA driver. Probes import this, so it must not import torch, which would take seconds."""

from typing import Any

from cuda.bindings import driver

from v41.errors import FaultError


class DriverError(FaultError):
    """The driver has refused a call."""

    def __init__(self, message: str, status: Any = None) -> None:
        super().__init__(message)
        self.status = status


def call(function: Any, *arguments: object, action: str | None = None) -> Any:
    """The value that a function of `cuda.bindings.driver` returns beside its status, if any.

    An error names the function, or else the `action` and the driver's own words for the status.
    """
    status, *values = function(*arguments)
    if status == driver.CUresult.CUDA_SUCCESS:
        return values[0] if values else None
    if action is None:
        raise DriverError(f"{function.__name__} failed with {status.name}", status)
    _, words = driver.cuGetErrorString(status)
    raise DriverError(f"{action} failed with {status.name}: {(words or b'no description').decode()}", status)


def use_card(index: int) -> None:
    """Makes the card's primary context, which torch uses too, current for this thread."""
    call(driver.cuInit, 0)
    call(driver.cuCtxSetCurrent, call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, index)))
