"""What the launcher tells the API server. It goes through a pipe, because it holds the key."""

import socket
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from v41.plugin.common.run_folder import RunFolder
from v41.plugin.common.vllm_flags import vllm_arguments
from v41.settings.serve import ServeSettings


class Handover(BaseModel):
    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    vllm_arguments: list[str]
    thinking: bool
    api_key: str | None = Field(repr=False)
    run_folder: Path
    listener_fd: int

    @staticmethod
    def of(settings: ServeSettings, folder: RunFolder, listener: socket.socket, worker_json: str) -> "Handover":
        return Handover(
            vllm_arguments=vllm_arguments(settings, folder, worker_json),
            thinking=settings.thinking,
            api_key=settings.api_key.get_secret_value() if settings.api_key else None,
            run_folder=folder.path,
            listener_fd=listener.fileno(),
        )
