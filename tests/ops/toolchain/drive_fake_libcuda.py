"""Uses DriverLauncher on pretended cards. test_driver.py runs it in a process whose libcuda is the fake."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import torch

from v41.errors import FaultError, InputError
from v41.ops.toolchain.driver import DriverLauncher, copy_bytes
from v41.ops.toolchain.sources import kernel_table

CAPABILITIES = [(6, 1), (7, 0), (9, 0)]
streams = [0, 0, 0]
torch.cuda.current_device = lambda: 2
torch.cuda.get_device_capability = CAPABILITIES.__getitem__
torch.cuda.get_device_name = "card {}".format
torch.cuda.get_device_properties = lambda index: SimpleNamespace(multi_processor_count=132 if index == 2 else 80)
torch._C._cuda_getCurrentRawStream = streams.__getitem__


def attempt(action):
    try:
        action()
    except (FaultError, InputError) as error:
        print(f"fault: {error}", flush=True)


def launch(launcher, grid):
    x = Mock(torch.Tensor, dtype=torch.int32, device=launcher.device, data_ptr=lambda: 2**47)
    launcher.launch("probe", grid, x=x, small=-3, large=2**40, real=0.25, flag=True)


kernels, too_wide = (kernel_table(Path(folder)) for folder in sys.argv[1:])
volta, hopper = DriverLauncher("cuda:1", kernels), DriverLauncher(torch.device("cuda"), kernels)
launch(volta, (5, 6, 7))
streams[2] = 2**40
with ThreadPoolExecutor() as other_thread:
    other_thread.submit(launch, hopper, (5,)).result()
attempt(lambda: launch(volta, (13,)))
attempt(lambda: DriverLauncher("cuda:0", kernels))
attempt(lambda: DriverLauncher("cuda:1", too_wide))

torch.cuda.Stream = lambda index: SimpleNamespace(cuda_stream=7)
torch.cuda.set_stream = lambda stream: streams.__setitem__(2, stream.cuda_stream)
limited, whole = DriverLauncher("cuda:2", kernels, multiprocessors=75), DriverLauncher("cuda:1", kernels, 80)
launch(limited, (5,))
print([(each.multiprocessors, each.limited_to) for each in (limited, whole, hopper)], flush=True)
attempt(lambda: DriverLauncher("cuda:1", kernels, multiprocessors=81))
torch.cuda.Stream = lambda index: SimpleNamespace(cuda_stream=8)
attempt(lambda: DriverLauncher("cuda:2", kernels, multiprocessors=80))
copy_bytes([(2**47, 2**46, 2**32), (5, 6, 7)], torch.device("cuda:2"))
