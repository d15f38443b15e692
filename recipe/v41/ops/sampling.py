"""The ops that turn logits into tokens."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from v41.ops.operands import SEQUENCE_ROWS, Draws, Rows

MOST_DRAFTS = SEQUENCE_ROWS - 1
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
    """What all rows of a request share, by its slot. It is on the device, so one graph serves every request."""

    draws: Draws
    bias: Tensor  # [slots, V]
    uses: Tensor  # int32 [slots, V], up to the sequence's first row
    penalties: Tensor  # [slots, 3]: repetition, frequency, presence
    log_min_p: Tensor  # [slots]
    top_k: Tensor  # int32 [slots]; 0 keeps every token
    top_p: Tensor  # [slots], above 0

    def __getitem__(self, slot: int) -> "SamplingParameters":
        """Views of one slot's parameters, without the slot axis."""
        own = self.bias, self.uses, self.penalties, self.log_min_p, self.top_k, self.top_p
        return SamplingParameters(self.draws[slot], *(tensor[slot] for tensor in own))


@dataclass(frozen=True)
class Constraints:
    """What each row has for itself."""

    masks: Tensor  # int32 [T, words]: bit t % 32 of word t // 32 is set if token t is allowed
    drafts: Tensor  # int32 [T, 5]: the reply's tokens before this row's choice that `uses` lacks, padded with -1

    def __getitem__(self, part: slice) -> "Constraints":
        return Constraints(self.masks[part], self.drafts[part])


@dataclass(frozen=True)
class Anchors:
    """For each sequence of a round, the token that the next round starts from. Each field is int32 [sequences]."""

    tokens: Tensor  # 0 if none could be chosen
    positions: Tensor
    slots: Tensor


@dataclass(frozen=True)
class Acceptance:
    accepted: Tensor  # int32 [sequences]: how many drafts
    anchors: Anchors


class SamplingOps(ABC):
    @abstractmethod
    def sample(self, logits: Tensor, rows: Rows, parameters: SamplingParameters, constraints: Constraints) -> Tensor:
        """int32 [T]: the token that follows each of `rows`, or one of the two failures.

        In vLLM's order: mask, bias, penalties, temperature, min-p, top-k with its ties, top-p. Of what is left, the
        token is the first with the highest sum of score and Gumbel noise. At temperature 0 there is no noise.
        """

    @abstractmethod
    def accept_drafts(self, choices: Tensor, tokens: Tensor, rows: Rows, sequences: int) -> Acceptance:
        """Each sequence's rows are an anchor, then drafts. A draft is accepted if the row before has chosen it.

        A draft whose own row has failed is not accepted, but becomes the anchor. So only a sequence's first row fails.
        """
