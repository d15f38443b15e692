"""From a checkpoint's tensors to one rank's weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from v41.checkpoint.catalog import kind_of
from v41.checkpoint.geometry import Geometry
from v41.checkpoint.progress import loading_bar
from v41.checkpoint.reader import Blocks
from v41.checkpoint.slices import TensorSlice
from v41.memory.engram.held import HeldRows
from v41.memory.experts.store import ExpertSource
from v41.model.rope import compressed_frequencies, window_frequencies
from v41.model.weights import (
    AttentionWeights,
    CompressorWeights,
    EngramWeights,
    IndexerWeights,
    LayerWeights,
    ModelWeights,
    MoeWeights,
)
from v41.ops.matrix import ExpertLayout, Layout, Matrix, RoutedExperts
from v41.ops.operands import Experts, Mixer
from v41.ops.workspace import StackWorkspace, aligned

EXPERT_BATCH_BYTES = 16 << 20
_EMBEDDING = "token_embd.weight"
_FLOAT_MATRICES = ("hc_attn_fn", "hc_ffn_fn", "engram_gate", "conf_proj")  # held as FP32, as all vectors are

Progress = Callable[[int, int], None]
"""A callback that takes the bytes read so far, and the total."""


class WeightSource(Protocol):
    """Where a rank's weights come from. `RankReader` documents the methods."""

    @property
    def slices(self) -> Mapping[str, TensorSlice]: ...

    def floats(self, name: str) -> np.ndarray: ...

    def matrix(self, name: str) -> Blocks: ...

    def experts(self, name: str, experts: range) -> Blocks: ...


