"""What vLLM's registry inspects in order to learn that the model generates text. It is never built."""

from torch import Tensor, nn
from vllm.config import VllmConfig


class ModelStub(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str = "") -> None:
        raise NotImplementedError("v41's worker loads the model itself")

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        raise NotImplementedError

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        raise NotImplementedError
