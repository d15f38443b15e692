"""A drafter's sizes, and the tensors that they call for."""

from dataclasses import dataclass, replace

from v41.checkpoint.catalog import Shape, tensor_shapes
from v41.checkpoint.geometry import Geometry

BLOCK = 5
"""The tokens that the released drafter proposes in a round, and the most that a decode step can verify."""

EXPERTS_PER_TOKEN = 3
NOISE_TOKEN = "<｜System｜>"

PROJECTION = "fc.weight"
PROJECTION_NORM = "enc.output_norm.weight"
OUTPUT_NORM = "output_norm.weight"
CONFIDENCE = "conf_proj.weight"
MARKOV_EMBEDDING = "markov_w1.weight"
MARKOV_HEAD = "markov_w2.weight"
BORROWED = ("token_embd.weight", "output.weight")


@dataclass(frozen=True)
class DrafterGeometry:
    stages: Geometry  # the stages, as the layers of a model
    block: int  # B
    noise_token: int
    tap_layers: tuple[int, ...]  # the target model's layers whose inputs the drafter reads, in order
    markov_rank: int

    def tensor_shapes(self) -> dict[str, Shape]:
        """Names and torch shapes, as in the GGUF form."""
        width, markov = self.stages.hidden_size, (self.stages.vocab_size, self.markov_rank)
        shapes = {name: shape for name, shape in tensor_shapes(self.stages).items() if name not in BORROWED}
        return shapes | {
            PROJECTION: (width, len(self.tap_layers) * width),
            PROJECTION_NORM: (width,),
            CONFIDENCE: (1, width + self.markov_rank),
            MARKOV_EMBEDDING: markov,
            MARKOV_HEAD: markov,
        }


def stages_for(model: Geometry, stages: int, experts: int, experts_per_token: int) -> Geometry:
    """The geometry of a drafter's stages. Each is like a window-only layer of `model`, with experts of its own."""
    return replace(
        model,
        compress_ratios=(0,) * stages,
        kv_source_layers=(),
        index_source_layers=(),
        candidate_source_layer=None,
        engram_layers=(),
        experts=experts,
        experts_per_token=experts_per_token,
    )