class WeightLoader:
    """Allocates each weight at once, and reads it only in `reading`, so a card that is too full fails early.

    The dense weights share one block, as torch's allocator would round each of them up.
    """

    def __init__(self, reader: WeightSource, store: ExpertSource, geometry: Geometry, device: torch.device) -> None:
        self._reader = reader
        self._geometry = geometry
        self._device = device
        self._store = store
        self.dense_bytes = sum(aligned(_dense_bytes(name, part)) for name, part in reader.slices.items())
        self._dense = StackWorkspace()
        self._dense.begin_pass(torch.empty(self.dense_bytes, dtype=torch.uint8, device=device))
        self._reads: list[tuple[Callable[[], None], int]] = []  # each with the bytes that it takes from the source

    @property
    def unread_bytes(self) -> int:
        return sum(nbytes for _, nbytes in self._reads)

    def reading(self) -> Iterator[int]:
        """Reads the weights that have been allocated, and yields each count of bytes read."""
        reads, self._reads = self._reads, []
        for read, nbytes in reads:
            read()
            yield nbytes

    def model(self, embedding_memory: Tensor) -> ModelWeights:
        head = self._reader.slices["output.weight"]
        return ModelWeights(
            vocabulary=head.rows,
            embed=self._matrix_in(embedding_memory, _EMBEDDING),
            layers=self.layers(),
            norm=self.floats("output_norm.weight"),
            head=self.matrix("output.weight"),
        )

    def layers(self) -> tuple[LayerWeights, ...]:
        return tuple(self._layer(layer) for layer in range(self._geometry.layers))

    def _layer(self, layer: int) -> LayerWeights:
        def floats(name: str) -> Tensor:
            return self.floats(f"blk.{layer}.{name}.weight")

        def matrix(name: str) -> Matrix:
            return self.matrix(f"blk.{layer}.{name}.weight")

        def mixer(sublayer: str) -> Mixer:
            fn, base, scale = (floats(f"hc_{sublayer}_{part}") for part in ("fn", "base", "scale"))
            return Mixer(fn, base, scale, floats(f"{sublayer}_norm"))

        geometry = self._geometry
        ratio = geometry.compress_ratios[layer]
        engram = compressor = indexer = None
        if layer in geometry.engram_layers:
            engram = EngramWeights(wkv=matrix("engram_kv"), gate=floats("engram_gate"))
        if layer in geometry.kv_source_layers:
            compressor = CompressorWeights(
                wkv=matrix("attn_compressor_kv"),
                wgate=matrix("attn_compressor_gate") if ratio == 2 else None,
                norm=floats("attn_compressor_norm"),
                index_wk=matrix("indexer.attn_k"),
                index_k_norm=floats("indexer.k_norm"),
            )
        if layer in geometry.index_source_layers:
            indexer = IndexerWeights(wq_b=matrix("indexer.attn_q_b"), weights_proj=matrix("indexer.proj"))
        attention = AttentionWeights(
            frequencies=(compressed_frequencies if ratio else window_frequencies)(geometry).to(self._device),
            wq_a=matrix("attn_q_a"),
            q_norm=floats("attn_q_a_norm"),
            wq_b=matrix("attn_q_b"),
            wkv=matrix("attn_kv"),
            kv_norm=floats("attn_kv_a_norm"),
            sinks=floats("attn_sinks"),
            wo_a=matrix("attn_output_a"),
            wo_b=matrix("attn_output_b"),
            compressor=compressor,
            indexer=indexer,
        )
        shared = (matrix(f"ffn_{part}_shexp") for part in ("gate", "up", "down"))
        moe = MoeWeights(
            router=matrix("ffn_gate_inp"),
            router_bias=self.floats(f"blk.{layer}.exp_probs_b.bias"),
            experts=Experts(self._routed_experts(layer), *shared),
        )
        return LayerWeights(engram, mixer("attn"), attention, mixer("ffn"), moe)

    def _routed_experts(self, layer: int) -> RoutedExperts:
        routed, experts = self._store.layers[layer], range(self._geometry.experts)
        stored_bytes = sum(self._reader.slices[name].nbytes for name in _expert_names(layer)) // len(experts)
        step = max(1, EXPERT_BATCH_BYTES // routed.layout.nbytes)
        for batch in (experts[start : start + step] for start in experts[::step]):
            self._reads.append((partial(self._read_experts, layer, batch), len(batch) * stored_bytes))
        return routed

    def _read_experts(self, layer: int, batch: range) -> None:
        layout = self._store.layers[layer].layout
        gate, up, down = (
            torch.from_numpy(self._reader.experts(name, batch).data).to(self._device) for name in _expert_names(layer)
        )
        slots = torch.empty((len(batch), layout.nbytes), dtype=torch.uint8, device=self._device)
        layout.gate_up.pack(torch.cat([gate, up], dim=1), slots)
        layout.down.pack(down, slots[:, layout.down_offset :])
        for expert, slot in zip(batch, slots, strict=True):
            self._store.put(layer, expert, slot)

    def floats(self, name: str) -> Tensor:
        part = self._reader.slices[name]
        values = self._dense.take((len(part.rows), len(part.columns))[-len(part.tensor.shape) :], torch.float32)

        def read() -> None:
            values.copy_(torch.from_numpy(self._reader.floats(name)))

        self._reads.append((read, part.nbytes))
        return values

    def matrix(self, name: str) -> Matrix:
        return self._matrix_in(self._dense.take((_layout(self._reader.slices[name]).nbytes,), torch.uint8), name)

    def _matrix_in(self, data: Tensor, name: str) -> Matrix:
        part = self._reader.slices[name]

        def read() -> None:
            _layout(part).pack(torch.from_numpy(self._reader.matrix(name).data), data)

        self._reads.append((read, part.nbytes))
        return Matrix(_layout(part), data, _inputs(part))


def read_weights(loaders: Sequence[WeightLoader | HeldRows], progress: Progress | None, show_bar: bool) -> None:
    done, total = 0, sum(loader.unread_bytes for loader in loaders)
    with loading_bar(total, "Loading weights", show_bar) as advance_bar:
        for nbytes in chain.from_iterable(loader.reading() for loader in loaders):
            done += nbytes
            advance_bar(nbytes)
            if progress is not None:
                progress(done, total)


def _dense_bytes(name: str, part: TensorSlice) -> int:
    """What a tensor takes of the dense block. Routed experts and the embedding have memory of their own."""
    if name == _EMBEDDING or kind_of(name).endswith("_exps"):
        return 0
    if len(part.tensor.shape) == 1 or kind_of(name) in _FLOAT_MATRICES:
        return len(part.rows) * len(part.columns) * torch.float32.itemsize
    return _layout(part).nbytes


def embedding_bytes(slices: Mapping[str, TensorSlice]) -> int:
    return _layout(slices[_EMBEDDING]).nbytes


def expert_layouts(slices: Mapping[str, TensorSlice], geometry: Geometry) -> list[ExpertLayout]:
    layouts = []
    for layer in range(geometry.layers):
        gate, up, down = (slices[name] for name in _expert_names(layer))
        gate_up = Layout(gate.tensor.type, len(gate.rows) + len(up.rows), len(gate.columns))
        layouts.append(ExpertLayout(gate_up, _layout(down), _inputs(down)))
    return layouts


def _expert_names(layer: int) -> list[str]:
    return [f"blk.{layer}.ffn_{part}_exps.weight" for part in ("gate", "up", "down")]


def _layout(part: TensorSlice) -> Layout:
    return Layout(part.tensor.type, len(part.rows), len(part.stored_columns))


def _inputs(part: TensorSlice) -> range:
    first = part.columns.start - part.stored_columns.start
    return range(first, first + len(part.columns))
