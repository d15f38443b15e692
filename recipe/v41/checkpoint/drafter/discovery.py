"""Finds the drafter that lies beside a model. As for the model's own files, links are never resolved."""

import os
import re
from pathlib import Path

from v41.checkpoint.drafter.official_form import holds_official_form

_GGUF_NAME = re.compile(r"(?!\.).*(dspark|dflash|draft).*(?<!-\d{5}-of-\d{5})\.gguf", re.IGNORECASE)


def find_drafter(model_path: Path) -> Path | None:
    """A drafter in the folder of the model at `model_path`, or else in a folder within that."""
    model_path = Path(os.path.abspath(model_path))
    return drafter_in(model_path if os.path.isdir(model_path) else model_path.parent, but=model_path)


def drafter_in(folder: Path, but: Path | None = None) -> Path | None:
    """Finds a GGUF drafter, or a folder of official shards. A BF16 file comes last: it is only larger."""
    for place in (folder, *filter(os.path.isdir, _entries(folder))):
        files = [path for path in _entries(place) if _GGUF_NAME.fullmatch(path.name) and path != but]
        if files:
            return min(files, key=lambda path: "f16" in path.name.lower())
        if holds_official_form(place):
            return place
    return None


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError:  # such as a volume's lost+found
        return []
