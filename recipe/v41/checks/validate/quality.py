"""Does the server compute the model? Its teacher-forced loss on known text says so, at the start and at depth."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import chain, pairwise
from math import ceil
from pathlib import Path
from random import Random
from statistics import fmean

from v41.checks.validate import published
from v41.checks.validate.check import Check, Table, figure
from v41.checks.validate.client import RequestError, printable
from v41.checks.validate.needle_task import filler
from v41.checks.validate.reply import Json
from v41.checks.validate.sizing import K, fitting_lengths, label
from v41.checks.validate.texts import PUBLISHED_TEXTS, are_published, read_text
from v41.errors import InputError

PIECE_IDS = 479  # these two are the published method's
PIECES_A_TEXT = 12
MARGIN = 0.03
_BOS = "<｜begin▁of▁sentence｜>"
_LONG_TOKENS = 128 * K
_MOST_CHARACTERS_A_TOKEN = 16  # so that little more of a huge file is read than can be scored
_FILLER_SENTENCES = 1024
_SAMPLES_A_BAND = 4
_JUMP = 0.25


@dataclass(frozen=True)
class PieceRow:
    text: str
    piece: int
    tokens: int
    loss: float


@dataclass(frozen=True)
class DepthRow:
    """The text's tokens at the positions from `start` up to `stop` of the long prompt."""

    start: int
    stop: int
    tokens: int
    loss: float
    sample_tokens: int
    change: float
    """The sample's loss here, less its loss in pieces of its own. How hard the text is cancels out."""

    @property
    def name(self) -> str:
        return f"{label(self.start) if self.start else 0} to {label(self.stop)}"

    @property
    def jumps(self) -> bool:
        return self.change > _JUMP and self.sample_tokens >= PIECE_IDS  # fewer tokens are too noisy


@dataclass(frozen=True)
class _Band:
    """A range of positions in the long prompt. The text fills it from `text_start` on, and filler before that."""

    start: int
    text_start: int
    stop: int


