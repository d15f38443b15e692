"""`v41 serve`."""

import json
import logging
from functools import partial
from typing import Annotated

import typer

from v41.cli.choices import as_json, print_table, switches_of
from v41.cli.options import ConfigOption, JsonOption, PhaseOption
from v41.errors import InputError
from v41.settings.choices import SETTING_NAMES, Choice, Choices, gather, to_settings
from v41.settings.fit import fit_to_machine, fit_to_model
from v41.settings.paths import cache_dir
from v41.settings.serve import MAX_CHUNK, ServeOptions
from v41.settings.vllm_args import check_vllm_args

logger = logging.getLogger(__name__)

_DEFAULT = ServeOptions()


def _option(metavar: str, meaning: str, default: object = None) -> object:
    # The default is only shown: a flag left out must stay None, or it would override the config file.
    return typer.Option(metavar=metavar, help=meaning if default is None else f"{meaning} Default: {default}.")


def serve(
    vllm_args: Annotated[
        list[str] | None, typer.Argument(metavar="-- VLLM_FLAGS", help="Passed on to vLLM's server.")
    ] = None,
    model: Annotated[str | None, _option("PATH", "The checkpoint's folder, or any of its shards.")] = None,
    demo: Annotated[bool, typer.Option("--demo", help="Serve a tiny built-in model, whose text is nonsense.")] = False,
    phase: PhaseOption = None,
    config: ConfigOption = None,
    device: Annotated[str | None, _option("auto|cpu|cuda", "Where the model runs.", _DEFAULT.device)] = None,
    tp: Annotated[str | None, _option("N", "Tensor-parallel ranks.", "the GPUs present, or 1 on a CPU")] = None,
    host: Annotated[str | None, _option("ADDRESS", "The address to listen on.", _DEFAULT.host)] = None,
    port: Annotated[str | None, _option("N", "The port to listen on.", _DEFAULT.port)] = None,
    api_key: Annotated[
        str | None, _option("KEY", "The key that clients must send. VLLM_API_KEY keeps it out of `ps`.")
    ] = None,
    served_model_name: Annotated[
        str | None, _option("NAME", "The model's name in the API.", _DEFAULT.served_model_name)
    ] = None,
    max_model_len: Annotated[
        str | None, _option("TOKENS", "The longest prompt and reply together, such as 128K.", "the phase's")
    ] = None,
    chunk: Annotated[
        str | None, _option("TOKENS", f"Prompt tokens in one pass, up to {MAX_CHUNK}.", _DEFAULT.chunk)
    ] = None,
    thinking: Annotated[
        bool | None,
        typer.Option("--thinking/--no-thinking", help="For chat requests that do not say. Default: the phase's."),
    ] = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="If vLLM is missing, print the command instead of installing it.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and show the settings and their origins; start nothing.")
    ] = False,
    json_output: JsonOption = False,
) -> None:
    """Serve a checkpoint over the OpenAI API."""
    if demo and model is not None:
        raise InputError("--demo serves its own model; pass either --demo or --model")
    if json_output and not dry_run:
        raise InputError("--json needs --dry-run")
    flags = {
        "phase": phase,
        "model": model,
        "device": device,
        "tp": tp,
        "host": host,
        "port": port,
        "api_key": api_key,
        "served_model_name": served_model_name,
        "max_model_len": max_model_len,
        "chunk": chunk,
        "thinking": thinking,
        "vllm_args": vllm_args or None,
    }
    choices = gather(flags, config)
    _check_vllm_args(choices["vllm_args"].value)
    if not (demo or dry_run or choices["model"].value):
        raise InputError("there is no model to serve; pass --model PATH, or --demo for a tiny built-in one")

    choices = fit_to_machine(choices)
    if demo:
        choices |= {"model": _demo_model()}
    if choices["model"].value:
        choices = _fit_to_checkpoint(choices)

    if dry_run:
        _show(choices, json_output)
    else:
        raise typer.Exit(_run(choices, demo=demo, offline=offline))


def _check_vllm_args(arguments: tuple[str, ...]) -> None:
    """Here as well as at launch, so that a dry run refuses what a real one would."""
    from v41.plugin.vllm_flags import check_user_flags

    check_vllm_args(arguments)
    check_user_flags(arguments)


def _demo_model() -> Choice:
    from v41.checkpoint.synth import demo_checkpoint

    logger.warning("the demo model is tiny and its weights are random, so its text is nonsense")
    return Choice(demo_checkpoint(cache_dir()), "flag", "--demo")


def _fit_to_checkpoint(choices: Choices) -> Choices:
    from v41.checkpoint.files import open_checkpoint
    from v41.checkpoint.slices import check_world_size

    model = choices["model"]
    geometry = open_checkpoint(model.value).geometry
    fitted = fit_to_model(choices, geometry.context_length, partial(check_world_size, geometry))
    return fitted | {"model": Choice(model.value.absolute(), model.origin, model.detail)}


def _show(choices: Choices, json_output: bool) -> None:
    settings = {name: choices[name] for name in SETTING_NAMES}
    if json_output:
        print(json.dumps({"settings": as_json(settings), "switches": as_json(switches_of(choices))}, indent=2))
    else:
        print_table("Setting", settings | switches_of(choices))


def _run(choices: Choices, *, demo: bool, offline: bool) -> int:
    from v41.plugin.install import ensure_vllm

    ensure_vllm(offline)

    from v41.plugin import launch  # Only now may anything import vLLM.

    return launch.serve(to_settings(choices, demo=demo))
