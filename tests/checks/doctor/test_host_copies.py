"""The probe's own calls, against a driver that locks nothing."""

import ctypes

import pytest
from cuda.bindings import driver

from tests.comm.fakes import FileSharing
from v41.checks.doctor.host_copies import HostCopies
from v41.errors import FaultError

SUCCESS = driver.CUresult.CUDA_SUCCESS
CARD = ctypes.create_string_buffer(4 << 20)


@pytest.fixture
def locked(monkeypatch):
    """The sizes of the ranges that the fake driver has pinned, by address."""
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


class ReadsOnly(FileSharing):
    def copy(self, to_address, from_address, nbytes):
        if to_address == ctypes.addressof(CARD):
            super().copy(to_address, from_address, nbytes)


def test_a_kernel_must_both_read_and_write_the_hosts_memory(locked, monkeypatch):
    monkeypatch.setattr(driver, "cuMemAlloc", lambda nbytes: (SUCCESS, driver.CUdeviceptr(ctypes.addressof(CARD))))
    copies = HostCopies()
    copies.start_cuda()
    copies.lock_memory()
    copies.use_kernel(FileSharing(None))
    with pytest.raises(FaultError, match="came back wrong"):
        copies.use_kernel(ReadsOnly(None))
