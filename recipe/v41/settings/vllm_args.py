"""Checks the arguments that are passed on to vLLM."""

from collections.abc import Sequence

from v41.errors import InputError

# The workers are sized from our settings. Changed behind their back, one of these would make server and model disagree.
_OURS_INSTEAD = {
    "--api-key": "--api-key",
    "--host": "--host",
    "--max-model-len": "--max-model-len",
    "--max-num-batched-tokens": "--chunk",
    "--model": "--model",
    "--port": "--port",
    "--served-model-name": "--served-model-name",
    "--tensor-parallel-size": "--tp",
    "-tp": "--tp",
}


def check_vllm_args(arguments: Sequence[str]) -> None:
    if arguments and not arguments[0].startswith("-"):
        raise InputError(f"{arguments[0]!r} is not a flag; a checkpoint goes after --model, and vLLM's flags after --")
    for argument in arguments:
        flag = argument.partition("=")[0].replace("_", "-")
        if flag in _OURS_INSTEAD:
            raise InputError(f"v41 sets vLLM's {flag} itself; pass {_OURS_INSTEAD[flag]} to `v41 serve`, before any --")
