"""The ops that turn logits into tokens."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from v41.ops.operands import DECODE_ROWS, Draws

MOST_DRAFTS = DECODE_ROWS - 1
MASK_WORD_BITS = 32

# What `sample` gives in place of a token. sample.cu uses the same numbers.
BROKEN_LOGITS = -1
NO_TOKEN_ALLOWED = -2

# What an occurrence adds to a token's `uses`.
PROMPT_USE = 1  # however often
REPLY_USE = 2


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // MASK_WORD_BITS)


@dataclass(frozen=True)
class SamplingParameters:
    """What all rows of a request share. All of it is on the device, so one captured graph serves every request."""

    draws: Draws
    bias: Tensor  # [V]
    uses: Tensor  # int32 [V], up to the first row
    penalties: Tensor  # [3]: repetition, frequency, presence
    log_min_p: Tensor  # [1]
    top_k: Tensor  # int32 [1]; 0 keeps every token
    top_p: Tensor  # [1], above 0


@dataclass(frozen=True)
class Constraints:
    """What each row has for itself."""

    masks: Tensor  # int32 [T, words]: bit t % 32 of word t // 32 is set if token t is allowed
    drafts: Tensor  # int32 [T, 5]: the reply's tokens before this row's choice that `uses` lacks, padded with -1

    def __getitem__(self, part: slice) -> "Constraints":
        return Constraints(self.masks[part], self.drafts[part])


@dataclass(frozen=True)
class Acceptance:
    """Each is int32 [1]."""

    accepted: Tensor  # how many drafts
    anchor: Tensor  # the token after them; 0 if none could be chosen
    position: Tensor  # the anchor's


class SamplingOps(ABC):
    @abstractmethod
    def sample(
        self, logits: Tensor, positions: Tensor, parameters: SamplingParameters, constraints: Constraints
    ) -> Tensor:
        """int32 [T]: the token that follows each of `positions`, or one of the two failures.

        In vLLM's order: mask, bias, penalties, temperature, min-p, top-k with its ties, top-p. Of what is left, the
        token is the first with the highest sum of score and Gumbel noise. At temperature 0 there is no noise.
        """

    @abstractmethod
    def accept_drafts(self, choices: Tensor, tokens: Tensor, positions: Tensor) -> Acceptance:
        """For one sequence's rows: an anchor, then drafts. A draft is accepted if it is the choice of the row before.

        A draft whose own row has failed is not accepted, but becomes the anchor. So only a first row can fail a round.
        """
