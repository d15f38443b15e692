"""What a drafter's header or config.json says of it, checked against the model that it is to draft for."""

import math
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from v41.checkpoint.drafter.geometry import BLOCK
from v41.checkpoint.geometry import Geometry
from v41.errors import InputError

_FP32_PRECISION = 1e-6


class Description:
    """Typed access to a drafter's metadata. A missing or wrong value is an InputError that names its key."""

    def __init__(self, path: Path, values: Mapping[str, Any]) -> None:
        self._path = path
        self._values = values

    def integer(self, key: str, least: int, most: int) -> int:
        value = self._value(key)
        if type(value) is not int or not least <= value <= most:
            raise self._refusal(key, f"an integer from {least} to {most}")
        return value

    def block(self, key: str) -> int:
        return self.integer(key, 1, BLOCK)

    def token(self, key: str, model: Geometry) -> int:
        return self.integer(key, 0, model.vocab_size - 1)

    def layers(self, key: str, model: Geometry) -> tuple[int, ...]:
        listed = self._value(key)
        numbers = isinstance(listed, list | tuple) and all(type(layer) is int for layer in listed)
        if not (numbers and listed and len(set(listed) & set(range(model.layers))) == len(listed)):
            raise self._refusal(key, f"different layers of the model, which has {model.layers}")
        return tuple(listed)

    def check_fit(self, of_model: Mapping[str, float]) -> None:
        """Checks that each key of `of_model` that is present has the model's value, or is a list of that value."""
        for key, expected in of_model.items():
            found = self._values.get(key, ())
            for value in found if isinstance(found, tuple) else (found,):
                if not (isinstance(value, int | float) and math.isclose(value, expected, rel_tol=_FP32_PRECISION)):
                    raise self._refusal(key, str(expected))

    def _refusal(self, key: str, needed: str) -> InputError:
        found = reprlib.repr(self._value(key))
        return InputError(f"{self._path} does not fit this model: its {key} is {found}, and v41 needs {needed}")

    def _value(self, key: str) -> Any:
        if key not in self._values:
            raise InputError(f"{self._path} lacks the key {key}")
        return self._values[key]
