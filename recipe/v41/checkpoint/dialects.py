"""Tells the two layouts apart, and names the other V4.1 dialects in order to refuse them."""

from gguf import Keys

from v41.checkpoint.header import Header
from v41.checkpoint.metadata import ARCHITECTURE, Layout, stored_key
from v41.errors import InputError

ENGRAM_ARCHITECTURE = f"{ARCHITECTURE}-engram"
LAYOUT_KEYS: dict[Layout, str] = {
    "A": stored_key("engram.file", "A"),
    "B": stored_key("attention.kv_source_layers", "B"),
}

_ADVICE = "v41 reads the layouts of ISTA-DASLab/DeepSeek-V4.1-Flash-1017-GSQ-RCO-GGUF"
_PREVIEW = "ISTA's preview build, whose first shard and Engram file have other headers; fetch those two again"
_OTHER_ARCHITECTURES = {
    "deepseek4": "DeepSeek-V4-Flash, which is another model",
    "dflash": "a drafter, not the model itself",
    "clip": "a vision projector, not the model itself",
    ENGRAM_ARCHITECTURE: "an Engram table, not the model itself",
    "engram": f"the Engram table of {_PREVIEW}",
}
_OTHER_DIALECT_KEYS = {
    "config": "the dialect of antirez/ds4",
    "engram.encoding": "the dialect of antirez/ds4",
    "engram.head_count": "the dialect of the early llama.cpp ports",
    "engram.key_length": "the dialect of the early llama.cpp ports",
}


def identify_layout(first_shard: Header) -> Layout:
    path, metadata = first_shard.path, first_shard.metadata
    architecture = metadata.get(Keys.General.ARCHITECTURE)
    if architecture != ARCHITECTURE:
        what = _OTHER_ARCHITECTURES.get(str(architecture), "not DeepSeek-V4.1")
        raise InputError(f"{path} is {what}: its architecture is {architecture!r}, and v41 needs {ARCHITECTURE!r}")
    for key, dialect in _OTHER_DIALECT_KEYS.items():
        if f"{ARCHITECTURE}.{key}" in metadata:
            raise InputError(f"{path} is in {dialect} (it has the key {ARCHITECTURE}.{key}); {_ADVICE}")
    layouts = [layout for layout, key in LAYOUT_KEYS.items() if key in metadata]
    if len(layouts) == 1:
        return layouts[0]
    what = f"from {_PREVIEW}" if path.name.startswith("model-2.00bpw") else "in an unknown dialect"
    raise InputError(
        f"{path} is {what}: it must have either {LAYOUT_KEYS['A']} (layout A) or {LAYOUT_KEYS['B']} (layout B), "
        f"and has {'both' if layouts else 'neither'}; {_ADVICE}"
    )


def check_engram_dialect(header: Header) -> None:
    architecture = header.metadata.get(Keys.General.ARCHITECTURE)
    if architecture not in (None, ENGRAM_ARCHITECTURE):
        what = _OTHER_ARCHITECTURES.get(architecture, "not an Engram table")
        raise InputError(f"{header.path} is {what} (its architecture is {architecture!r}); {_ADVICE}")
