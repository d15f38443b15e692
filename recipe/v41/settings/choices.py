"""Each setting's and switch's value with its origin, by precedence: flag, environment, config file, phase, default."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from v41.settings.config_file import read_config
from v41.settings.environment import variable
from v41.settings.paths import resource_dir, user_path
from v41.settings.serve import ServeOptions, ServeSettings
from v41.settings.switches import Switches, variable_name, warn_of_unknown_variables
from v41.settings.values import parse_field

Origin = Literal["flag", "environment", "config", "phase", "default", "machine", "model"]

SETTING_NAMES = tuple(name for name in ServeOptions.model_fields if name != "switches")
SWITCH_NAMES = tuple(Switches.model_fields)
KEY_VARIABLE = "VLLM_API_KEY"
_VARIABLES = {"api_key": KEY_VARIABLE} | {name: variable_name(name) for name in SWITCH_NAMES}


@dataclass(frozen=True)
class Choice:
    value: Any
    origin: Origin
    detail: str = ""  # which flag, variable or line gave it, or why it was worked out so


Choices = dict[str, Choice]


def gather(flags: Mapping[str, object], config: Path | None = None) -> Choices:
    """A choice for every setting and switch. `flags` has raw values by field name, with None for those not given."""
    warn_of_unknown_variables()
    defaults = _defaults()
    given = (
        (_from_file(user_path(str(config), "--config"), "config") if config else {})
        | _from_environment()
        | _from_flags(flags)
    )
    phase = (defaults | given)["phase"]
    return phase_defaults(phase.value) | {"phase": phase} | given


def phase_defaults(phase: int) -> Choices:
    """What holds in `phase` when the user sets nothing."""
    in_file = _from_file(resource_dir("configs") / f"phase{phase}.yaml", "phase")
    return _defaults() | {name: Choice(choice.value, "phase", f"phase {phase}") for name, choice in in_file.items()}


def to_settings(choices: Choices, *, dummy: bool = False) -> ServeSettings:
    """The server's settings. `choices` must have been fitted to the machine and the model."""
    values = {name: choices[name].value for name in SETTING_NAMES}
    one_at_a_time = values["max_num_seqs"] == 1 and choices["max_num_seqs"].origin != "machine"
    return ServeSettings(**values, dummy=dummy, one_at_a_time=one_at_a_time, switches=to_switches(choices))


def to_switches(choices: Choices) -> Switches:
    return Switches(**{name: choices[name].value for name in SWITCH_NAMES})


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _defaults() -> Choices:
    settings = {name: Choice(ServeOptions.model_fields[name].default, "default") for name in SETTING_NAMES}
    return settings | {name: Choice(value, "default") for name, value in Switches()}


def _parse(name: str, raw: object, origin: Origin, label: str) -> Choice:
    model = Switches if name in SWITCH_NAMES else ServeOptions
    return Choice(parse_field(model, name, raw, label), origin, label)


def _from_flags(flags: Mapping[str, object]) -> Choices:
    labels = {name: flag_name(name) for name in flags} | {"vllm_args": "the list after --"}
    return {name: _parse(name, raw, "flag", labels[name]) for name, raw in flags.items() if raw is not None}


def _from_environment() -> Choices:
    found = {name: variable(label) for name, label in _VARIABLES.items()}
    return {name: _parse(name, raw, "environment", _VARIABLES[name]) for name, raw in found.items() if raw is not None}


def _from_file(path: Path, origin: Origin) -> Choices:
    choices = {name: _parse(name, entry.raw, origin, entry.label) for name, entry in read_config(path).items()}
    for name, choice in choices.items():
        if isinstance(choice.value, Path):
            choices[name] = Choice(path.absolute().parent / choice.value, origin, choice.detail)
    return choices
