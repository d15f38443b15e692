"""A chunk that plays recordings back does exactly what the model's code would."""

from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.engine.engines import CPU, engine_on, random_tokens
from v41.checkpoint.files import open_checkpoint
from v41.checkpoint.synth import TINY, write_checkpoint
from v41.checkpoint.synth.geometries import with_layers
from v41.checks.dummy.routing import Script, scripted_ops
from v41.comm.group import LoopbackGroup
from v41.model.step import run_to_end
from v41.ops.cuda import cublas
from v41.ops.playback import run_directly
from v41.ops.toolchain.launcher import Launcher
from v41.ops.toolchain.recording import Recording, extent, host_call
from v41.settings.switches import Switches

# As in the release, each role comes more than once.
GEOMETRY = replace(with_layers(TINY, 14), kv_source_layers=(1, 3, 7), index_source_layers=(1, 3, 7, 9, 11))
CHUNK, CONTEXT = 1100, 4096


class Trace(Launcher, TorchDispatchMode):
    """Notes each launch with its arguments' bytes, and each of torch's writes with its tensors. No kernel runs."""

    def __init__(self):
        Launcher.__init__(self, CPU)
        TorchDispatchMode.__init__(self)
        self.events, self.written_out = [], 0

    def launch(self, name, grid, /, **arguments):
        self.written_out += 1
        super().launch(name, grid, **arguments)

    def note(self, name, *tensors):
        self.events.append((name, *((each.data_ptr(), each.shape, each.stride()) for each in tensors)))

    def _run(self, kernel, grid, arguments):
        self.events.append((kernel.name, grid, self._blocks[kernel.name].saved()))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        # Inputs come from the host, in tensors that lie elsewhere each time.
        if function._schema.is_mutable:
            self.note(str(function), *(each for each in args if self.is_on_card(each)))
        return function(*args, **kwargs or {})

    def is_on_card(self, tensor):
        return isinstance(tensor, torch.Tensor) and tensor.untyped_storage().data_ptr() in self.storages


class SummingGroup(LoopbackGroup):
    def all_reduce(self, x):
        return x.mul_(1)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return open_checkpoint(write_checkpoint(tmp_path_factory.mktemp("deep"), GEOMETRY))


@pytest.fixture(scope="module", params=[{}, {"down_rows": False, "stage_slots": 6, "kv_hot_positions": 256}], ids=str)
def traced(checkpoint, request):
    """One rank of four, with the scripted routing of `--dummy` and the benchmarks, and with cuBLAS as on a GPU."""
    trace, switches, script = Trace(), Switches(**request.param), Script(GEOMETRY, CHUNK, CPU)
    ops = scripted_ops(script, GEOMETRY, CPU, trace, switches)
    ops.uses_cublas, sort_picks = True, ops.sort_picks

    def spread(picks):
        picks.starts.copy_(torch.linspace(0, len(picks.sorted_ids), len(picks.starts)))

    def sort_evenly(routing):
        picks = sort_picks(routing)
        host_call(spread, picks)
        return picks

    ops.sort_picks = sort_evenly
    engine = engine_on(ops, checkpoint, SummingGroup(CPU, 1, 4), CHUNK, CONTEXT, 0.2, switches, slots=2)
    kv = engine.model.kv
    on_card = engine.experts.decode_memory, kv.windows.rings, kv.global_rows.arena, script._picks
    trace.storages = {each.untyped_storage().data_ptr() for each in on_card}
    with (
        closing(engine),
        patch.object(cublas, "multiply", lambda *tensors: trace.note("cuBLAS", *tensors)),
        patch("v41.memory.engram.chunk.fill"),  # the disk decides before which layer that happens
    ):
        yield engine, trace


def events_of(trace, work):
    trace.events, trace.written_out = [], 0
    with trace:
        work()
    return trace.events


def assert_same_events(engine, trace, work):
    """Gives the share of the launches that were played back."""
    work()  # the first run evicts experts to make its room
    with patch.object(engine.model, "_plays_back", False):
        direct, launches = events_of(trace, work), trace.written_out
    assert events_of(trace, work) == direct
    return 1 - trace.written_out / launches


@pytest.mark.parametrize(
    ("start", "count", "outputs"),
    [(0, 1, 1), (300, 5, 0), (1000, 63, 0), (1000, 300, 0), (7, 200, 200), (2000, 1100, 1100)],
)
def test_every_launch_and_call_is_as_in_a_direct_run(checkpoint, traced, start, count, outputs):
    engine, trace = traced
    stop = start + count
    tokens = random_tokens(checkpoint, stop + 1)
    played = assert_same_events(engine, trace, lambda: engine.prefill(tokens, start, stop, stop - outputs, slot=1))
    assert played > 0.15


def test_a_chunk_that_overtakes_another_has_recordings_of_its_own(checkpoint, traced):
    engine, trace = traced
    tokens = random_tokens(checkpoint, 41)

    def work():
        paused = engine.start_prefill(tokens, 0, 40, 40, slot=0)
        for _ in range(5):
            while next(paused):
                pass
        engine.prefill(tokens, 0, 40, 40, slot=1)
        run_to_end(paused)

    assert assert_same_events(engine, trace, work) > 0.15


def test_only_short_chunks_that_are_not_sharded_are_recorded(traced):
    model, memory = traced[0].model, traced[0].experts.decode_memory
    for tokens, shard_tokens, is_direct in [(2048, 2049, False), (2049, 0, True), (64, 64, True), (63, 64, False)]:
        with patch.object(model, "_shard_tokens", shard_tokens), model.playback_for(tokens, memory) as playback:
            assert (playback is run_directly) == is_direct


def test_a_host_call_gets_the_tensor_that_has_moved():
    first, second, total = torch.full((4,), 1.0), torch.full((4,), 10.0), torch.zeros(4)
    recording = Recording([first], extent(total))
    recording.record(host_call, torch.Tensor.add_, total, first)
    recording.play([second])
    assert np.array_equal(total, [11] * 4)


@pytest.mark.parametrize(
    ("movable", "used", "message"),
    [
        ((slice(0, 4), slice(2, 6)), slice(2, 4), "2 tensors that may move apart"),
        ((slice(0, 4),), slice(1, 2), "a view"),
    ],
)
def test_an_argument_that_cannot_be_moved_is_refused(movable, used, message):
    memory = torch.zeros(8)
    tensors = [memory[each] for each in movable]
    recording = Recording(tensors, range(0))
    recording.record(host_call, torch.Tensor.zero_, memory[used])
    with pytest.raises(ValueError, match=message):
        recording.play(tensors)
