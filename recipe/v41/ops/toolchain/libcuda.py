"""Calls into the CUDA driver. Probes import this, so it must not import torch, which would take seconds."""

from typing import Any

from cuda.bindings import driver

from v41.errors import FaultError


class DriverError(FaultError):
    """The driver has refused a call."""


def call(function: Any, *arguments: object) -> Any:
    """The value that a function of `cuda.bindings.driver` returns beside its status, if any."""
    status, *values = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DriverError(f"{function.__name__} failed with {status.name}")
    return values[0] if values else None


def use_card(index: int) -> None:
    """Makes the card's primary context, which torch uses too, current for this thread."""
    call(driver.cuInit, 0)
    call(driver.cuCtxSetCurrent, call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, index)))
