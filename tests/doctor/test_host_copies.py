"""The probe's own calls, against a driver that locks nothing."""

import pytest
from cuda.bindings import driver

from v41.checks.doctor.host_copies import HostCopies
from v41.errors import FaultError

SUCCESS = driver.CUresult.CUDA_SUCCESS


@pytest.fixture
def locked(monkeypatch):
    """Sizes, by address."""
    sizes = {}
    for name in ("cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxSetCurrent", "cuMemAlloc"):
        monkeypatch.setattr(driver, name, lambda *arguments: (SUCCESS, 0))
    monkeypatch.setattr(driver, "cuMemHostRegister", lambda at, size, flags: (SUCCESS, sizes.update({at: size})))
    monkeypatch.setattr(driver, "cuMemHostUnregister", lambda at: (SUCCESS, sizes.update({at: -sizes[at]})))
    return sizes


def test_a_block_past_2_gib_is_locked_and_given_back(locked):
    HostCopies().try_large_block()
    (size,) = locked.values()
    assert -size > 2 << 30


def test_a_card_that_sees_locked_memory_at_other_addresses_is_refused(locked, monkeypatch):
    copies = HostCopies()
    copies.start_cuda()
    monkeypatch.setattr(driver, "cuDeviceGetAttribute", lambda attribute, device: (SUCCESS, 1))
    copies.lock_memory()
    monkeypatch.setattr(driver, "cuDeviceGetAttribute", lambda attribute, device: (SUCCESS, 0))
    with pytest.raises(FaultError, match="the host's own addresses"):
        copies.lock_memory()
