"""Checks one case: a backend against the reference, from identical inputs."""

from enum import Flag, auto

from torch import Tensor

from v41.checks.selftest.ops.case import RESULT, Case, Operands
from v41.checks.selftest.ops.guards import GuardedWorkspace
from v41.checks.selftest.ops.rig import Rig
from v41.checks.selftest.ops.tensors import by_path, extent, mapped, same_bits, strided_clone, unexpanded
from v41.ops.operands import SEQUENCE_ROWS
from v41.ops.reference.backend import ReferenceOps


class DecodeChecks(Flag):
    """What is asked of a decode-sized case besides the right answer."""

    NONE = 0
    ALONE = auto()  # each token gives the same bits in a pass of its own
    REPLAY = auto()  # a captured graph is right on other inputs, at other positions
    ALL = ALONE | REPLAY


def problems_of(case: Case, rig: Rig, checks: DecodeChecks = DecodeChecks.ALL) -> list[str]:
    trial = _Trial(case, rig)
    outputs, problems = trial.run_once()
    if not problems and (case.in_round or case.token_count <= SEQUENCE_ROWS):
        if DecodeChecks.ALONE in checks and case.token_count > 1:
            problems += [f"token by token: {problem}" for problem in trial.run_each_alone(outputs)]
        if DecodeChecks.REPLAY in checks:
            problems += [f"in a replay: {problem}" for problem in trial.replay_on_changed_inputs()]
    return problems


class _Trial:
    """Runs one case on guarded copies of its operands, which are restored after each step."""

    def __init__(self, case: Case, rig: Rig) -> None:
        self._case = case
        self._rig = rig
        self._given = case.operands(case.draw(rig.device))
        self._operand_memory = GuardedWorkspace(rig.device)
        self._placed: Operands = mapped(self._given, self._operand_memory.place)
        self._workspace = GuardedWorkspace(rig.device)
        self._ops = rig.ops(case.geometry, self._workspace)

    def run_once(self) -> tuple[dict[str, Tensor], list[str]]:
        outputs = self._case.outputs(self._ops, self._placed)
        return outputs, self._disagreements(outputs) + self._damage()

    def run_each_alone(self, together: dict[str, Tensor]) -> list[str]:
        """Runs each token by itself, in order and on the same state, as decoding without a drafter does."""
        case, problems = self._case, []
        for token in range(case.token_count):
            for path, alone in by_path(case.run(self._ops, self._operands_of(token)), RESULT).items():
                if not same_bits(alone, case.share_of(token, path, together[path])):
                    problems.append(f"{path} of token {token} has other bits than in the whole pass")
        for path, tensor in case.mutated(self._placed).items():
            if not same_bits(tensor, together[path]):
                problems.append(f"{path} ends with other bits than after the whole pass")
        return problems + self._damage()

    def replay_on_changed_inputs(self) -> list[str]:
        replay = self._rig.capture(lambda: self._case.outputs(self._ops, self._placed))
        self._given = self._case.operands(self._case.draw(self._rig.device, changed=True))
        for _, placed, given in self._pairs():
            extent(placed).copy_(extent(given))
        return self._disagreements(replay()) + self._damage()

    def _operands_of(self, token: int) -> Operands:
        def cut(path: str, tensor: Tensor) -> Tensor:
            per_token = path in self._case.per_token or path.partition(".")[0] in self._case.per_token
            return self._case.share_of(token, path, tensor) if per_token else tensor

        operands: Operands = mapped(self._placed, cut)
        return operands

    def _disagreements(self, got: dict[str, Tensor]) -> list[str]:
        rules = self._case.rules
        operands = mapped(self._given, lambda path, tensor: strided_clone(tensor) if path in rules else tensor)
        want = self._case.outputs(ReferenceOps(self._case.geometry, self._rig.device), operands)
        if not got.keys() == want.keys() == rules.keys():
            return [f"gave {sorted(got)}; the reference gave {sorted(want)}, and the rules name {sorted(rules)}"]
        verdicts = {path: rule.disagreement(got[path], want[path]) for path, rule in rules.items()}
        return [f"{path}: {verdict}" for path, verdict in verdicts.items() if verdict]

    def _damage(self) -> list[str]:
        """Restores the operands that the op may write, and reports any other change, between a tensor's rows too."""
        problems = self._operand_memory.breaches() + self._workspace.breaches()
        for path, placed, given in self._pairs():
            if path in self._case.rules:
                unexpanded(placed).copy_(unexpanded(given))
            if not same_bits(extent(placed), extent(given)):
                problems.append(f"wrote to memory of {path} that it must leave alone")
        return problems

    def _pairs(self) -> list[tuple[str, Tensor, Tensor]]:
        given = by_path(self._given)
        return [(path, placed, given[path]) for path, placed in by_path(self._placed).items()]
