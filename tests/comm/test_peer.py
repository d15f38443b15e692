"""The peer collectives, as far as one rank can test them alone."""

import pytest
import torch

from tests.shim.launcher import ShimLauncher
from v41.comm.group import LoopbackGroup
from v41.comm.peer import PeerCollectives, peer_kernels, peer_memory_bytes
from v41.errors import FaultError
from v41.memory.host_buffer import HostBuffer
from v41.ops.workspace import HeapWorkspace

CPU = torch.device("cpu")
MAX_BYTES = 10_000


@pytest.fixture
def mailboxes():
    return [HostBuffer(peer_memory_bytes(2, MAX_BYTES), CPU).tensor for _ in range(2)]


@pytest.fixture
def lonely(mailboxes):
    """Rank 0 of two, whose peer never runs."""
    peers = PeerCollectives(ShimLauncher(peer_kernels()), 0, [each.data_ptr() for each in mailboxes], MAX_BYTES)
    peers.wait_seconds = 0.01
    return peers


def test_a_wait_ends_and_later_launches_send_nothing(lonely, mailboxes):
    lonely.check()
    lonely.all_reduce(torch.ones(2000))
    with pytest.raises(FaultError, match="rank 1 did not answer"):
        lonely.check()
    sent = mailboxes[1].clone()
    assert sent.any()
    lonely.all_reduce(torch.ones(2000))
    lonely.gather_columns(torch.ones(2, 8), torch.empty(2, 2, 8))
    assert torch.equal(mailboxes[1], sent)
    with pytest.raises(FaultError):
        lonely.check()


@pytest.mark.parametrize(
    ("x", "complaint"),
    [
        (torch.ones(1, 2501), "10,004 bytes; peer memory was set up for 10,000"),
        (torch.ones(4, 8)[:, :4], "takes a contiguous one"),
        (torch.ones(1, 3, dtype=torch.int8), "int8"),
    ],
)
def test_unfit_messages_are_refused(lonely, x, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        lonely.all_reduce(x)
    with pytest.raises(ValueError, match=complaint):
        lonely.gather_columns(x, x.repeat(1, 2))


@pytest.mark.parametrize(("world_size", "max_bytes"), [(2, 1), (4, 775_680), (8, 1 << 20)])
def test_a_mailbox_has_room_for_two_messages_from_each_rank(world_size, max_bytes):
    needed = 2 * world_size * max_bytes
    assert needed < peer_memory_bytes(world_size, max_bytes) <= 1.05 * needed + (2 << 20)


def test_one_rank_needs_no_peer_memory():
    group, x = LoopbackGroup(CPU, 0, 2), torch.tensor([[1.0], [2.0]])
    group.use_peer_memory(ShimLauncher(peer_kernels()), MAX_BYTES)
    with group.decoding():
        assert group.gather_columns(x, HeapWorkspace(CPU)).tolist() == [[1, 1], [2, 2]]
    group.check()
    assert peer_memory_bytes(1, MAX_BYTES) == 0
