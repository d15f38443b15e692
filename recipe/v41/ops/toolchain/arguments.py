"""Checks a launch's arguments against the kernel's C signature and lays them out as the driver wants them."""

import ctypes
import math
import struct
from collections.abc import Callable, Mapping
from numbers import Integral, Real

import torch

from v41.ops.toolchain.sources import Kernel, Parameter

Argument = torch.Tensor | int | float | bool | None
_Converter = Callable[[Argument], int | float]

_POINTEE_DTYPES = {
    "float": (torch.float32,),
    "half": (torch.float16,),
    "int": (torch.int32,),
    "int8_t": (torch.int8,),
    "uint8_t": (torch.uint8,),
    "uint32_t": (torch.uint32, torch.int32),  # torch has few ops on uint32, so bit masks often live in int32
    "int64_t": (torch.int64,),
}
# `struct` codes, each padded to one slot.
_SLOT_BYTES = 8
_POINTER_CODE = "Q"
_SCALAR_CODES = {"int": "i4x", "int64_t": "q", "float": "f4x", "bool": "?7x"}
_PLAIN_TYPES = {"int": int, "int64_t": int, "float": float, "bool": bool}
_FLOAT_MAX = torch.finfo(torch.float32).max


class ArgumentBlock:
    """One kernel's argument storage, reused by each launch. `address` is a `void**`, with an entry per parameter."""

    def __init__(self, kernel: Kernel, device: torch.device) -> None:
        parameters = kernel.parameters
        self.kernel = kernel
        self._converters = {parameter.name: _converter(parameter, device) for parameter in parameters}
        self._device = device
        self._expected = [
            (each.name, None, _POINTEE_DTYPES.get(each.c_type))
            if each.is_pointer
            else (each.name, _PLAIN_TYPES[each.c_type], None)
            for each in parameters
        ]
        codes = (_POINTER_CODE if each.is_pointer else _SCALAR_CODES[each.c_type] for each in parameters)
        self._layout = struct.Struct("<" + "".join(codes))
        self._slots = (ctypes.c_uint64 * len(parameters))()
        first = ctypes.addressof(self._slots)
        self._pointers = (ctypes.c_void_p * len(parameters))(*range(first, first + self._layout.size, _SLOT_BYTES))
        self.address = ctypes.addressof(self._pointers)
        self._pointer_slots = [slot for slot, each in enumerate(parameters) if each.is_pointer]
        self._bytes = memoryview(self._slots).cast("B")
        self._words = self._bytes.cast("Q")

    def saved(self) -> bytes:
        """The arguments that were filled in last."""
        return self._bytes.tobytes()

    def restore(self, saved: bytes) -> memoryview:
        """Fills in `saved` arguments, and gives their slots, in which a pointer may be changed."""
        self._bytes[:] = saved
        return self._words

    def addresses_in(self, saved: bytes) -> dict[int, int]:
        """The pointers among `saved` arguments, by slot."""
        words = memoryview(saved).cast("Q")
        return {slot: words[slot] for slot in self._pointer_slots}

    def fill(self, arguments: Mapping[str, Argument]) -> None:
        """A short prefill's time goes on its launches, so the usual arguments are let through without a call each."""
        values: list[object] = []
        device, converters, tensor = self._device, self._converters, torch.Tensor
        try:
            for name, plain_type, dtypes in self._expected:
                value = arguments[name]
                if type(value) is plain_type:
                    values.append(value)  # `pack_into` checks its range
                elif (
                    type(value) is tensor
                    and plain_type is None
                    and (dtypes is None or value.dtype in dtypes)
                    and value.device == device
                    and value.is_contiguous()
                ):
                    values.append(value.data_ptr())
                else:
                    values.append(converters[name](value))
            if len(values) == len(arguments):
                self._layout.pack_into(self._slots, 0, *values)
                return
        except (KeyError, TypeError, ValueError, OverflowError, struct.error):
            pass
        self._fill_or_explain(arguments)

    def _fill_or_explain(self, arguments: Mapping[str, Argument]) -> None:
        if arguments.keys() != self._converters.keys():
            missing = [name for name in self._converters if name not in arguments]
            extra = [name for name in arguments if name not in self._converters]
            raise TypeError(f"kernel {self.kernel.name}: missing arguments {missing}, unknown arguments {extra}")
        values = []
        for name, convert in self._converters.items():
            try:
                values.append(convert(arguments[name]))
            except (TypeError, ValueError) as error:
                raise type(error)(f"kernel {self.kernel.name}: {name} {error}") from None
        self._layout.pack_into(self._slots, 0, *values)


def _converter(parameter: Parameter, device: torch.device) -> _Converter:
    if parameter.is_pointer:
        return _pointer_converter(parameter.c_type, device)
    return _SCALAR_CONVERTERS[parameter.c_type]


def _pointer_converter(c_type: str, device: torch.device) -> _Converter:
    dtypes = None if c_type == "void" else _POINTEE_DTYPES[c_type]

    def convert(value: Argument) -> int:
        if value is None:
            return 0
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"is {value!r}; a {c_type}* takes a tensor or None")
        if dtypes and value.dtype not in dtypes:
            raise TypeError(f"is {value.dtype}; a {c_type}* takes {' or '.join(map(str, dtypes))}")
        # A GPU reaches registered host memory at the host's own address.
        if value.device != device and not (device.type == "cuda" and value.is_cpu and value.is_pinned()):
            raise ValueError(f"is on {value.device}; this launcher runs on {device}")
        if not value.is_contiguous() and value.stride(-1) != 1 and value.size(-1) > 1:
            raise ValueError(f"has strides {value.stride()}; the last must be 1")
        return value.data_ptr()

    return convert


def _integer_converter(dtype: torch.dtype) -> _Converter:
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max

    def convert(value: Argument) -> int:
        # The first test spares plain integers the slow abstract one, which admits numpy's.
        if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
            raise TypeError(f"is {value!r}; it takes an integer")
        number = int(value)
        if not low <= number <= high:
            raise ValueError(f"is {number}; it takes {low} to {high}")
        return number

    return convert


def _convert_float(value: Argument) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, Real)):
        raise TypeError(f"is {value!r}; it takes a number")
    number = float(value)
    if _FLOAT_MAX < abs(number) < math.inf:
        raise ValueError(f"is {number}; a finite float is at most {_FLOAT_MAX} in size")
    return number


def _convert_bool(value: Argument) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"is {value!r}; it takes True or False")
    return value


_SCALAR_CONVERTERS: dict[str, _Converter] = {
    "int": _integer_converter(torch.int32),
    "int64_t": _integer_converter(torch.int64),
    "float": _convert_float,
    "bool": _convert_bool,
}
