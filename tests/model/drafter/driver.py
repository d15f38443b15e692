"""Runs a drafter by itself, on the streams that a target's passes showed it, and holds it to the goldens."""

from dataclasses import dataclass, fields
from types import SimpleNamespace

import numpy as np
import torch

from tests.conformance_rule import position_errors
from v41.checkpoint.drafter.geometry import BORROWED
from v41.checkpoint.drafter.reader import DrafterReader
from v41.checkpoint.reader import RankReader
from v41.comm.group import LoopbackGroup
from v41.model.drafter import Drafts
from v41.model.drafter_loading import DrafterSource, place_drafter
from v41.model.loading import WeightLoader
from v41.model.residual import Residual
from v41.model.shards import Replicated
from v41.model.weights import ModelWeights
from v41.ops.cuda.backend import CudaOps
from v41.ops.operands import SEQUENCE_ROWS, Draws, ResidualStream, Rows
from v41.ops.reference.backend import ReferenceOps
from v41.ops.sampling import Anchors
from v41.ops.workspace import StackWorkspace
from v41.settings.switches import Switches

DRAFTED_PROMPTS = ("p7", "chat", "p130", "p333", "p1101")
FP32_MEDIAN = 0.015
FP16_MEDIAN = 0.06
ALONE = LoopbackGroup(torch.device("cpu"))
WORKSPACE_BYTES = 64 << 20


