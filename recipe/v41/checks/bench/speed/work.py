"""Counts the weights that a pass must read and the products that it must form, from its ops' arguments."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import Tensor

from v41.checks.bench.speed.observing import Call, Kind
from v41.checks.bench.speed.result import Work
from v41.ops.drafting import Markov
from v41.ops.matrix import Layout, Matrix, RoutedExperts
from v41.ops.operands import Experts, ExpertTile, Mixer, ResidualStream, Routing, Rows, Selection
from v41.ops.rounds import row_wise

_Argument = TypeVar("_Argument")
_NO_PRODUCT = ("embed", "dequantize")


def received_bytes(collective: str, message: int, ranks: int) -> int:
    """What a rank receives when each hands `message` bytes to a method of `Group`. A sum goes twice round a ring."""
    shares = {"all_reduce": 2, "start_reduce_scatter": 1, "start_all_to_all": 1}.get(collective, ranks)
    return (ranks - 1) * shares * message // ranks


class WorkCounter:
    """An observer that counts work. It counts only weights and the large products, so its sums are lower bounds."""

    def __init__(self, ranks: int) -> None:
        self.work = Work()
        self._ranks = ranks
        self._within_op = False
        self._unaccompanied: set[int] = set()  # the collectives, by id, since which no op has been launched

    @contextmanager
    def __call__(self, call: Call) -> Iterator[None]:
        outermost = call.kind is Kind.OP and not self._within_op
        if outermost:
            self._count_op(call)
            self._within_op = True
            self._unaccompanied.clear()
        elif call.kind is Kind.COLLECTIVE:
            self.work.collectives += 1
            self.work.received_bytes += self._received(call)
            self._unaccompanied.add(id(call))
        elif call.kind is Kind.WAIT and id(call.arguments[0]) not in self._unaccompanied:
            self.work.overlapped_bytes += self._received(call.arguments[0])
        yield
        self._within_op &= not outermost

    def _received(self, collective: Call) -> int:
        return received_bytes(collective.name, collective.arguments[0].nbytes, self._ranks)

    def _count_op(self, call: Call) -> None:
        if call.name in _NO_PRODUCT:
            return
        tokens = next((len(each) for each in call.arguments if isinstance(each, Tensor | ResidualStream)), 0)
        for argument in call.arguments:
            match argument:
                case Matrix():
                    self._product(argument.layout, tokens)
                case Markov():
                    self._product(argument.head.layout, 1)
                case Mixer():
                    self.work.weight_bytes += argument.fn.nbytes
                    self.work.flops += 2 * tokens * argument.fn.numel()
                case Experts():
                    picks = _first(call, Routing).experts
                    self._product(_part(call, argument.routed), picks.numel(), len(picks.cpu().unique()))
                    is_down = call.name.endswith("down")
                    for shared in (argument.shared_down,) if is_down else (argument.shared_gate, argument.shared_up):
                        self._product(shared.layout, len(picks))
                case ExpertTile():
                    reached = min(len(argument.experts), len(argument.rows))
                    self._product(_part(call, _first(call, RoutedExperts)), len(argument.rows), reached)
        self.work.flops += _attention_flops(call)

    def _product(self, layout: Layout, tokens: int, matrices: int = 1) -> None:
        self.work.weight_bytes += matrices * layout.nbytes
        self.work.flops += 2 * tokens * layout.rows * layout.columns


def _attention_flops(call: Call) -> int:
    """An op's attention FLOPs, as if each token had a full window and selection, and the last token's keys."""
    if call.name == "attend":
        selected = sum(each.indices.shape[1] for each in call.arguments if isinstance(each, Selection))
        return 4 * _first(call, Tensor).numel() * min(call.geometry.window + selected, _first(call, Rows).max_seq_len)
    if call.name == "index_scores" and not row_wise(len(_first(call, Rows))):  # a round's are padded to the context
        scores: Tensor = call.arguments[-1]
        return 2 * _first(call, Tensor).numel() * scores.shape[1]
    return 0


def _part(call: Call, routed: RoutedExperts) -> Layout:
    return routed.layout.down if call.name.endswith("down") else routed.layout.gate_up


def _first(call: Call, kind: type[_Argument]) -> _Argument:
    return next(each for each in call.arguments if isinstance(each, kind))
