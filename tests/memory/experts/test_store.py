"""The store under random routes, loans and full arenas. Each expert's bytes are its own, so a stale one shows."""

import subprocess
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.shim.launcher import ShimLauncher
from v41.checkpoint.synth import TINY
from v41.errors import FaultError
from v41.memory.experts import lane
from v41.memory.experts.placement import NOWHERE
from v41.memory.experts.slots import largest_offload, plan_store
from v41.memory.experts.staging import cut_tiles
from v41.memory.experts.store import ExpertStore
from v41.memory.host_buffer import HostBuffer
from v41.memory.transfers import TransferQueue
from v41.ops.cuda.backend import CudaOps
from v41.ops.matrix import ExpertLayout, Layout
from v41.ops.operands import Routing
from v41.ops.reference.backend import ReferenceOps
from v41.ops.toolchain.host import FLAGS, host_folder, host_sources
from v41.ops.workspace import HeapWorkspace
from v41.settings.paths import host_compiler
from v41.settings.switches import Switches

CPU = torch.device("cpu")
GEOMETRY = replace(TINY, experts=24)
K = GEOMETRY.experts_per_token
LAYOUTS = [ExpertLayout(Layout(Type.F32, rows, 8), Layout(Type.F32, 1, 8), range(8)) for rows in (2, 9, 5, 2, 5, 9)]
LARGEST_LOAN = 6000


class LateQueue(TransferQueue):
    """A queue that works as late as a real stream could, so a missing wait shows. On a CPU, v41's own works at once."""

    def __init__(self, device):
        super().__init__(device)
        self._jobs = []

    def start(self, work, nbytes, from_mark=False):
        self._jobs.append((work, nbytes))
        return len(self._jobs) - 1

    def wait(self, job):
        while self.poll() <= job:
            super().start(*self._jobs[self.poll()])

    join = wait


class Rig:
    def __init__(self, seed=0, offload=0.5, spare_share=0.1, launcher=None, profile=None, **switches):
        self.rng = np.random.default_rng(seed)
        switches = Switches(**switches)
        self.plan = plan_store(
            GEOMETRY,
            [layout.nbytes for layout in LAYOUTS],
            offload,
            decode_bytes=256,
            prefill_bytes=LARGEST_LOAN,
            stage_slots=switches.stage_slots,
            lend=switches.lend_workspace,
            spare_share=spare_share,
        )
        self.store = ExpertStore(self.plan, LAYOUTS, CPU, switches, launcher, profile)
        self.truth = [
            torch.from_numpy(self.rng.integers(256, size=(GEOMETRY.experts, layout.nbytes), dtype=np.uint8))
            for layout in LAYOUTS
        ]
        for layer, experts in enumerate(self.truth):
            for expert, packed in enumerate(experts):
                self.store.put(layer, expert, packed)

    def routing(self, rows, among=GEOMETRY.experts):
        picks = np.sort(self.rng.random((rows, among)).argsort()[:, :K]).astype(np.int32)
        return Routing(torch.from_numpy(picks), torch.ones(rows, K))

    def check(self, layer, routed, experts):
        for expert in experts:
            slot = int(routed.slots[expert])
            assert slot >= 0
            assert torch.equal(routed.arena[slot : slot + routed.layout.nbytes], self.truth[layer][expert])

    def round(self, rows, among=GEOMETRY.experts):
        with self.store.round(rows, K):
            for layer, routed in enumerate(self.store.layers):
                self.store.decode_memory.fill_(0)
                routing = self.routing(rows, among)
                self.store.fetcher(layer).fetch(routing.experts)
                self.check(layer, routed, routing.experts.unique().tolist())

    def prefill(self, tokens, loan=LARGEST_LOAN, layers=GEOMETRY.layers, ends_prompt=True, among=GEOMETRY.experts):
        layer_tokens = [max(1, tokens >> layer) * (layer < layers) for layer in range(GEOMETRY.layers)]
        with self.store.prefill(loan, layer_tokens, tokens if ends_prompt else None) as workspace:
            assert len(workspace) == loan
            for layer in range(layers):
                routing, seen = self.routing(layer_tokens[layer], among), []
                picks = ReferenceOps(GEOMETRY, CPU).sort_picks(routing)
                for tile, routed in self.store.tiles(layer, routing, picks):
                    workspace.fill_(0)
                    own = (
                        routing.experts.flatten()[picks.sorted_ids[tile.rows.start : tile.rows.stop]].unique().tolist()
                    )
                    self.check(layer, routed, own)
                    seen += own
                assert seen == routing.experts.unique().tolist()

    def check_every_expert(self):
        self.prefill(tokens=2000, loan=0, ends_prompt=False)


