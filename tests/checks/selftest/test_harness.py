"""The harness passes a right backend, and names each fault that is planted in one."""

import math

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.ops.rigs import TorchRig
from v41.checks.selftest.ops.draw import Draw
from v41.checks.selftest.ops.guards import GuardedWorkspace
from v41.checks.selftest.ops.harness import DecodeChecks, problems_of
from v41.checks.selftest.ops.rules import INT8, ROUNDED
from v41.checks.selftest.ops.table import CASES
from v41.checks.selftest.ops.table.attention import Attend
from v41.checks.selftest.ops.table.experts import ExpertsDown, Logits, Route
from v41.checks.selftest.ops.table.indexer import IndexScores, Scores, SelectRows
from v41.checks.selftest.ops.table.matrices import Linear
from v41.checks.selftest.ops.table.rows import RmsNorm, Rotate, RoundTies, StoreRows
from v41.checks.selftest.ops.table.stream import UpdateStream
from v41.checks.selftest.ops.tokens import at
from v41.ops.operands import Rounding, Routing, Rows
from v41.ops.reference import rounding as roundings
from v41.ops.reference.backend import ReferenceOps

NORM = RmsNorm(tokens=5, width=128)


def problems(case, checks=DecodeChecks.ALL, **methods):
    """The problems that the harness finds in the reference backend, with `methods` in place of its own."""
    return "\n".join(problems_of(case, TorchRig(type("Faulty", (ReferenceOps,), methods)), checks))


def norm_problems(spoil, case=NORM):
    """The problems found in a norm that writes into the workspace, as a kernel does, and then calls `spoil(out, x)`."""

    def rms_norm(self, x, norm):
        out = self.workspace.take(x.shape, torch.float32).copy_(ReferenceOps.rms_norm(self, x, norm))
        spoil(out, x)
        return out

    return problems(case, rms_norm=rms_norm)


def beyond(tensor, offset):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + offset)


def test_a_right_backend_passes():
    assert norm_problems(lambda out, x: None) == ""


@pytest.mark.parametrize("op", sorted({case.op for case in CASES}))
def test_the_reference_passes_every_op_and_its_replay(op):
    def uncached_weight(self, matrix):  # a replay changes a matrix in place
        return self.dequantize(matrix)

    case = next(case for case in CASES if case.op == op)
    assert problems(case, DecodeChecks.REPLAY, _weight=uncached_weight) == ""


def test_one_wrong_row_among_many():
    found = norm_problems(lambda out, x: out[777].mul_(1.01), RmsNorm(tokens=4000, width=128))
    assert "1 of 4000 rows are off by more than 0.002; the worst, [777], by 0.01" in found


def test_one_wrong_value_in_a_long_row():
    want = torch.ones(2, 10_000)
    got = want.clone()
    got[1, 5] = 0
    assert "[1, 5] is 0, not 1" in INT8.disagreement(got, want)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_an_unwritten_output(dtype):
    def rms_norm(self, x, norm):
        out = self.workspace.take(x.shape, dtype)
        out[:, :-1] = ReferenceOps.rms_norm(self, x, norm)[:, :-1]
        return out

    assert "5 of 640 values are unwritten" in problems(NORM, rms_norm=rms_norm)


def test_unwritten_padding():
    def select_rows(self, scores, rows, ratio, candidates, out):
        chosen = torch.empty_like(out)
        ReferenceOps.select_rows(self, scores, rows, ratio, candidates, chosen)
        out.copy_(chosen.where(chosen >= 0, out))

    assert "not -1" in problems(SelectRows(tokens=at(3, 2)), select_rows=select_rows)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda out, x: beyond(out, out.numel()).fill_(1), "4 bytes past the end of a workspace tensor [5, 128]"),
        (lambda out, x: beyond(out, -1).fill_(1), "4 bytes before the start of a workspace tensor"),
        (lambda out, x: beyond(x, x.numel()).fill_(1), "4 bytes past the end of x"),
        (lambda out, x: x[2].zero_(), "wrote to memory of x"),
        (lambda out, x: out.add_(0 * beyond(x, x.numel())), "not finite"),
    ],
)
def test_a_stray_access(spoil, complaint):
    assert complaint in norm_problems(spoil)


def test_a_result_from_a_closed_scope():
    def rms_norm(self, x, norm):
        with self.workspace.scope():
            return self.workspace.take(x.shape, x.dtype).copy_(ReferenceOps.rms_norm(self, x, norm))

    assert "unwritten" in problems(NORM, rms_norm=rms_norm)


def test_a_result_that_depends_on_the_other_rows():
    found = norm_problems(lambda out, x: out.mul_(1 + len(x) * 2**-22))
    assert "token by token: result of token 4 has other bits" in found


