"""What the launcher tells the API server. It goes through a pipe, because it holds the key."""

import socket
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from v41.plugin.common.access import Access
from v41.plugin.common.run_folder import RunFolder
from v41.plugin.common.vllm_flags import vllm_arguments
from v41.settings.serve import ServeSettings


class Handover(BaseModel):
    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    vllm_arguments: list[str]
    thinking: bool
    access: Access
    run_folder: Path
    listener_fd: int

    @staticmethod
    def of(
        settings: ServeSettings, folder: RunFolder, listener: socket.socket, access: Access, worker_json: str
    ) -> "Handover":
        return Handover(
            vllm_arguments=vllm_arguments(settings, folder, worker_json),
            thinking=settings.thinking,
            access=access,
            run_folder=folder.path,
            listener_fd=listener.fileno(),
        )
