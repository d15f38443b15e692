"""How a decode round's routing reaches an expert store."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Fetcher:
    """Tells the store one layer's picks, and brings in those that are not resident. A backend uses either field."""

    fetch: Callable[[Tensor], None]  # takes the picks, int32 [T, k]
    kernel_arguments: Mapping[str, Tensor | int]  # with which `route_and_fetch` in lane.cu does so as it routes
