"""The drafter's own ops. R is its Markov rank, and V this rank's share of the vocabulary."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from v41.ops.matrix import Matrix
from v41.ops.operands import Draws, ResidualStream

NO_DRAFT = -1

NO_CONFIDENCE = -100.0
"""The confidence of NO_DRAFT, which also replaces a NaN. Its sigmoid is as good as zero."""

PROPOSAL_HEADER = 2
"""A proposal is FP32 [2 + R]: a score, a token id, and that token's Markov embedding."""


@dataclass(frozen=True)
class Markov:
    """This rank's rows of the Markov head, both BF16 [V, R]."""

    embed: Matrix
    head: Matrix
    first_token: int


class DraftingOps(ABC):
    @abstractmethod
    def tap_stream(self, stream: ResidualStream, out: Tensor) -> None:
        """Writes the mean of the copies to `out` [T, D], whose rows may lie any distance apart."""

    @abstractmethod
    def propose_draft(
        self, logits: Tensor, embedding: Tensor, markov: Markov, position: Tensor, draws: Draws
    ) -> Tensor:
        """Adds the Markov term of `embedding` [R] to `logits` [V], and proposes a token for `position` int32 [1].

        The best score wins, and of equal ones the lower id. A score is logit / temperature plus the verifier's noise,
        or at temperature 0 the logit. A NaN beats every other score.
        """

    @abstractmethod
    def choose_draft(self, proposals: Tensor, token: Tensor, embedding: Tensor) -> None:
        """Writes the best of the ranks' `proposals` [ranks, 2 + R] to `token` int32 [1] and `embedding` [R].

        If any score is NaN they are NO_DRAFT and NaN, which makes every later score NaN too.
        """

    @abstractmethod
    def judge_drafts(
        self, stream: ResidualStream, embeddings: Tensor, drafts: Tensor, projection: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns h [B, D] and each draft's confidence [B], from `embeddings` [B, R] and `projection` [D + R]."""