def test_a_state_that_depends_on_the_other_rows():
    def update_stream(self, stream, y, coefficients):
        ReferenceOps.update_stream(self, stream, y * (1 + len(y) * 2**-22), coefficients)

    found = problems(UpdateStream(tokens=3, width=256), update_stream=update_stream)
    assert "token by token: stream.copies ends with other bits" in found


def test_positions_baked_into_a_graph():
    def rotate(self, x, rows, frequencies, rounding):
        first_seen = vars(self).setdefault("positions", rows.positions.clone())
        return ReferenceOps.rotate(self, x, Rows(first_seen, rows.slots, rows.max_seq_len), frequencies, rounding)

    assert problems(Rotate(tokens=at(9, 1), heads=2), rotate=rotate).startswith("in a replay: result: 2 of 2 rows")


def test_a_write_to_a_cache_row_of_no_token():
    def store_rows(self, cache, **operands):
        ReferenceOps.store_rows(self, cache, **operands)
        cache[0, 100] = 0

    found = problems(StoreRows(tokens=at(3, 2), rounding=Rounding.WINDOW), store_rows=store_rows)
    assert "512 of 131072 values were written but must be left alone; [0, 100, 0]" in found


def test_a_write_between_the_rows_of_the_scores():
    def index_scores(self, out, **operands):
        ReferenceOps.index_scores(self, out=out, **operands)
        beyond(out, out.shape[1]).fill_(0)

    assert "wrote to memory of out" in problems(IndexScores(tokens=at(50, 2), gaps=True), index_scores=index_scores)


def test_a_read_of_a_window_row_that_gets_no_weight():
    def attend(self, window, rows, **operands):
        too_old = window[rows.slots, (rows.positions - self.geometry.window) % window.shape[1]]
        return ReferenceOps.attend(self, window=window, rows=rows, **operands) + 0 * too_old[:, None]

    assert "not finite" in problems(Attend(tokens=at(300, 2), heads=2, ratio=0), attend=attend)


def test_a_read_of_an_expert_that_no_token_picked():
    def experts_down(self, hidden, routing, experts):
        return ReferenceOps.experts_down(self, hidden, Routing(routing.experts ^ 1, routing.weights), experts)

    case = ExpertsDown(type=Type.IQ1_M, shape=(256, 256), tokens=1)
    assert "not finite" in problems(case, experts_down=experts_down)


def test_an_output_that_passes_through_fp16():
    def linear(self, x, weight):
        return ReferenceOps.linear(self, x, weight).half().float()

    case = Linear(type=Type.Q5_K, shape=(64, 1024), tokens=7, large=True)
    assert "not finite" in problems(case, linear=linear)


def test_minus_zero_ranked_below_plus_zero():
    def select_rows(self, scores, **operands):
        ReferenceOps.select_rows(self, scores - 1e-30 * scores.signbit(), **operands)

    assert "differ" in problems(SelectRows(tokens=at(5000, 1), scores=Scores.ZEROS), select_rows=select_rows)


def test_a_tie_won_by_the_higher_expert():
    def route(self, logits, bias):
        return ReferenceOps.route(self, logits, bias + 1e-6 * torch.arange(len(bias)))

    assert "result.experts" in problems(Route(tokens=5, logits=Logits.TIED), route=route)


@pytest.mark.parametrize("rounding", ROUNDED)
def test_ties_rounded_away_from_zero(rounding, monkeypatch):
    def rotate(self, **operands):
        with monkeypatch.context() as patch:
            patch.setattr(roundings.torch, "round", lambda v: (v + 0.5 * v.sign()).trunc())
            return ReferenceOps.rotate(self, **operands)

    assert "differ" in problems(RoundTies(heads=63, rounding=rounding), rotate=rotate)


@pytest.mark.parametrize(
    ("blocks", "value", "complaint"),
    [(1, 4.0, None), (2, 4.0, "2 of 16 blocks are rounded differently"), (1, 0.0, "more than a step")],
)
def test_only_a_rare_flip_of_one_step_passes(blocks, value, complaint):
    want = torch.full((16, 32), 6.0)
    got = want.clone()
    got[:blocks, 0] = value
    verdict = ROUNDED[Rounding.INDEX].disagreement(got, want)
    assert complaint in verdict if complaint else verdict is None


def test_a_guarded_copy_keeps_its_strides():
    ring = torch.tensor([[[1.0, math.nan]]]).expand(3, -1, -1)
    placed = GuardedWorkspace(ring.device).place("ring", ring)
    assert placed.stride() == ring.stride()
    torch.testing.assert_close(placed, ring, equal_nan=True)


def test_powers_of_two_are_exact():
    one, other = (Draw(torch.device("cpu"), torch.Generator().manual_seed(0), changed=False) for _ in range(2))
    assert one.powers_of_two(-90, 100, 500).tolist() == [2.0**n for n in other.integers(-90, 100, 500).tolist()]
