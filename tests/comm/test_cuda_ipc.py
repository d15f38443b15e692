"""The driver calls of a probe, against a driver made of host memory and the shim."""

import ctypes
import pickle
import subprocess
import sys

import pytest
import torch
from cuda.bindings import driver

from tests.shim.launcher import ShimLauncher
from v41.comm import cuda_ipc
from v41.comm.cuda_ipc import CopyKernel, CudaIpc
from v41.comm.peer import peer_kernels
from v41.comm.probe_child import Transfers
from v41.comm.sharing import BrokenLink, SharingRefused
from v41.errors import FaultError
from v41.ops.toolchain.libcuda import DriverError

SUCCESS = driver.CUresult.CUDA_SUCCESS


@pytest.fixture
def sharing(monkeypatch):
    launcher, blocks = ShimLauncher(peer_kernels()), []
    kernel = launcher.kernels["peer_copy"]

    def allocate(nbytes):
        blocks.append(torch.ones(nbytes, dtype=torch.uint8))
        return driver.CUdeviceptr(blocks[-1].data_ptr())

    def address_in(handle):
        """The address in a fake IPC handle. It is in the last bytes, so that a truncated handle points at nothing."""
        return ctypes.c_uint64.from_address(handle.getPtr() + driver.CU_IPC_HANDLE_SIZE - 8)

    def export(address):
        handle = driver.CUipcMemHandle()
        address_in(handle).value = address
        return handle

    def launch(function, x, y, z, threads, _y, _z, shared_bytes, stream, arguments, extra):
        assert (function, threads) == (kernel.symbol.encode(), kernel.threads)
        launcher._run(kernel, (x, y, z), arguments)

    actions = {
        "cuDeviceGet": lambda index: index,
        "cuDeviceCanAccessPeer": lambda card, peer: int(card != peer and card // 2 == peer // 2),  # boards of two
        "cuMemAlloc": allocate,
        "cuMemFree": lambda address: None,
        "cuMemsetD8": ctypes.memset,
        "cuMemcpyHtoD": ctypes.memmove,
        "cuMemcpyDtoH": ctypes.memmove,
        "cuIpcGetMemHandle": export,
        "cuIpcOpenMemHandle": lambda handle, flags: driver.CUdeviceptr(address_in(handle).value),
        "cuIpcCloseMemHandle": lambda address: None,
        "cuModuleLoadData": lambda image: None,
        "cuModuleGetFunction": lambda module, symbol: symbol,
        "cuLaunchKernel": launch,
        "cuCtxSetCurrent": lambda context: None,
        "cuCtxSynchronize": lambda: None,
    }
    for name, action in actions.items():
        monkeypatch.setattr(driver, name, lambda *arguments, action=action: (SUCCESS, action(*arguments)))
    monkeypatch.setattr(cuda_ipc, "_primary_context", lambda index: None)
    copy_kernel = CopyKernel(b"", kernel.symbol, kernel.threads, kernel.constants["CHUNK_BYTES"])
    return pickle.loads(pickle.dumps(CudaIpc(0, copy_kernel)))


def test_a_transfer_arrives_and_is_told_from_another(sharing):
    sender, receiver = Transfers(), Transfers()
    sender.start(sharing, 3 * 4096)
    sender.send(receiver.start(sharing, 3 * 4096), seed=1)
    receiver.verify(seed=1)
    with pytest.raises(BrokenLink, match="arrived wrong"):
        receiver.verify(seed=2)


def test_a_mailbox_starts_zeroed(sharing):
    address, _ = sharing.allocate(100)
    assert sharing.read(address, 100) == bytes(100)


def test_a_card_reaches_itself_and_the_peers_that_the_driver_names(sharing):
    assert [sharing.can_access(card) for card in range(4)] == [True, True, False, False]


@pytest.mark.parametrize(
    ("call", "status", "kind"),
    [
        ("cuIpcGetMemHandle", "CUDA_ERROR_NOT_SUPPORTED", SharingRefused),
        ("cuIpcOpenMemHandle", "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED", SharingRefused),
        ("cuCtxSynchronize", "CUDA_ERROR_NVLINK_UNCORRECTABLE", BrokenLink),
        ("cuModuleLoadData", "CUDA_ERROR_INVALID_IMAGE", DriverError),
        ("cuLaunchKernel", "CUDA_ERROR_INVALID_VALUE", DriverError),
    ],
)
def test_a_drivers_refusal_is_told_from_a_bad_link_and_from_a_bad_call(sharing, monkeypatch, call, status, kind):
    def fail(*arguments):
        return driver.CUresult[status], None

    fail.__name__ = call
    monkeypatch.setattr(driver, call, fail)
    transfers = Transfers()
    with pytest.raises(FaultError, match=f"{call} failed with {status}") as caught:
        transfers.send(transfers.start(sharing, 4096), seed=0)
    assert caught.type is kind


def test_a_probe_does_not_import_torch():
    program = "import sys, v41.comm.cuda_ipc, v41.comm.probe_child; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
