"""The C interface of csrc/v41k/host/experts."""

import ctypes
import weakref
from ctypes import c_char_p, c_int, c_int64, c_void_p
from functools import cache
from typing import Any

import numpy as np

from v41.errors import FaultError
from v41.ops.toolchain.host import host_library

_P = c_void_p
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result's type, then the arguments'
    "experts_error": (c_char_p,),
    "placement_create": (c_int, c_int, c_int, c_int, _P, c_int, _P, c_int, _P, c_int, _P, _P, _P),
    "placement_destroy": (None, _P),
    "placement_gpu_offsets": (_P, _P),
    "placement_host_offsets": (_P, _P),
    "placement_scores": (_P, _P),
    "placement_counters": (_P, _P),
    "placement_route": (c_int, _P, c_int, _P, c_int, _P),
    "placement_end_prompt": (c_int, _P, c_int, _P, c_int),
    "placement_start_background": (c_int, _P, c_int, c_int, _P),
    "placement_start_loads": (c_int, _P, c_int, _P),
    "placement_finish_background": (c_int, _P),
    "placement_lend": (c_int, _P, c_int64, c_int, _P),
    "placement_give_back": (c_int, _P),
    "placement_reseed": (None, _P, _P),
    "max_picks": (c_int,),
    "mailbox_bytes": (c_int64, c_int),
    "mailbox_picks": (None, _P, c_int, c_int, _P),
    "lane_create": (c_int, _P, _P, c_int64, c_int64, _P),
    "lane_destroy": (None, _P),
    "lane_stop": (None, _P),
    "lane_start_round": (None, _P, c_int),
    "lane_take_write_backs": (c_int, _P, c_int64, _P),
    "lane_finish_round": (c_int, _P, c_int64),
    "lane_counters": (_P, _P),
    "fetch_experts": (None, _P, c_int, c_int, _P, c_int, c_int64, _P, _P, _P),
}
_HOLD_THE_GIL = ("placement_give_back", "placement_start_loads", "lane_start_round")
"""These calls come just before a round's launch, and take less time than regaining the GIL from the Engram thread."""


def call(name: str, *arguments: object) -> Any:
    """Calls `v41k_<name>`. Arrays are passed by address."""
    function = _function(name)
    result = function(*(each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments))
    if function.restype is c_int and result < 0:
        raise FaultError(f"the expert store failed: {call('experts_error').decode()}")
    return result


class Handle:
    """An object of the library, made by `v41k_<kind>_create`. It keeps `needs` alive until it has been destroyed."""

    def __init__(self, kind: str, *arguments: object, needs: object = None) -> None:
        self._kind = kind
        self._as_parameter_ = c_void_p()  # how ctypes passes this object
        call(f"{kind}_create", *arguments, ctypes.byref(self._as_parameter_))
        weakref.finalize(self, lambda pointer, _: call(f"{kind}_destroy", pointer), self._as_parameter_, needs)

    def view(self, name: str, dtype: type[np.generic], *shape: int) -> np.ndarray:
        """One of the object's own arrays, which keeps the object alive."""
        nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        memory: Any = (ctypes.c_char * nbytes).from_address(call(f"{self._kind}_{name}", self))
        memory.owner = self
        return np.frombuffer(memory, dtype).reshape(shape)


@cache
def _function(name: str) -> Any:
    prototype = ctypes.PYFUNCTYPE if name in _HOLD_THE_GIL else ctypes.CFUNCTYPE
    return prototype(*_SIGNATURES[name])((f"v41k_{name}", host_library("experts")))
