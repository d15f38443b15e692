"""`python -m training FOLDER`."""

import os
from pathlib import Path
from typing import Annotated

import torch
import typer

from training.train import train
from v41.errors import InputError


def main(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder for the checkpoint.")],
    steps: Annotated[int, typer.Option(min=1)] = 2700,
    rows: Annotated[int, typer.Option(min=1, help="Rows of conversations in a step.")] = 16,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    workers: Annotated[int, typer.Option(min=0, help="Processes that write conversations.")] = 10,
) -> None:
    """Train the pocket model, on a GPU if there is one."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise typer.BadParameter(f"{folder} is not an empty folder")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads would not survive in the forked workers
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        train(folder, steps=steps, rows=rows, seed=seed, workers=workers, device=device)
    except InputError as error:
        raise typer.BadParameter(str(error)) from error


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(main)
    app()
