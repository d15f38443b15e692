"""Pinning host memory, against a driver that refuses at times."""

import os
import time
from functools import partial
from itertools import pairwise

import pytest
import torch
from cuda.bindings import driver

from tests.engine.engines import engine_on
from v41.checkpoint.files import open_checkpoint
from v41.comm.spawn import run_ranks
from v41.engine import kv_slots
from v41.errors import FaultError
from v41.memory import pinning
from v41.memory.host_buffer import HostBuffer, shared_pool
from v41.model.loading import WeightLoader
from v41.ops.reference.backend import ReferenceOps
from v41.settings.switches import Switches

CARD = torch.device("cuda", 0)


@pytest.fixture
def refusals(monkeypatch):
    """A list of errors. The fake driver fails one pinning with each."""
    left = []

    def cuMemHostRegister(address, nbytes, flags):
        return (left.pop() if left else driver.CUresult.CUDA_SUCCESS,)

    monkeypatch.setattr(driver, "cuMemHostRegister", cuMemHostRegister)
    monkeypatch.setattr(driver, "cuMemHostUnregister", lambda address: None)
    monkeypatch.setattr(pinning, "use_card", lambda index: None)
    monkeypatch.setattr(pinning, "RETRY_SECONDS", (0, 0, 0))
    return left


def test_a_passing_refusal_is_outlasted(refusals, caplog):
    refusals += [driver.CUresult.CUDA_ERROR_INVALID_VALUE] * 3
    HostBuffer(4096, CARD).close()
    assert not refusals
    assert caplog.text.count("Trying again") == 3


def test_a_lasting_refusal_names_its_cause(refusals):
    refusals += [driver.CUresult.CUDA_ERROR_INVALID_VALUE] * 4
    with pytest.raises(FaultError, match=r"4,096 bytes.*CUDA_ERROR_INVALID_VALUE, 4 times. `v41 doctor`"):
        HostBuffer(4096, CARD)


def when_it_pins_and_reads(folder, pool, group):
    times, reading = [], WeightLoader.reading

    def slow_buffer(*arguments):
        times.append(time.monotonic())
        time.sleep(0.05)
        times.append(time.monotonic())
        return HostBuffer(*arguments)

    kv_slots.HostBuffer = slow_buffer
    WeightLoader.reading = lambda loader: times.append(time.monotonic()) or reading(loader)
    checkpoint = open_checkpoint(folder)
    ops = ReferenceOps(checkpoint.geometry, group.device)
    engine_on(ops, checkpoint, group, 16, 256, 0, Switches(), pool=pool).close()
    return times


def test_the_ranks_pin_the_pool_one_at_a_time_before_any_reads_a_weight(synth_dir):
    with shared_pool(1 << 30) as pool:
        ranks = run_ranks(4, "cpu", partial(when_it_pins_and_reads, synth_dir, pool))
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(ranks))
    assert ranks[-1][1] <= min(reads for _, _, reads in ranks)


def test_the_pool_is_shared_on_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with shared_pool(4096) as pool:
        writer, reader = (HostBuffer(4096, torch.device("cpu"), pool) for _ in range(2))
        writer.tensor[-1] = 7
        assert reader.tensor[-2:].tolist() == [0, 7]
        assert not os.get_inheritable(int(pool.name))
