"""Says what a server serves and on what, for its page and for the reports of `v41 validate`."""

import platform
import re
from collections import Counter
from pathlib import Path

from v41.checkpoint.files import Checkpoint
from v41.checkpoint.synth.geometries import RELEASE
from v41.plugin.common.status import ServerDescription
from v41.settings.gpus import card_names, find_gpus
from v41.settings.machine import GIB, find_host_bytes
from v41.settings.serve import ServeSettings, model_names

_SHARD_SUFFIX = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")


def describe_server(settings: ServeSettings, checkpoint: Checkpoint) -> ServerDescription:
    name, geometry = _SHARD_SUFFIX.sub("", checkpoint.path.name), checkpoint.geometry
    sizes = ("layers", "hidden_size", "experts", "expert_width")
    return ServerDescription(
        model=model_names(settings.served_model_name)[0],
        weights=f"random weights in the shapes of {name}" if settings.dummy else name,
        full_size=all(getattr(geometry, size) == getattr(RELEASE, size) for size in sizes),
        hardware=f"{_processors(settings)}, {find_host_bytes() / GIB:.0f} GiB of RAM, TP {settings.tp}",
    )


def _processors(settings: ServeSettings) -> str:
    if settings.device == "cuda":
        cards = Counter(card_names(find_gpus().uuids[: settings.tp]))
        return " and ".join(f"{count} × {name}" for name, count in cards.items())
    found = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{found[1].strip() if found else platform.machine()} (no GPU)"
