"""`v41 synth`: writes a checkpoint of random weights."""

import json
import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from v41.cli.options import JsonOption


class GeometryName(StrEnum):
    TINY = "tiny"
    RELEASE = "release"


class LayoutName(StrEnum):
    A = "a"
    B = "b"


def synth(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write. Existing files are never replaced.")],
    geometry: Annotated[
        GeometryName,
        typer.Option(
            metavar="tiny|release", help="With the drafter, tiny is 26 MB, and release 146 GB at its full depth."
        ),
    ] = GeometryName.TINY,
    layers: Annotated[
        int | None, typer.Option(metavar="N", help="Another depth, of 5 or more. Every layer role is kept.")
    ] = None,
    experts: Annotated[int | None, typer.Option(metavar="N", help="Another number of routed experts a layer.")] = None,
    full_engram: Annotated[
        bool, typer.Option("--full-engram", help="Give the Engram table the release's rows: 111 GB at its geometry.")
    ] = False,
    layout: Annotated[
        LayoutName,
        typer.Option(metavar="a|b", case_sensitive=False, help="a has four shards; b has six, as llama.cpp reads."),
    ] = LayoutName.B,
    drafter: Annotated[bool, typer.Option(help="Write a drafter too: 8 GB at the release's geometry.")] = True,
    seed: Annotated[int, typer.Option(metavar="N", help="The same seed gives the same weights, in either layout.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Write a checkpoint of random weights in the release's format. Its text is nonsense."""
    # Imported here so that `v41 --help` does not wait for numpy and gguf.
    from v41.checkpoint.progress import loading_bar
    from v41.checkpoint.synth import RELEASE, TINY, plan_checkpoint
    from v41.checkpoint.synth.geometries import with_experts, with_layers
    from v41.checkpoint.synth.hashing import RELEASE_BUCKETS, SMALL_BUCKETS
    from v41.checkpoint.synth.writer import check_destination, tensor_bytes, write_files

    model = TINY if geometry is GeometryName.TINY else RELEASE
    if layers is not None:
        model = with_layers(model, layers)
    if experts is not None:
        model = with_experts(model, experts)
    files = plan_checkpoint(
        model,
        layout="A" if layout is LayoutName.A else "B",
        seed=seed,
        engram_buckets=RELEASE_BUCKETS if full_engram else SMALL_BUCKETS,
        drafter=drafter,
    )
    check_destination(folder, files)  # before the bar appears
    with loading_bar(tensor_bytes(files), "Writing") as on_bytes:
        write_files(folder, files, on_bytes)

    paths = [folder.absolute() / file.name for file in files]
    size = sum(path.stat().st_size for path in paths)
    if as_json:
        report = {
            "path": str(paths[0]),
            "files": list(map(str, paths)),
            "bytes": size,
            "geometry": geometry.value,
            "layers": model.layers,
            "experts": model.experts,
            "layout": layout.name,
            "seed": seed,
            "drafter": str(paths[-1]) if drafter else None,
        }
        print(json.dumps(report, indent=2))
    else:
        print(f"Wrote {model.layers} layers of random weights to {folder}: {len(paths)} files, {decimal(size)}.")
        print(f"Serve them with: v41 serve --model {shlex.quote(str(folder))}")
