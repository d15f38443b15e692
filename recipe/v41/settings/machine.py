"""The memory that a plan may use: this machine's, or that of one which the user describes."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from v41.errors import InputError
from v41.settings.cgroup import memory_limit
from v41.settings.gpus import find_gpus, free_bytes
from v41.settings.values import size_in_bytes

MIB = 1 << 20
GIB = 1 << 30
DRIVER_BYTES = round(0.3 * GIB)
"""What the driver keeps of a card's nominal size: a 32 GiB V100 offers 31.7."""

_CARDS = re.compile(r"(?:(?P<count>[1-9][0-9]?) ?[X×] ?)?(?P<size>.*)", re.DOTALL)
_PREFIXES = "MGT"


@dataclass(frozen=True)
class Machine:
    gpu_bytes: int | None  # what one rank may use of its card, its CUDA context included; None on a CPU
    host_bytes: int  # for all ranks together
    host_free_bytes: int | None = None  # how much of that no other program holds; None where that is not known

    @property
    def free_bytes(self) -> int:
        return self.host_bytes if self.host_free_bytes is None else self.host_free_bytes


def find_machine(device: str, ranks: int) -> Machine:
    """This machine as it is now. CUDA is not initialised."""
    gpu_bytes = rank_share(free_bytes(find_gpus().uuids[:ranks]), ranks) if device == "cuda" else None
    host_bytes = find_host_bytes()
    return Machine(gpu_bytes, host_bytes, min(host_bytes, psutil.virtual_memory().available))


def find_host_bytes() -> int:
    installed, limit = psutil.virtual_memory().total, memory_limit()
    return installed if limit is None else min(installed, limit)


def rank_share(cards: Sequence[int], ranks: int) -> int:
    """The least that any rank gets of the cards' free bytes, when ranks take the cards in turn."""
    sharers = Counter(rank % len(cards) for rank in range(ranks))
    return min(cards[card] // count for card, count in sharers.items())


def parse_host_ram(text: str) -> int:
    if size := size_in_bytes(text, prefixes=_PREFIXES):
        return size
    raise InputError(f"--host-ram is {text!r}; it must be a size with its unit, such as 54GiB or 58 GB")


def parse_cards(text: str) -> list[int]:
    """The usable bytes of each card in `4x32GiB`. A card that is sold as 32GB has 32 GiB, so both mean that."""
    match = _CARDS.fullmatch(text.strip().upper())
    assert match is not None
    size = size_in_bytes(match["size"], decimal_base=1024, prefixes=_PREFIXES)
    if size is None or size <= DRIVER_BYTES:
        raise InputError(f"--gpus is {text!r}; it must be a number of cards and the size of each, such as 4x32GiB")
    return [size - DRIVER_BYTES] * int(match["count"] or 1)
