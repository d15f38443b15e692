"""Classes that vLLM wants registered and only inspects. They can go when a worker may declare these facts itself."""

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig


class ModelStub(nn.Module):
    """Tells vLLM's registry that the model generates text. It is never built."""

    def __init__(self, vllm_config: VllmConfig, prefix: str = "") -> None:
        raise NotImplementedError("v41's worker loads the model itself")

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        raise NotImplementedError

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        raise NotImplementedError


class DsparkConfig(SpeculatorConfig):
    """Tells vLLM that our worker proposes drafts. It then schedules them, masks them for a grammar and counts them."""

    base_method = "ngram"  # the built-in method for which vLLM loads no model
    speculator_class = "v41.engine.runner.Runner"  # only vLLM's own worker would build it
