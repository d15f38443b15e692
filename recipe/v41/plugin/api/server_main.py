"""The main module of the API server's process: what must happen before vLLM is imported.

A process that multiprocessing spawns imports its parent's main module first, as `__mp_main__`. That is how the torch
shim reaches spawned workers; forked ones inherit it.
"""

import gc
import sys

from v41.plugin.common.process_tree import lead_process_tree


def _prepare_for_vllm() -> None:
    from v41.plugin.compat.logs import configure_logs
    from v41.plugin.compat.torch_shim import apply_torch_shim

    apply_torch_shim()
    configure_logs()


def _main() -> None:
    lead_process_tree()  # ahead of the slow imports, during which Ctrl-C would print a traceback

    from v41.plugin.common.handover import Handover
    from v41.plugin.common.liveness import Liveness
    from v41.plugin.common.run_folder import RunFolder

    handover = Handover.model_validate_json(sys.stdin.buffer.read())
    folder = RunFolder(handover.run_folder)
    folder.die_with_launcher()
    liveness = Liveness(folder.processes)
    liveness.register("The API server")
    try:
        gc.disable()  # it would search the imports' objects again and again, for seconds in all
        _prepare_for_vllm()

        from v41.plugin.api.api_server import run_api_server

        gc.freeze()
        gc.enable()
        run_api_server(handover)
    finally:
        liveness.unregister()


if __name__ == "__main__":
    _main()
elif __name__ == "__mp_main__":
    _prepare_for_vllm()
