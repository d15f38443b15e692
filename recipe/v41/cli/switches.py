"""`v41 switches`, and the reference page that it prints."""

import json
from typing import Annotated

import typer

from v41.cli.choices import as_json, print_table, switches_of
from v41.cli.options import ConfigOption, JsonOption, PhaseOption
from v41.settings.choices import gather, phase_defaults
from v41.settings.serve import PHASES
from v41.settings.switches import Switches, variable_name

_PAGE = """\
<!-- Made by `v41 switches --markdown > docs/switches.md` from recipe/v41/settings/switches.py. -->
# Switches

A switch chooses between ways of computing the same thing, for measuring one or for finding a fault. Set it in the
environment, or under `switches:` in a [config file](configuration.md#config-files):

```sh
VLLM_V41_CUDA_GRAPHS=0 v41 serve --model DIR
v41 switches    # each value and where it came from
```

| Variable | Config key | Default | Meaning |
|---|---|---|---|
{rows}

A value that does not fit is refused. An unknown `VLLM_V41_*` variable gets a warning with the nearest known name.
The server registers each switch in `vllm.envs`, and its workers read them there."""


def switches(
    phase: PhaseOption = None,
    config: ConfigOption = None,
    json_output: JsonOption = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the reference page.")] = False,
) -> None:
    """Show each VLLM_V41_* switch with its value and where that came from."""
    if markdown:
        print(reference_page())
        return
    choices = switches_of(gather({"phase": phase}, config))
    meanings = {variable_name(name): str(field.description) for name, field in Switches.model_fields.items()}
    if json_output:
        report = {name: entry | {"meaning": meanings[name]} for name, entry in as_json(choices).items()}
        print(json.dumps({"switches": report}, indent=2))
    else:
        print_table("Switch", choices, meanings)


def reference_page() -> str:
    rows = (
        f"| `{variable_name(name)}` | `{name}` | {_default(name)} | {field.description} |"
        for name, field in Switches.model_fields.items()
    )
    return _PAGE.format(rows="\n".join(rows))


def _default(switch: str) -> str:
    by_phase = {phase: int(phase_defaults(phase)[switch].value) for phase in PHASES}
    if len(set(by_phase.values())) == 1:
        return str(by_phase[PHASES[0]])
    return ", ".join(f"{value} in phase {phase}" for phase, value in by_phase.items())
