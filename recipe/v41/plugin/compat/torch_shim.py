"""Lets vLLM 0.35 run on torch 2.10, the last PyPI build that supports Volta.

vLLM uses two newer interfaces of torch, for nothing that v41 needs, so inert stand-ins are enough. Delete this module
when v41 requires a torch that has both.
"""

import os
import sys
import types
from importlib.util import find_spec
from typing import Any

import torch
from torch._library import opaque_object

from v41.plugin.compat.border import patch

_BASE_MODULE = "torch._opaque_base"
_RENAMED_BASE_MODULE = "torch._custom_class_base"


def apply_torch_shim() -> None:
    """Call before anything imports `vllm.config`. It adds only what is missing, so a second call does nothing."""
    _add_opaque_types()
    vars(torch.accelerator).setdefault("empty_host_cache", lambda: None)  # called as a process is about to exit


def _add_opaque_types() -> None:
    """At import, vLLM declares an opaque type for torch.compile, in the way of torch 2.11."""
    if _BASE_MODULE in sys.modules or find_spec(_BASE_MODULE) or find_spec(_RENAMED_BASE_MODULE):
        return
    stand_in = types.ModuleType(_BASE_MODULE)
    vars(stand_in)["OpaqueBase"] = type("OpaqueBase", (), {})
    sys.modules[_BASE_MODULE] = stand_in

    register = opaque_object.register_opaque_type

    def register_unless_hoisted(cls: Any, *, hoist: bool = False, **options: Any) -> None:
        if not hoist:
            register(cls, **options)

    patch(opaque_object, "register_opaque_type", register_unless_hoisted)
    os.environ["VLLM_USE_LAYERNAME"] = "0"  # keeps vLLM from using the type that was not registered