ROUNDS = st.tuples(st.just("round"), st.integers(1, 6), st.integers(K, GEOMETRY.experts))
PREFILLS = st.tuples(
    st.just("prefill"), st.integers(1, 90), st.integers(0, LARGEST_LOAN), st.integers(1, GEOMETRY.layers), st.booleans()
)


@pytest.mark.parametrize("queue", [TransferQueue, LateQueue])
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    options=st.fixed_dictionaries(
        {
            "seed": st.integers(0, 1 << 30),
            "offload": st.sampled_from([0.05, 0.3, 0.6, largest_offload(GEOMETRY)]),
            "spare_share": st.sampled_from([0, 0.05, 1]),
            "stage_slots": st.integers(1, 20),
            "stage_ring": st.booleans(),
            "lend_workspace": st.booleans(),
            "routed_prefill_max": st.sampled_from([0, 10, 1000]),
        }
    ),
    steps=st.lists(st.one_of(ROUNDS, ROUNDS, PREFILLS), min_size=5, max_size=20),
)
def test_no_expert_is_ever_lost_or_stale(queue, options, steps):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("v41.memory.transfers.TransferQueue", queue)
        patch.setattr("v41.memory.experts.staging.LEAST_RING_SLOTS", 1)  # so that rings have to grow
        rig = Rig(**options)
        for step, *arguments in steps:
            getattr(rig, step)(*arguments)
        rig.check_every_expert()


@pytest.mark.parametrize("on_kernels", [False, True])
def test_a_full_host_arena_swaps(on_kernels):
    rig = Rig(spare_share=0, lend_workspace=False, launcher=ShimLauncher() if on_kernels else None)
    for _ in range(5):
        rig.round(6)
    counters = rig.store.counters()
    assert counters["expert_swaps"] == counters["expert_misses"] > 0
    rig.check_every_expert()


@pytest.mark.parametrize("spare_share", [0, 0.3])
def test_one_launch_routes_and_fetches(spare_share, monkeypatch):
    large = replace(LAYOUTS[0], gate_up=Layout(Type.F32, 26_001, 8))  # the grid takes two turns, the last one ragged
    monkeypatch.setattr(f"{__name__}.LAYOUTS", [large, *LAYOUTS[1:]])
    rig = Rig(spare_share=spare_share, lend_workspace=False, launcher=(launcher := ShimLauncher()))
    ops = CudaOps(GEOMETRY, launcher, HeapWorkspace(CPU))
    for rows in (1, 6, 4):
        with rig.store.round(rows, K):
            for layer, routed in enumerate(rig.store.layers):
                *logits, bias = torch.from_numpy(rig.rng.normal(size=(rows + 1, GEOMETRY.experts))).float().round()
                routing = ops.route(torch.stack(logits), bias, rig.store.fetcher(layer))
                plain = ops.route(torch.stack(logits), bias)
                assert torch.equal(routing.experts, plain.experts)
                assert torch.equal(routing.weights, plain.weights)
                rig.check(layer, routed, routing.experts.unique().tolist())
    assert launcher.launched == dict.fromkeys(("route", "route_and_fetch"), 3 * GEOMETRY.layers)
    assert min(rig.store.counters()[name] for name in ("lane_wait_seconds", "lane_copy_seconds")) > 0
    rig.check_every_expert()


def test_a_short_prompt_borrows_the_ring_as_it_needs_it(monkeypatch):
    monkeypatch.setattr("v41.memory.experts.staging.LEAST_RING_SLOTS", 2)

    def evicted(tokens, among):
        rig = Rig(offload=0.4, stage_slots=20, routed_prefill_max=100)
        resident = (rig.store.placement.gpu_offsets != NOWHERE).sum()
        rig.prefill(tokens, loan=0, among=among)
        return resident - (rig.store.placement.gpu_offsets != NOWHERE).sum()

    # Low numbers start resident. The last prompt is swept.
    assert evicted(30, among=4) < evicted(30, among=19) < evicted(101, among=4)


def test_only_a_sweeps_tiles_count_the_experts_that_nobody_picked():
    starts = np.cumsum([0, *[1, 0, 0] * 4])

    def stops(swept):
        return [tile.experts.stop for tile in cut_tiles(starts, swept, ring_slots=3, most_picks=100)]

    assert stops(swept=False) == [9, 12]
    assert stops(swept=True) == list(range(1, 13))


def test_spare_slots_move_write_backs_to_the_background():
    rig = Rig(offload=0.1, spare_share=0.3, lend_workspace=False)
    for _ in range(100):
        rig.round(1)
    counters = rig.store.counters()
    assert counters["expert_swaps"] < counters["expert_write_backs"] / 4


def test_a_profile_fills_the_cache():
    profile = np.tile(np.arange(GEOMETRY.experts, dtype=np.float32), (GEOMETRY.layers, 1))
    resident = Rig(profile=profile).store.placement.gpu_offsets != NOWHERE
    assert resident[:, 12:].all()
    assert not resident[:, :12].any()


