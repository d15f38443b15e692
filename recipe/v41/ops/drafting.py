"""The drafter's own ops. R is its Markov rank, V this rank's share of the vocabulary, and S counts sequences."""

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
        self, logits: Tensor, embeddings: Tensor, markov: Markov, positions: Tensor, slots: Tensor, draws: Draws
    ) -> Tensor:
        """Adds the Markov term of `embeddings` [S, R] to `logits` [S, V]. Gives proposals for `positions` int32 [S].

        The best score wins, and of equal ones the lower id. A score is logit / temperature plus the verifier's noise,
        or at temperature 0 the logit. A NaN beats every other score. Only `slots` need be contiguous.
        """

    @abstractmethod
    def choose_draft(self, proposals: Tensor, tokens: Tensor, embeddings: Tensor) -> None:
        """Writes each sequence's best of `proposals` [S, ranks, 2 + R] to `tokens` int32 [S] and `embeddings` [S, R].

        If any score is NaN they are NO_DRAFT and NaN, which makes every later score NaN too.
        """

    @abstractmethod
    def judge_drafts(
        self, stream: ResidualStream, embeddings: Tensor, drafts: Tensor, projection: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns h [T, D] and each draft's confidence [T], from `embeddings` [T, R] and `projection` [D + R]."""
