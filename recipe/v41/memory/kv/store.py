"""The KV cache, with a slot for each running sequence: windows, global rows, and tokens waiting for their partner.

Everything is addressed by position, and a pass reads nothing at or after its own positions that it has not written.
So going back a few tokens, as after rejected drafts, needs no clean-up: the next pass overwrites them.
"""

import torch

from v41.checkpoint.geometry import Geometry
from v41.memory.kv.global_rows import GlobalRows
from v41.memory.kv.windows import Windows
from v41.settings.switches import Switches


class KvStore:
    def __init__(
        self,
        geometry: Geometry,
        length: int,
        switches: Switches,
        device: torch.device,
        accum_dtype: torch.dtype,
        slots: int = 1,
    ) -> None:
        self.slots = slots
        self.windows = Windows(geometry, slots, device, 0 if switches.window_ring else length)
        self.global_rows = GlobalRows(geometry, length, switches, device, accum_dtype, slots)

    @classmethod
    def windows_only(cls, geometry: Geometry, device: torch.device, slots: int = 1) -> "KvStore":
        """A store for a geometry without KV sources. Its window rings serve any length."""
        return cls(geometry, 0, Switches(), device, torch.float32, slots)

    @property
    def nbytes(self) -> int:
        return self.windows.rings.nbytes + self.global_rows.nbytes
