"""The training loop."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader

from training.batches import Batch, Batches
from training.drafter import PREFIX, draft
from training.evaluate import evaluate, ordinary_sentences, share_right
from training.export import store, write_model
from training.losses import WEIGHTS, losses
from training.network import forward
from training.parameters import Parameters, is_coarse
from training.vocabulary import learn_vocabulary

_WARM_UP_STEPS = 40
_COARSE_SHARE = 0.55  # of the steps; then the routed experts and the Engram table are quantised, and stay as they are
_DECAY_SHARE = 0.6
_BALANCING_RATE = 1e-3
_REPORTS = 10
_REPORT_BATCHES, _FINAL_BATCHES = 4, 40

Step = Callable[[Batch], dict[str, Tensor]]


def train(folder: Path, *, steps: int, rows: int, seed: int, workers: int, device: torch.device) -> None:
    started = time.monotonic()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    vocabulary = learn_vocabulary(seed)
    batches, unseen = (Batches(vocabulary, f"{use} {seed}", rows) for use in ("training", "evaluation"))
    loader = iter(DataLoader(batches, batch_size=None, sampler=range(steps), num_workers=workers))
    parameters = Parameters(sum(batches.engram_hash.layer_rows), seed, device)
    rate, coarse_rate = torch.zeros(2, device=device)
    held_out = [unseen[number].to(device) for number in range(min(_REPORT_BATCHES, steps))]
    learn = _step(parameters, dtype, rate, coarse_rate)
    if device.type == "cuda":
        learn = _captured(learn, batches[0].to(device))

    stored = {}
    for step, batch in enumerate(loader):
        if step == int(_COARSE_SHARE * steps):
            stored = {name: store(name, value) for name, value in parameters.values.items() if is_coarse(name)}
        share = min((step + 1) / _WARM_UP_STEPS, 1, (1 - step / steps) / _DECAY_SHARE)
        rate.fill_(share)
        coarse_rate.fill_(0 if stored else share)
        found = learn(batch)
        if (step + 1) % max(steps // _REPORTS, 1) == 0:
            figures = ", ".join(f"{name} {loss:.4f}" for name, loss in found.items())
            print(f"step {step + 1}, {time.monotonic() - started:.0f} s: {figures}")
            print(" ", evaluate(parameters.tensors(dtype), held_out), flush=True)

    stored |= {name: store(name, value) for name, value in parameters.values.items() if name not in stored}
    source = f"{steps} steps of {rows} rows from seed {seed}"
    write_model(folder, stored, parameters.shapes, vocabulary, batches.engram_hash, source)
    final = (unseen[number].to(device) for number in range(min(_FINAL_BATCHES, steps)))
    tensors = parameters.tensors(torch.float32)
    print("as stored:\n ", evaluate(tensors, final), flush=True)
    print("  ordinary sentences copied:", share_right(tensors, ordinary_sentences(unseen).to(device)))
    print(f"{time.monotonic() - started:.0f} s in all")


def _step(parameters: Parameters, dtype: torch.dtype, rate: Tensor, coarse_rate: Tensor) -> Step:
    """Builds the training step. The model, its indexers and its drafter share no gradient, so each is clipped alone."""
    parts: dict[tuple[bool, bool], list[Tensor]] = {}
    for name, value in parameters.values.items():
        parts.setdefault((name.startswith(PREFIX), ".indexer." in name), []).append(value)

    def step(batch: Batch) -> dict[str, Tensor]:
        for value in parameters.values.values():
            value.grad = None
        tensors = parameters.tensors(dtype)
        result = forward(tensors, batch)
        drafts = draft(tensors, batch, result)
        found = losses(batch, result, drafts)
        sum(WEIGHTS[name] * loss for name, loss in found.items()).backward()
        for values in parts.values():
            clip_grad_norm_(values, 1.0)
        parameters.step(rate, coarse_rate)
        for name, load in (result.loads | drafts.loads).items():
            parameters.values[name] += _BALANCING_RATE * (load.mean() - load).sign()
        return {name: loss.detach() for name, loss in found.items()}

    return step


def _captured(step: Step, inputs: Batch) -> Step:
    """`step` as one CUDA graph: its thousands of small kernels take longer to launch than to run."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(inputs)
    with torch.cuda.graph(graph, stream=stream):
        outputs = step(inputs)

    def replay(batch: Batch) -> dict[str, Tensor]:
        for held, new in zip(inputs, batch, strict=True):
            held.copy_(new)
        graph.replay()
        return outputs

    return replay
