"""Cases for sampling."""

import math
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from v41.checkpoint.synth import RELEASE
from v41.checks.selftest.ops.case import FP32_BYTES, Case, Cost, Operands, Work
from v41.checks.selftest.ops.draw import Draw
from v41.checks.selftest.ops.rules import EXACT, Rule
from v41.checks.selftest.ops.table.sizes import CONTEXT, DECODE
from v41.ops.operands import SEQUENCE_ROWS, Draws, Rows
from v41.ops.sampling import BROKEN_LOGITS, MOST_DRAFTS, Constraints, SamplingParameters, mask_words

_SMALL_VOCABULARY = 4999  # several chunks, and a last word of the mask that is not full
_GAP = 3
_FAVOURITES = 8


class Logits(Enum):
    NORMAL = auto()  # spread like a model's
    FLAT = auto()  # top-p keeps most tokens, and many lie close to its cut
    TIED = auto()
    EQUAL = auto()
    STEEP = auto()  # fewer tokens have any chance than top-k would keep
    BROKEN = auto()  # in every other row

    def drawn(self, draw: Draw, rows: int, vocab_size: int) -> Tensor:
        spread = {Logits.FLAT: 0.05, Logits.EQUAL: 0, Logits.STEEP: 200, Logits.TIED: 1}.get(self, 3)
        logits = draw.normal(rows, vocab_size + _GAP, std=spread)
        logits[:, vocab_size:] = math.nan
        if self is Logits.TIED:
            logits.round_()
        if self is Logits.BROKEN:
            for row, value in zip(range(0, rows, 2), (math.nan, math.inf, -math.inf), strict=False):
                logits[row, (vocab_size - 1) // (row + 1)] = value
        return logits[:, :vocab_size]


@dataclass(frozen=True, kw_only=True)
class Sample(Case):
    """Samples tokens. The backends' masses differ by about 1e-7, which is the chance that their tokens do."""

    op = "sample"
    per_token = ("logits", "rows", "constraints")

    rows: int = SEQUENCE_ROWS
    vocab_size: int = _SMALL_VOCABULARY
    logits: Logits = Logits.NORMAL
    temperature: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    masked: bool = False  # the second row allows nothing
    penalised: bool = False
    slots: int = 1  # the rows take turns. Only the last slot has the options above; those before it are hotter

    @property
    def token_count(self) -> int:
        return self.rows

    @property
    def rules(self) -> dict[str, Rule]:
        return {"result": EXACT}

    @property
    def work(self) -> Work:
        return Work(self.rows * self.vocab_size * FP32_BYTES, 0)

    def operands(self, draw: Draw) -> Operands:
        rows, vocab_size = self.rows, self.vocab_size

        slots = self.slots

        def last_slot(value: float, others: float) -> Tensor:
            return torch.tensor([*[others] * (slots - 1), value], dtype=torch.float32, device=draw.device)

        logits = self.logits.drawn(draw, rows, vocab_size)
        if self.penalised:  # the drafts are among these, so that their penalties decide
            logits[:, :_FAVOURITES] = 15
        masks = draw.integers(-(2**31), 2**31, rows, mask_words(vocab_size)).int()
        masks[1:2] = 0
        drafts = draw.integers(0, _FAVOURITES, rows, MOST_DRAFTS).int()
        penalties = zip((1.1, 0.7, 0.4) if self.penalised else (1.0, 0.0, 0.0), (1.0, 0.0, 0.0), strict=True)
        parameters = SamplingParameters(
            Draws(draw.integers(-(2**63), 2**63 - 1, slots), last_slot(self.temperature, self.temperature + 1)),
            bias=draw.normal(slots, vocab_size, std=0.3 * self.penalised),
            uses=draw.integers(0, 6, slots, vocab_size).int(),
            penalties=torch.stack([last_slot(*pair) for pair in penalties], dim=1),
            log_min_p=last_slot(self.min_p, 0).log(),
            top_k=last_slot(self.top_k, 0).int(),
            top_p=last_slot(self.top_p, 1),
        )
        return {
            "logits": logits,
            "rows": Rows(draw.integers(0, CONTEXT, rows).int(), (draw.arange(rows) % slots).int(), CONTEXT),
            "parameters": parameters,
            "constraints": Constraints(
                masks if self.masked else torch.full_like(masks, -1),
                drafts.masked_fill(draw.arange(MOST_DRAFTS) >= draw.arange(rows)[:, None], -1),
            ),
        }


@dataclass(frozen=True, kw_only=True)
class AcceptDrafts(Case):
    op = "accept_drafts"
    per_token = ()

    rows: int = SEQUENCE_ROWS
    wrong: int | None = None  # the one row whose choice is not the next draft
    broken: int | None = None
    runs: tuple[int, ...] = ()  # the rows of each sequence before the last

    @property
    def token_count(self) -> int:
        return 1  # a round has one acceptance

    @property
    def rules(self) -> dict[str, Rule]:
        return {
            f"result.{name}": EXACT for name in ("accepted", "anchors.tokens", "anchors.positions", "anchors.slots")
        }

    @property
    def work(self) -> Work:
        return Work(3 * self.rows * torch.int32.itemsize, 0)

    def operands(self, draw: Draw) -> Operands:
        tokens = draw.integers(0, RELEASE.vocab_size - 1, self.rows + 1).int()
        choices = tokens[1:].clone()
        if self.wrong is not None:
            choices[self.wrong] += 1
        if self.broken is not None:
            choices[self.broken] = BROKEN_LOGITS
        positions = (draw.integers(0, CONTEXT - self.rows, 1) + draw.arange(self.rows)).int()
        counts = torch.tensor([*self.runs, self.rows - sum(self.runs)])
        slots = torch.arange(len(counts)).flip(0).repeat_interleave(counts).to(positions)
        rows = Rows(positions, slots, CONTEXT)
        return {"choices": choices, "tokens": tokens[:-1], "rows": rows, "sequences": len(counts)}


_TRUNCATIONS = ((0, 1.0), (0, 0.95), (0, 1e-30), (3, 1.0), (700, 1.0), (40, 0.5), (10**6, 0.3))

CASES: list[Case] = [
    Sample(rows=3, temperature=0.8, min_p=1e-4, top_k=50, top_p=0.9, masked=True, penalised=True, cost=Cost.QUICK),
    Sample(rows=2, temperature=0, logits=Logits.TIED, cost=Cost.QUICK),
    *(Sample(logits=logits, top_k=top_k, top_p=top_p) for logits in Logits for top_k, top_p in _TRUNCATIONS),
    *(Sample(logits=logits, temperature=0) for logits in Logits),
    *(Sample(temperature=temperature, masked=True, penalised=True) for temperature in (0, 0.01, 2)),
    *(Sample(temperature=3, min_p=min_p, top_p=top_p) for min_p in (0.2, 1.0) for top_p in (0.6, 1.0)),
    *(Sample(vocab_size=vocab_size, top_k=2, top_p=0.8) for vocab_size in (_FAVOURITES, 512, 2048)),
    Sample(rows=2, vocab_size=RELEASE.vocab_size, top_k=5000, top_p=0.95, logits=Logits.FLAT),
    *(
        Sample(vocab_size=RELEASE.vocab_size, logits=logits, top_k=90_000, top_p=0.7, masked=True, cost=Cost.GPU)
        for logits in Logits
    ),
    *(
        Sample(rows=rows, vocab_size=RELEASE.vocab_size, temperature=heat, top_k=k, top_p=p, cost=Cost.GPU, timed=True)
        for rows in DECODE
        for heat, k, p in ((0, 0, 1.0), (1, 0, 1.0), (1, 0, 0.95), (1, 40, 0.95))
    ),
    AcceptDrafts(cost=Cost.QUICK, timed=True),
    *(AcceptDrafts(wrong=row) for row in range(MOST_DRAFTS)),
    *(AcceptDrafts(broken=row) for row in (0, 3)),
    AcceptDrafts(wrong=1, broken=4),
    AcceptDrafts(rows=1),
    AcceptDrafts(rows=17, runs=(6, 1, 4), wrong=2, broken=7, cost=Cost.QUICK),
    Sample(rows=17, slots=3, temperature=0.5, min_p=0.01, top_k=5, top_p=0.8, penalised=True, in_round=True),
]
