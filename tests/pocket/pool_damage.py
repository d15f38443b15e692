"""A vLLM plugin that erases rows in the host pool on cue, as a request resumes from them."""

import os
from pathlib import Path

_NAME = "v41_test_pool_damage"
_CUE = "V41_TEST_POOL_DAMAGE"
PARTS = ("latents", "keys")


def damage_environment(folder):
    """Installs the plugin in `folder`. Returns its environment, and a file: while it names one of PARTS, those go."""
    info, cue = folder / f"{_NAME}-0.dist-info", folder / "cue"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {_NAME}\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[vllm.general_plugins]\n{_NAME} = {_NAME}:plant\n")
    (folder / f"{_NAME}.py").symlink_to(__file__)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "VLLM_PLUGINS": _NAME, _CUE: str(cue)}, cue


def plant():
    from v41.memory.kv.global_rows import GlobalRows
    from v41.ops.operands import PAGE_TOKENS, Strip

    load, cue = GlobalRows.load, Path(os.environ[_CUE])

    def damaging_load(rows, ops, slot, known, resident):
        if cue.exists():
            memory, pages = rows.pool.memory, rows.pool.pages[slot, : known // PAGE_TOKENS].tolist()
            for source in rows.sources.values():
                strip = Strip(*source.strips[PARTS.index(cue.read_text())].tolist())
                stop = strip.page_offset + PAGE_TOKENS // strip.ratio * strip.row_bytes
                memory[pages, strip.page_offset : stop] = 0
        load(rows, ops, slot, known, resident=0)

    GlobalRows.load = damaging_load
