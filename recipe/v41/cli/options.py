"""Options that several commands take. Settings stay text here, so that they are parsed as in a config file."""

from pathlib import Path
from typing import Annotated

import typer

PhaseOption = Annotated[
    str | None,
    typer.Option("--phase", metavar="2|3", help="2: 16K tokens. 3, the default: 512K tokens, thinking on."),
]
ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="A YAML file of settings. Flags and the environment override it."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
