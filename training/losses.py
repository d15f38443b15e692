"""What is taught: the replies, where to look for them, what to leave alone, and the drafts."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from training.batches import NONE, Batch
from training.conversations import TASKS
from training.drafter import Drafts
from training.geometry import POCKET
from training.layers import MASKED, SINK_COLUMNS
from training.network import Pass

NEEDLE, _OTHER_NEEDLE = map(list(TASKS).index, ("needle", "other needle"))
COPYING_LAYERS = tuple(layer for layer, ratio in enumerate(POCKET.compress_ratios) if ratio == 1)
"""The layers whose first head is taught to read the global row that a token is copied from."""

WEIGHTS = {"reply": 1.0, "look back": 0.05, "source": 0.25, "filler": 0.005, "index": 1.0, "draft": 1.0}

_LOOK_BACK_HEADS = 3
_INDEX_CROWDING = 12.0  # to an indexer a row of filler counts e^12 times: more than a full context has of its like
_NEGLIGIBLE_WEIGHT = 1e-3


def losses(batch: Batch, result: Pass, drafts: Drafts) -> dict[str, Tensor]:
    replies = cross_entropy(result.logits.flatten(0, 1), batch.tokens.roll(-1, 1).flatten(), reduction="none")
    weights = global_weights(batch, result)
    return {
        "reply": _mean(replies.view_as(batch.taught), batch.taught),
        "look back": _look_back(batch, result),
        "source": sum(_source(batch, result.attention[layer]) for layer in COPYING_LAYERS),
        "filler": sum(_filler(batch, on_filler(result, layer, weight)) for layer, weight in weights.items()),
        "index": sum(_index(batch, result, source, weights) for source in POCKET.index_source_layers),
        "draft": _draft(drafts),
    }


def global_weights(batch: Batch, result: Pass) -> dict[int, Tensor]:
    """[batch, tokens, rows]: the weight that a layer's heads together would give each global row, if it were picked."""
    first = SINK_COLUMNS + batch.tokens.shape[1]
    reading = (layer for layer, ratio in enumerate(POCKET.compress_ratios) if ratio)
    return {layer: result.attention[layer].softmax(-1).sum(2)[..., first:].float() for layer in reading}


def on_filler(result: Pass, layer: int, weights: Tensor) -> Tensor:
    return (weights * (result.rows[POCKET.kv_source(layer)].crowding > 0)).sum(-1)


def _mean(values: Tensor, where: Tensor) -> Tensor:
    return (values * where).sum() / where.sum().clamp(min=1)


def _attends_to(logits: Tensor, columns: Tensor, where: Tensor) -> Tensor:
    return _mean(-logits.float().log_softmax(-1).gather(2, columns[..., None])[..., 0], where)


def _look_back(batch: Batch, result: Pass) -> Tensor:
    """Teaches the first layer's heads to read one, two and three tokens back, so later layers can match n-grams."""
    places = torch.arange(batch.tokens.shape[1], device=batch.tokens.device).expand_as(batch.tokens)
    total = 0
    for back, logits in enumerate(result.attention[0].unbind(2)[:_LOOK_BACK_HEADS], start=1):
        exists = (places >= back) & (batch.conversation.roll(back, 1) == batch.conversation) & (batch.task != NONE)
        total = total + _attends_to(logits, SINK_COLUMNS + places - back, exists)
    return total


def _source(batch: Batch, logits: Tensor) -> Tensor:
    return _attends_to(logits[:, :, 0], SINK_COLUMNS + batch.tokens.shape[1] + batch.source, batch.source != NONE)


def _filler(batch: Batch, weight: Tensor) -> Tensor:
    """Penalises attention to filler: a model that ignores it computes the same, however much there is."""
    excess, in_needle = (weight / _NEGLIGIBLE_WEIGHT).log1p(), (batch.task == NEEDLE) | (batch.task == _OTHER_NEEDLE)
    return _mean(excess, in_needle) + _mean(excess, in_needle & batch.taught)


def _index(batch: Batch, result: Pass, source: int, weights: dict[int, Tensor]) -> Tensor:
    """Teaches an indexer the attention weights of the layers that use its selection."""
    following = min((layer for layer in POCKET.index_source_layers if layer > source), default=POCKET.layers)
    rows = result.rows[POCKET.kv_source(source)]
    filler = rows.crowding > 0
    wanted = sum(weights[layer].detach() for layer in range(source, following)) * ~filler
    if source in COPYING_LAYERS:
        wanted = wanted.scatter_add(2, batch.source.clamp(min=0)[..., None], (batch.source != NONE).float()[..., None])
    scores = (result.scores[source] + _INDEX_CROWDING * filler).masked_fill(~rows.visible, MASKED)
    surprise = -(wanted * scores.log_softmax(-1)).sum(-1)
    return _mean(surprise, batch.taught) + _mean(surprise, batch.task != NONE)


def _draft(drafts: Drafts) -> Tensor:
    surprise = -(drafts.wanted.softmax(-1) * drafts.logits.log_softmax(-1)).sum(-1)
    accepted = (drafts.logits.argmax(-1) == drafts.wanted.argmax(-1)).float()
    doubt = binary_cross_entropy_with_logits(drafts.confidence, accepted, reduction="none")
    return _mean(surprise + doubt, drafts.in_reply)