def test_a_sweep_keeps_the_hot_set_and_a_loan_is_given_back():
    rig = Rig(offload=0.3, stage_slots=2, routed_prefill_max=0)
    for _ in range(30):
        rig.round(6, among=4)
    resident = (rig.store.placement.gpu_offsets != NOWHERE).sum()
    rig.prefill(tokens=2000, ends_prompt=False)
    assert (rig.store.placement.gpu_offsets != NOWHERE).sum() < resident
    misses = rig.store.counters()["expert_misses"]
    for _ in range(30):
        rig.round(6, among=4)
    assert rig.store.counters()["expert_misses"] == misses
    assert (rig.store.placement.gpu_offsets != NOWHERE).sum() == resident


def test_a_long_prompt_borrows_from_the_idle_layers_first():
    rig = Rig(offload=0.1, stage_slots=1)
    before = rig.store.placement.gpu_offsets != NOWHERE
    rig.prefill(tokens=50, loan=2000, layers=3, ends_prompt=False)
    left = before & (rig.store.placement.gpu_offsets == NOWHERE)
    assert left[3:].any()
    assert not left[:3].any()


@pytest.mark.parametrize("ends_prompt", [True, False])
def test_the_end_of_a_prompt_admits_its_experts(ends_prompt):
    prefers_the_last = np.tile(np.arange(GEOMETRY.experts, dtype=np.float32), (GEOMETRY.layers, 1)) * 1e-6
    rig = Rig(profile=prefers_the_last, lend_workspace=False, spare_share=1)
    rig.store.restart(prefers_the_last)
    rig.prefill(tokens=64, ends_prompt=ends_prompt, among=K)
    for _ in range(4):
        with rig.store.round(1, K):
            for layer in range(GEOMETRY.layers):
                rig.store.fetcher(layer).fetch(torch.tensor([[22, 23]], dtype=torch.int32))
    assert ((rig.store.placement.gpu_offsets[:, :K] != NOWHERE) == ends_prompt).all()


def test_a_lane_that_fails_says_so_for_good():
    rig = Rig()
    with pytest.raises(FaultError, match="could not serve"), rig.store.round(1, K):
        rig.store.fetcher(0).fetch(torch.tensor([[0, GEOMETRY.experts]], dtype=torch.int32))
    with pytest.raises(FaultError, match="could not serve"), rig.store.round(1, K):
        pass


def test_a_table_that_is_out_of_step_fails_the_round():
    rig = Rig()
    absent = np.flatnonzero(rig.store.placement.gpu_offsets[0] == NOWHERE)[-K:]
    with pytest.raises(FaultError, match="could not serve"), rig.store.round(1, K):
        rig.store.layers[0].slots[absent[0]] = 0
        rig.store.fetcher(0).fetch(torch.from_numpy(absent).int())


def test_the_lane_under_thread_sanitizer(tmp_path):
    program = tmp_path / "lane_stress"
    sources = [
        Path(__file__).with_name("lane_stress.cpp"),
        *(s for s in host_sources("experts") if s.name != "api.cpp"),
    ]
    flags = [*FLAGS, "-O1", "-fsanitize=thread", f"-I{host_folder() / 'experts'}"]
    subprocess.run([host_compiler(), *flags, *sources, "-o", program], check=True)
    # Older sanitizer runtimes cannot cope with the address randomisation of newer kernels.
    result = subprocess.run(["setarch", "-R", program], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 1000


def test_a_gpus_lane_takes_next_to_no_cpu_time_if_waits_do_not_spin(monkeypatch):
    """A busy machine can only lower the lane's share."""
    monkeypatch.setattr(lane, "_GPU_EAGER_NANOSECONDS", 60 * 10**9)
    monkeypatch.setattr(lane, "_NAP_NANOSECONDS", 20 * 10**6)
    monkeypatch.setattr(lane, "HostBuffer", lambda nbytes, device: HostBuffer(nbytes, CPU))
    gpu = torch.device("cuda")
    monkeypatch.setattr(
        "v41.memory.experts.store.Lane", lambda placement, device, spin: lane.Lane(placement, gpu, spin)
    )
    Rig(spin_waits=False).store.lane.stop()  # starts torch's own threads, if it has none yet
    before = {thread.id for thread in psutil.Process().threads()}
    rig = Rig(spin_waits=False)
    time.sleep(0.2)  # it waits for a round
    rig.store.lane.start_round()
    time.sleep(0.2)  # and then for a request
    new = [thread for thread in psutil.Process().threads() if thread.id not in before]
    rig.store.lane.stop()
    assert new and max(thread.user_time + thread.system_time for thread in new) < 0.03