class Driver:
    """Runs a drafter on the kernels of `launcher`, or else on the reference. Its workspace and rings start as NaN."""

    def __init__(self, checkpoint, files, launcher=None, group=ALONE, **switches):
        geometry, self.device = checkpoint.geometry, group.device
        if launcher is None:
            ops = ReferenceOps(geometry, self.device)
        else:
            ops = CudaOps(geometry, launcher, StackWorkspace())
            ops.workspace.begin_pass(torch.full((WORKSPACE_BYTES,), 0xFF, dtype=torch.uint8, device=self.device))
        with RankReader(checkpoint, group.rank, group.world_size) as reader:
            loader = WeightLoader(reader, None, geometry, self.device)
            embed, head = map(loader.matrix, BORROWED)
            list(loader.reading())
            weights = ModelWeights(reader.slices["output.weight"].rows, embed, (), None, head)
        target = SimpleNamespace(weights=weights, ops=ops, group=group, kv=SimpleNamespace(slots=1))
        self.workspace = ops.workspace
        switches = Switches(**switches)
        with DrafterReader(files, group.rank, group.world_size, switches.down_rows) as reader:
            self.drafter, loader = place_drafter(DrafterSource(files.geometry, reader), target, switches, self.device)
            list(loader.reading())
        self.forget()

    def forget(self):
        self.drafter.kv.windows.rings.fill_(torch.nan)

    def amplify_experts(self):
        """Multiplies every routed `down` by 2^20."""
        for stage in self.drafter.weights.stages.layers:
            routed = stage.moe.experts.routed
            for slot in routed.slots.tolist():
                _, exponents = routed.layout.down.planes(routed.arena[slot + routed.layout.down_offset :])
                exponents += 20
        return self

    def integers(self, *values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def draws(self, seed=0, temperature=0.0):
        return Draws(torch.tensor([seed], device=self.device), torch.tensor([temperature], device=self.device))

    def write_kv(self, copies, positions):
        """Writes the drafter's KV at `positions`. Each tapped layer's `copies` [T, 4, D] end at the last position."""
        with self.workspace.scope():
            taps = self.drafter.taps(len(positions))
            for layer, values in copies.items():
                taps(layer, residual_of(self.drafter, values))
            self.drafter.write_kv(taps, Rows(self.integers(*positions), self.integers(*[0] * len(positions)), 1 << 20))

    def draft(self, anchor, position, **draws):
        with self.workspace.scope():
            drafts = self.drafter.draft(Anchors(*self.integers(anchor, position, 0).split(1)), self.draws(**draws))
            return Drafts(*(getattr(drafts, field.name).cpu().clone() for field in fields(Drafts)))


def random_streams(driver, count, size=1.0):
    """Random inputs for `Driver.write_kv`, the same on every device and rank."""
    shape, generator = (count, 4, len(driver.drafter.weights.main_norm)), torch.Generator().manual_seed(0)
    return {
        layer: torch.randn(shape, generator=generator).to(driver.device) * size for layer in driver.drafter.tap_layers
    }


@dataclass
class Recording:
    """The input of each tapped layer, for the positions from `first` on."""

    first: int
    copies: dict

    def of(self, positions):
        part = slice(positions.start - self.first, positions.stop - self.first)
        return {layer: values[part] for layer, values in self.copies.items()}


def residual_of(drafter, copies):
    ops, group = drafter._stages.ops, drafter._stages.group
    return Residual(ops, Replicated(ops, group, len(copies)), ResidualStream(copies, copies[..., 0]), ())


def record_golden_run(engine, golden, layers, chunk=2048, decoded=31):
    """A prefill with the decoder skip, then the golden continuation."""
    seen, run_layers = {layer: [] for layer in layers}, engine.model.run_layers

    def keep(layer, residual):
        if layer in seen:
            seen[layer].append(residual.stream.copies.clone())

    tokens, length = [*golden["tokens"].tolist(), *golden["greedy"][:decoded].tolist()], len(golden["tokens"])
    engine.model.run_layers = lambda step, tap=None: run_layers(step, keep)
    try:
        for start in range(0, length, chunk):
            engine.prefill(tokens[:length], start, min(start + chunk, length), logits_from=length - 1)
        for start in range(length, len(tokens), SEQUENCE_ROWS):
            engine.decode(tokens[: start + SEQUENCE_ROWS], start)
    finally:
        del engine.model.run_layers
    first = max(0, length - engine.model.ops.geometry.window)
    return Recording(first, {layer: torch.cat(parts)[first - len(tokens) :] for layer, parts in seen.items()})


def golden_drafts(driver, recording, golden, count=32):
    """The drafts along the golden continuation. The rings hold stale rows past the anchor, as after a rejection."""
    length = len(golden["tokens"])
    driver.forget()
    positions, drafts = range(recording.first, length), []
    for position, anchor in enumerate(golden["greedy"][:count].tolist(), start=length):
        driver.write_kv(recording.of(positions), positions)
        drafts.append(driver.draft(anchor, position))
        positions = range(position, min(position + SEQUENCE_ROWS, length + count - 1))
    return {field.name: np.stack([getattr(each, field.name) for each in drafts]) for field in fields(Drafts)}


def row_errors(ours, golden):
    ours, golden = np.asarray(ours, dtype=np.float64), np.asarray(golden, dtype=np.float64)
    return np.linalg.norm(ours - golden, axis=-1) / np.linalg.norm(golden, axis=-1)


def assert_drafts_conform(golden, drafts, median):
    """Holds `hidden` to the conformance rule, and the two heads' outputs to the same bound."""
    count = len(drafts["tokens"])
    hidden = row_errors(drafts["hidden"], golden["draft_hidden"][:count])
    same_chain = (drafts["tokens"] == golden["draft_tokens"][:count]).all(1)
    confidence = row_errors(drafts["confidence"], golden["draft_confidence"][:count])
    logits = position_errors(drafts["logits"][:4, 0], golden["draft_logits"][:, 0])
    print(
        f"median errors: hidden {np.median(hidden):.4f}, confidence {np.median(confidence):.4f}, "
        f"logits {np.median(logits):.4f}; {same_chain.mean():.0%} of the blocks are the golden ones"
    )
    assert np.isfinite(hidden).all()
    assert np.median(hidden) <= median
    assert same_chain.mean() >= 0.75
    assert np.median(confidence) <= median
    assert np.median(logits) <= median
