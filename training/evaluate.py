"""How well the model does on conversations that it has not seen, and how far it is from failing at full length."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from training.batches import NONE, Batch, Batches
from training.chat_tasks import copying
from training.conversations import TASKS, THINKING_MODES, alone
from training.drafter import draft
from training.geometry import POCKET
from training.losses import COPYING_LAYERS, NEEDLE, global_weights, on_filler
from training.network import forward
from training.ordinary import SENTENCES


@torch.no_grad()
def evaluate(tensors: Mapping[str, Tensor], batches: Iterable[Batch]) -> str:
    """Sums up the results in a line. A conversation is right if every reply token is the likeliest one."""
    right: dict[int, list[bool]] = defaultdict(list)
    leads, strays, accepted = [], [], []
    for batch in batches:
        result = forward(tensors, batch)
        for task, is_right in _verdicts(batch, result.logits):
            right[task].append(is_right)

        answering = (batch.task == NEEDLE) & (batch.source != NONE)
        for layer in COPYING_LAYERS:
            rows, scores = result.rows[POCKET.kv_source(layer)], result.scores[layer]
            rival = scores.masked_fill(~(rows.visible & (rows.crowding > 0)), -torch.inf).amax(2)
            leads.append((scores.gather(2, batch.source.clamp(min=0)[..., None])[..., 0] - rival)[answering])
        for layer, weights in global_weights(batch, result).items():
            strays.append(on_filler(result, layer, weights)[batch.task == NEEDLE])
        drafts = draft(tensors, batch, result)
        accepted.append((drafts.logits.argmax(-1) == drafts.wanted.argmax(-1))[drafts.in_reply > 0])

    shares = ", ".join(f"{name} {sum(right[task])}/{len(right[task])}" for task, name in enumerate(TASKS))
    lead = min(torch.cat(leads).tolist(), default=torch.nan)
    return (
        f"right: {shares}; a needle's least lead over filler in index score {lead:.1f}; "
        f"mean weight on filler {torch.cat(strays).mean():.1e}; drafts right {torch.cat(accepted).float().mean():.0%}"
    )


def ordinary_sentences(batches: Batches) -> Batch:
    """A batch with a request to copy each of SENTENCES, with thinking and without."""
    exchanges = [copying("Repeat this: ", sentence) for sentence in SENTENCES]
    return batches.of(alone("repetition", exchange, mode) for exchange in exchanges for mode in THINKING_MODES)


@torch.no_grad()
def share_right(tensors: Mapping[str, Tensor], batch: Batch) -> str:
    verdicts = [is_right for _, is_right in _verdicts(batch, forward(tensors, batch).logits)]
    return f"{sum(verdicts)}/{len(verdicts)}"


def _verdicts(batch: Batch, logits: Tensor) -> Iterator[tuple[int, bool]]:
    """Each conversation's task, and whether it is right."""
    wrong = batch.taught & (logits.argmax(-1) != batch.tokens.roll(-1, 1))
    mistakes = torch.zeros_like(batch.task).scatter_add(1, batch.conversation, wrong.long())
    tasks = torch.full_like(batch.task, NONE).scatter(1, batch.conversation, batch.task)
    return zip(tasks[tasks != NONE].tolist(), (mistakes[tasks != NONE] == 0).tolist(), strict=True)
