"""Lets vLLM 0.35 be imported on torch 2.10, the last PyPI build that supports Volta.

At import, vLLM declares an opaque type for torch.compile with an interface that came in torch 2.11. v41 compiles
nothing that way, so an inert stand-in is enough. Delete this module when v41 requires torch 2.11 or later.
"""

import os
import sys
import types
from importlib.util import find_spec
from typing import Any

from torch._library import opaque_object

_BASE_MODULE = "torch._opaque_base"
_RENAMED_BASE_MODULE = "torch._custom_class_base"


def apply_torch_shim() -> None:
    """Call before anything imports `vllm.config`. A second call does nothing, and nor does one on a newer torch."""
    if _BASE_MODULE in sys.modules or find_spec(_BASE_MODULE) or find_spec(_RENAMED_BASE_MODULE):
        return
    stand_in = types.ModuleType(_BASE_MODULE)
    vars(stand_in)["OpaqueBase"] = type("OpaqueBase", (), {})
    sys.modules[_BASE_MODULE] = stand_in

    register = opaque_object.register_opaque_type

    def register_unless_hoisted(cls: Any, *, hoist: bool = False, **options: Any) -> None:
        if not hoist:
            register(cls, **options)

    opaque_object.register_opaque_type = register_unless_hoisted
    os.environ["VLLM_USE_LAYERNAME"] = "0"  # keeps vLLM from using the type that was not registered
