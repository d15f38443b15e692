"""A few words through which the host and a CUDA graph pass values, with no call into CUDA."""

import torch

from v41.memory.host_buffer import HostBuffer


class PinnedWords:
    """The same zeroed int32 memory as `array`, for the host, and as `tensor`, for ops. They must take turns."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._buffer = HostBuffer(count * torch.int32.itemsize, device)
        words = self._buffer.tensor.view(torch.int32)
        self.array = words.numpy()
        self.tensor = words.to(device) if device.type == "meta" else words

    def close(self) -> None:
        self._buffer.close()
