"""What the table covers. A dry run walks every case, the largest too, through the wrappers on the meta device."""

import re
from collections import Counter

import pytest
import torch

from tests.ops.rigs import KernelRig
from v41.checkpoint.formats import SUPPORTED_TYPES
from v41.checks.selftest.ops.case import Cost
from v41.checks.selftest.ops.guards import GuardedWorkspace
from v41.checks.selftest.ops.table import CASES, QUICK_CASES, TIMED_CASES, matching
from v41.checks.selftest.ops.table.experts import ExpertsUp, Picks
from v41.checks.selftest.ops.tensors import by_path, mapped
from v41.comm.peer import peer_kernels
from v41.errors import InputError
from v41.ops.interface import Ops
from v41.ops.matrix import Layout
from v41.ops.toolchain.launcher import DryLauncher
from v41.ops.toolchain.sources import kernel_table

FORMAT_SUFFIX = re.compile("|".join(f"_{type.name.lower()}$" for type in SUPPORTED_TYPES))


def launched_by(cases):
    rig = KernelRig(DryLauncher())
    for case in cases:
        workspace = GuardedWorkspace(rig.device)
        case.run(rig.ops(case.geometry, workspace), mapped(case.operands(case.draw(rig.device)), workspace.place))
    return set(rig.launcher.launched)


def op_kernels():
    """The kernels that the op table must cover. Those of the collectives and the lane have tests of their own."""
    return kernel_table().keys() - peer_kernels().keys() - {"route_and_fetch", "fetch_experts"}


def families(kernels):
    return {FORMAT_SUFFIX.sub("", kernel) for kernel in kernels}


def test_names_are_distinct():
    assert [name for name, count in Counter(case.name for case in CASES).items() if count > 1] == []


@pytest.mark.parametrize("cases", [QUICK_CASES, TIMED_CASES], ids=["quick", "timed"])
def test_every_op_has_a_case(cases):
    assert {case.op for case in cases} == Ops.__abstractmethods__


def test_the_quick_cases_launch_every_kernel():
    assert launched_by(QUICK_CASES) == op_kernels()


def test_every_family_of_kernels_is_timed():
    assert families(launched_by(TIMED_CASES)) == families(op_kernels())


def test_the_wrappers_accept_the_cases_that_only_a_gpu_runs():
    assert launched_by(case for case in CASES if case.cost is Cost.GPU and not case.timed)


@pytest.mark.parametrize("op", sorted(Ops.__abstractmethods__))
def test_a_draw_repeats_and_a_changed_one_differs_only_in_values(op):
    case = next(case for case in QUICK_CASES if case.op == op)
    first, again, changed = (
        by_path(case.operands(case.draw(torch.device("cpu"), changed))) for changed in (False, False, True)
    )
    torch.testing.assert_close(again, first, rtol=0, atol=0, equal_nan=True)
    for path, tensor in first.items():
        assert (changed[path].shape, changed[path].stride()) == (tensor.shape, tensor.stride())
    assert any(not torch.equal(changed[path].nan_to_num(), first[path].nan_to_num()) for path in first)


def test_timed_decode_calls_share_no_expert():
    type = SUPPORTED_TYPES[0]
    case = ExpertsUp(type=type, shape=(256, 256), tokens=6, picks=Picks.DISJOINT, timed=True)
    copies = case.copies(case.operands(case.draw(torch.device("cpu"))), 10)
    offsets = torch.cat([copy["experts"].routed.slots[copy["routing"].experts].flatten() for copy in copies])
    assert len(offsets.unique()) == 10 * 6 * 6
    assert case.work.moved_bytes > 6 * 6 * Layout(type, 128, 256).nbytes


@pytest.mark.parametrize(("pattern", "complaint"), [("(", "not a regular expression"), ("nonsense", "matches none")])
def test_a_bad_filter_is_refused(pattern, complaint):
    with pytest.raises(InputError, match=complaint):
        matching(CASES, pattern)