class Quality(Check[PieceRow]):
    name = "quality"
    title = "Loss on known text"

    def prepare(self) -> None:
        context = self.server.context
        if context and context < PIECE_IDS + 2:
            raise InputError(f"quality needs a context of {PIECE_IDS + 2} tokens or more, and this is {context}")
        self._longest = max(fitting_lengths(self.options.lengths, [_LONG_TOKENS], context, room=1))
        most_characters = _MOST_CHARACTERS_A_TOKEN * max(self._longest, PIECE_IDS * PIECES_A_TEXT)
        paths = [Path(path) for path in self.options.texts]
        names_differ = len({path.name for path in paths}) == len(paths)
        self._names = [printable(path.name if names_differ else str(path)) for path in paths]
        self._texts = [read_text(path, most_characters) for path in paths]
        self._on_published_texts = are_published(self._texts)
        self._mean_loss: float | None = None
        self.depths: list[DepthRow] = []

    async def run(self) -> None:
        self._bos = await self.server.encode(_BOS)
        if len(self._bos) != 1:
            raise RequestError(f"the server's tokenizer has no {_BOS}, with which each piece starts")
        encoded = [await self.server.encode(text) for text in self._texts]
        for name, ids in zip(self._names, encoded, strict=True):
            await self._score_text(name, ids)
            if self.failures:  # a mean over some of the pieces compares with nothing
                return
        self._mean_loss = _mean(self.rows)
        self._judge(self._mean_loss)
        await self._score_depths(list(chain(*encoded)))

    async def _score(self, ids: list[int]) -> list[float]:
        return await self.server.losses([*self._bos, *ids])

    async def _score_text(self, name: str, ids: list[int]) -> None:
        scored = ids[: PIECE_IDS * PIECES_A_TEXT]
        if len(ids) > len(scored) and not self._on_published_texts:
            self.note(f"The mean loss covers the first {len(scored):,} tokens of {name}.")
        for piece, start in enumerate(range(0, len(scored), PIECE_IDS)):
            with self.step(f"{name}, piece {piece + 1} of {ceil(len(scored) / PIECE_IDS)}"):
                losses = await self._score(scored[start : start + PIECE_IDS])
                self.rows.append(PieceRow(name, piece, len(losses), fmean(losses)))
            if self.failures:
                return

    def _judge(self, loss: float) -> None:
        if self._on_published_texts:
            self.note(published.LOSS_SOURCE)
            if loss < published.UNQUANTISED_LOSS - MARGIN:
                self.note("This is below even the unquantised model's loss, as if tokens could see those after them.")
        if (expected := self._expected()) is None:
            names = " and ".join(text.name for text in PUBLISHED_TEXTS)
            self.note(f"The loss was not judged: the published one is for {names} alone. --expect-loss gives your own.")
        elif loss > expected[1] + MARGIN:
            whose, nats = expected
            self.failures.append(f"the mean loss is {loss:.4f}, more than {MARGIN} above the {whose} {nats:g}")
            if self.options.expect_loss is None:
                self.note("Another quant or model has another loss; --expect-loss gives it.")

    def _expected(self) -> tuple[str, float] | None:
        """Whose figure the mean loss is held to, and that figure."""
        if self.options.expect_loss is not None:
            return "expected", self.options.expect_loss
        return ("published", published.LOSS) if self._on_published_texts else None

    async def _score_depths(self, ids: list[int]) -> None:
        # The user's own text is not stretched unasked, so that a short file makes a short run.
        stretch = self._on_published_texts or self.options.lengths
        length = self._longest if stretch else min(self._longest, 1 + len(ids))
        bands = _bands(length, len(ids))
        if len(bands) < 2:
            self.note(f"The loss by depth was not measured: it needs more than {label(K)} tokens of text and context.")
            return
        with self.step(f"a long prompt of {label(length)} tokens"):
            prompt = await self._long_prompt(ids, bands)
            losses = [0.0, *await self._score(prompt[1:])]  # by position, and BOS has no loss
            for band in bands:
                self.progress(f"{self.name}: short pieces from depths up to {label(band.stop)}")
                self.depths.append(await self._score_band(band, prompt, losses))
        if self.depths:
            self.note("The change is a sample's loss at that depth, less the same tokens' loss in short pieces.")
        if jumps := [row.name for row in self.depths if row.jumps]:
            self.note(
                f"The loss jumps at {', '.join(jumps)}: context should help, and here it costs over {_JUMP} nats a "
                "token. Try `v41 validate needle` at these lengths."
            )

    async def _long_prompt(self, ids: list[int], bands: Sequence[_Band]) -> list[int]:
        needed = sum(band.text_start - band.start for band in bands) - 1
        padding: list[int] = []
        rng = Random(0)
        while len(padding) < needed:
            padding += await self.server.encode(f"{' '.join(filler(rng, _FILLER_SENTENCES))}\n\n")
        if padding:
            self.note(f"The text has {len(ids):,} tokens, so it was spread through filler, which is not scored.")
        prompt, text_tokens, filler_tokens = list(self._bos), iter(ids), iter(padding)
        for band in bands:
            prompt += [next(filler_tokens) for _ in range(len(prompt), band.text_start)]
            prompt += [next(text_tokens) for _ in range(band.text_start, band.stop)]
        return prompt

    async def _score_band(self, band: _Band, prompt: list[int], losses: list[float]) -> DepthRow:
        starts = range(band.text_start, band.stop, PIECE_IDS)
        deep: list[float] = []
        alone: list[float] = []
        for start in starts[:: ceil(len(starts) / _SAMPLES_A_BAND)]:
            piece = slice(start, min(start + PIECE_IDS, band.stop))
            deep += losses[piece]
            alone += await self._score(prompt[piece])
        whole = losses[band.text_start : band.stop]
        return DepthRow(band.start, band.stop, len(whole), fmean(whole), len(deep), fmean(deep) - fmean(alone))

    def headline(self) -> str:
        if self._mean_loss is None:
            return "not every piece was scored"
        against = ", against the {} {:g}".format(*expected) if (expected := self._expected()) else ""
        jump = next((f"; it jumps at {row.name}" for row in self.depths if row.jumps), "")
        return f"mean loss {self._mean_loss:.4f}{against}{jump}"

    def summary(self) -> Json:
        theirs = {"mean_loss": published.LOSS, "source": published.LOSS_SOURCE}
        return {
            "mean_loss": self._mean_loss,
            "tokens": sum(row.tokens for row in self.rows),
            "fails_above": expected[1] + MARGIN if (expected := self._expected()) else None,
            "published": theirs if self._on_published_texts else None,
            "by_depth": [asdict(row) | {"jumps": row.jumps} for row in self.depths],
        }

    def table(self) -> Table:
        groups = [(name, [row for row in self.rows if row.text == name], None) for name in self._names]
        theirs = published.LOSS if self._on_published_texts else None
        total = [] if self._mean_loss is None else [("all", self.rows, theirs)]
        rows: list[tuple[str, ...]] = [
            (name, figure(len(own)), figure(sum(row.tokens for row in own)), figure(_mean(own), 4), figure(known, 3))
            for name, own, known in (*groups, *total)
            if own
        ]
        return Table(("text", "pieces", "tokens", "loss, nats", "published by others"), rows)

    def further_tables(self) -> list[Table]:
        rows: list[tuple[str, ...]] = [
            (row.name, figure(row.tokens), figure(row.loss, 3), f"{row.change:+.3f}", "yes" if row.jumps else "no")
            for row in self.depths
        ]
        return [Table(("depth", "tokens", "loss, nats", "change", "jump"), rows)] if rows else []


def _mean(rows: Sequence[PieceRow]) -> float:
    return fmean([row.loss for row in rows], weights=[row.tokens for row in rows])


def _bands(length: int, text_tokens: int) -> list[_Band]:
    """Bands that double from 1K on. A text too short to fill `length` is shared out evenly, at each band's end."""
    edges = [0, *(K << power for power in range(length.bit_length()) if K << power < length), length]
    if text_tokens < len(edges):
        return []
    bands = []
    for number, (start, stop) in enumerate(pairwise(edges)):
        even_share = text_tokens // (len(edges) - 1 - number)
        beyond_later_bands = text_tokens - (length - stop)
        taken = min(stop - max(start, 1), max(even_share, beyond_later_bands))  # position 0 is BOS
        bands.append(_Band(start, stop - taken, stop))
        text_tokens -= taken
    return bands
