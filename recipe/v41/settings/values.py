"""Field types that take values as people write them, and the messages for those that they cannot take.

Flags, variables and config files all deliver text, so one set of rules serves the three. A validator's ValueError
completes the sentence "it must be ...".
"""

import difflib
import os
import re
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, SecretStr, TypeAdapter, ValidationError

from v41.errors import InputError

_BOOLEAN = TypeAdapter(bool)
_NUMBER = re.compile(r"(?P<digits>[0-9]{1,18}|[0-9]{1,3}(?:[,_][0-9]{3}){1,5}) ?(?P<suffix>[KM]?)")
_SUFFIXES = {"": 1, "K": 2**10, "M": 2**20}
_SIZE = re.compile(r"(?P<number>[0-9]{1,9}(?:\.[0-9]{1,9})?) ?(?P<prefix>[KMGT])(?P<suffix>IB|I|B|)")
_POWERS = {"K": 1, "M": 2, "G": 3, "T": 4}
_FRACTION = re.compile(r"(?P<number>[0-9]{1,3}|[0-9]{0,3}\.[0-9]{1,20}) ?(?P<percent>%?)")


def _on_or_off(raw: object) -> bool:
    try:
        return _BOOLEAN.validate_python(str(raw).strip())
    except ValidationError:
        raise ValueError("one of 1, on, true, yes or one of 0, off, false, no") from None


def _text(raw: object) -> str:
    if not isinstance(raw, str) or not raw.strip() or not raw.strip().isprintable():
        raise ValueError("one line of text, not empty")
    return raw.strip()


def _texts(raw: object) -> str | tuple[str, ...]:
    texts = tuple(dict.fromkeys(map(_text, raw if isinstance(raw, list | tuple) and raw else [raw])))
    return texts if len(texts) > 1 else texts[0]


def _secret(raw: object) -> str:
    key = raw.get_secret_value() if isinstance(raw, SecretStr) else raw
    # Anything else cannot travel in an HTTP header, so no client could ever be let in.
    if not isinstance(key, str) or not re.fullmatch(r"[!-~]+", key.strip()):
        raise ValueError("ASCII letters, digits and punctuation without spaces, not empty")
    return key.strip()


def _path(raw: object) -> str:
    if not isinstance(raw, str | Path) or not str(raw).strip() or "\0" in str(raw):
        raise ValueError("a path")
    try:
        os.fsencode(raw)
        return str(Path(raw).expanduser())
    except UnicodeError:
        raise ValueError("a path that this locale can spell; set LANG=C.UTF-8") from None
    except RuntimeError:
        raise ValueError("a path whose ~ stands for a known user's home") from None


def _fraction_or_auto(raw: object) -> float | str:
    word = str(raw).strip().lower()
    if word == "auto":
        return word
    if match := _FRACTION.fullmatch(word):
        fraction = Fraction(match["number"]) / (100 if match["percent"] else 1)
        if fraction <= 1:
            return float(fraction)
    raise ValueError("auto, or a fraction from 0 to 1, such as 0.4 or 40%")


def size_in_bytes(text: str, decimal_base: int = 1000, prefixes: str = "KMGT") -> int | None:
    """Parses a number and a unit, or returns None. 54G is binary, as it is to Docker and systemd."""
    match = _SIZE.fullmatch(text.strip().upper())
    if match is None or match["prefix"] not in prefixes:
        return None
    base = decimal_base if match["suffix"] == "B" else 1024
    return round(float(match["number"]) * int(base ** _POWERS[match["prefix"]]))


def _size(raw: object) -> int:
    """Parses a size. Only our own processes may omit the unit, as a user's `8` surely does not mean bytes."""
    word = str(raw).strip().upper()
    if word in ("0", "OFF", "NONE", "FALSE", "NO"):
        return 0
    if type(raw) is int and raw >= 2**10:
        return raw
    if (size := size_in_bytes(word)) is not None:
        return size
    raise ValueError("0, or a size with its unit, such as 8GiB or 500 MB")


def _size_or_auto(raw: object) -> int | str:
    try:
        return "auto" if str(raw).strip().lower() == "auto" else _size(raw)
    except ValueError as error:
        raise ValueError(f"auto, {error}") from None


def _path_or_auto(raw: object) -> Path | str | None:
    word = str(raw).strip().lower()
    if word in ("none", "off", "false", "no"):
        return None
    return word if word == "auto" else Path(_path(raw))


Size = Annotated[int, BeforeValidator(_size)]
SizeOrAuto = Annotated[int | Literal["auto"], BeforeValidator(_size_or_auto)]
PathAutoOrNone = Annotated[Literal["auto"] | Path | None, BeforeValidator(_path_or_auto)]
FractionOrAuto = Annotated[float | Literal["auto"], BeforeValidator(_fraction_or_auto)]
OnOff = Annotated[bool, BeforeValidator(_on_or_off)]
Text = Annotated[str, BeforeValidator(_text)]
TextOrTexts = Annotated[str | tuple[str, ...], BeforeValidator(_texts)]
Secret = Annotated[SecretStr, BeforeValidator(_secret)]
UserPath = Annotated[Path, BeforeValidator(_path)]


def whole_number(least: int, most: int | None = None) -> BeforeValidator:
    """A validator for `Annotated[int, ...]` that takes 524288, 524,288, 524_288 and 512K alike."""

    def validate(raw: object) -> int:
        if match := _NUMBER.fullmatch(str(raw).strip().upper()):
            number = int(re.sub("[,_]", "", match["digits"])) * _SUFFIXES[match["suffix"]]
            if least <= number and (most is None or number <= most):
                return number
        raise ValueError(f"a whole number from {least:,}" + (" up" if most is None else f" to {most:,}"))

    return BeforeValidator(validate)


def one_of(*choices: object) -> BeforeValidator:
    """A validator for `Annotated[Literal[...], ...]` that takes each choice in either case."""
    by_spelling = {str(choice): choice for choice in choices}

    def validate(raw: object) -> object:
        spelling = str(raw).strip().lower()
        if spelling not in by_spelling:
            raise ValueError(f"one of {', '.join(by_spelling)}")
        return by_spelling[spelling]

    return BeforeValidator(validate)


def parse_field(model: type[BaseModel], name: str, raw: object, label: str) -> object:
    """`raw` as a value of the field `name`. `label` is what the user called it: a flag, a variable, a file's key."""
    field = model.model_fields[name]
    try:
        return TypeAdapter(field.rebuild_annotation()).validate_python(raw)
    except ValidationError as error:
        found = repr(raw) if field.repr else "not usable"
        raise InputError(f"{label} is {found}; it must be {error.errors()[0]['ctx']['error']}") from None


def nearest(name: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]
