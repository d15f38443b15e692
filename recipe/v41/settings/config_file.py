"""Reads a YAML config file into text, leaving each value's meaning to its field.

YAML's own typing would turn a key of 0123 into 83 and a model named 4.10 into 4.1, so we walk its nodes instead.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import yaml
from yaml.reader import ReaderError

from v41.errors import InputError
from v41.settings.serve import ServeOptions
from v41.settings.switches import PREFIX, Switches
from v41.settings.values import nearest

VERSION = 1
_MAX_BYTES = 2**20
_NULL = "tag:yaml.org,2002:null"
_QUOTED_WORD = re.compile(r" '[^'<][^']+'")
_HINTS = {
    r"^\ufeff? *```": "is a Markdown fence; remove it",
    r"^[^#\n]*\t": "has a tab; use spaces",
    r"^[^#\n]*\xa0": "has a no-break space; type a plain one",
}
_LIST_KEYS = ("allowed_hosts", "served_model_name", "vllm_args")


@dataclass(frozen=True)
class RawValue:
    raw: str | list[str]
    label: str  # the file, the line and the key as the user spelt it


@dataclass(frozen=True)
class _Item:
    node: yaml.Node
    label: str


def read_config(path: Path) -> dict[str, RawValue]:
    """The file's settings and switches by field name. Most keys without a value are left out."""
    items = _items(_compose(path), path, str(path))
    # First, so that a newer file is refused for its version and not for a key that this v41 has yet to learn.
    if version := items.pop("version", None):
        _check_version(version)
    for name, item in items.items():
        if name in Switches.model_fields:
            raise InputError(f"{item.label} is a switch; put it under `switches:`")
        _check_known(name, item, ServeOptions.model_fields, "setting")
    if section := items.pop("switches", None):
        for name, item in _items(section.node, path, section.label).items():
            _check_known(name, item, Switches.model_fields, "switch")
            items[name] = item
    if "api_key" in items and items["api_key"].node.tag == _NULL:
        # YAML reads a key that starts with # or & as nothing, and taking that for "unset" would leave the server open.
        raise InputError(f"{items['api_key'].label} has no value; put the key in quotes, or remove the line")
    return {name: RawValue(_raw(name, item), item.label) for name, item in items.items() if item.node.tag != _NULL}


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the config file {path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise InputError(f"{path} is not a config file: it has more than {_MAX_BYTES:,} bytes")
    return data


def _compose(path: Path) -> yaml.Node | None:
    try:
        root: yaml.Node | None = yaml.compose(_read(path), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # Neither the line nor a word of it is shown: it may hold the API key.
        problem, mark = _QUOTED_WORD.sub("", str(error.problem)), error.problem_mark
        line, hint = (f", line {mark.line + 1}", _hint(mark.buffer or "")) if mark else ("", "")
        raise InputError(f"{path}{line}: not valid YAML: {problem}{hint}") from None
    except ReaderError as error:
        raise InputError(
            f"{path} has a control character or is not UTF-8 text (at position {error.position}); save it as UTF-8"
        ) from None
    except (ValueError, OverflowError):
        raise InputError(f"{path} is not valid YAML: it holds a bad escape") from None
    except RecursionError:
        raise InputError(f"{path} is not a config file: it nests too deeply") from None
    return root


def _hint(text: str) -> str:
    """Names what editors and web pages put into a file unseen."""
    for pattern, advice in _HINTS.items():
        if match := re.search(pattern, text, re.MULTILINE):
            line = text.count("\n", 0, match.start()) + 1
            return f". Line {line} {advice}"
    return ""


def _items(node: yaml.Node | None, path: Path, label: str) -> dict[str, _Item]:
    if node is None or node.tag == _NULL:
        return {}
    if not isinstance(node, yaml.MappingNode):
        raise InputError(f"{label} must hold `key: value` lines, with a space after each colon")
    items: dict[str, _Item] = {}
    for key, value in node.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"{place}: a key must be a name")
        name = key.value.lower().replace("-", "_").removeprefix(PREFIX.lower())
        if name in items:
            raise InputError(f"{place}: {key.value} is set twice")
        items[name] = _Item(value, f"{place}: {key.value}")
    return items


def _check_version(item: _Item) -> None:
    found = _raw("version", item)
    if found != str(VERSION):
        raise InputError(
            f"{item.label} is {found!r}; this v41 reads version {VERSION}, and a newer file needs a newer v41"
        )


def _check_known(name: str, item: _Item, known: Collection[str], kind: str) -> None:
    if name not in known:
        raise InputError(f"{item.label} is not a {kind}; the nearest is {nearest(name, known)}")


def _raw(name: str, item: _Item) -> str | list[str]:
    node = item.node
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    if name not in _LIST_KEYS:
        raise InputError(f"{item.label} must be a single value")
    if isinstance(node, yaml.SequenceNode) and all(isinstance(element, yaml.ScalarNode) for element in node.value):
        return [element.value for element in node.value]
    raise InputError(f"{item.label} must be a list of single values; put quotes round one that is JSON")
