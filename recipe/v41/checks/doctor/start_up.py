"""The checks that `v41 serve` makes before it loads anything. They only ask, and never initialise CUDA."""

import logging

from v41.checks.doctor.findings import Finding, Status
from v41.checks.doctor.gpus import check_gpus, has_unusable_volta_cards
from v41.checks.doctor.host import check_ram
from v41.engine.plan.planner import Plan
from v41.errors import FaultError
from v41.settings.choices import Choices

logger = logging.getLogger(__name__)


def check_machine(choices: Choices) -> None:
    """Logs each warning, and raises for the failures. Needs choices that have been fitted to the machine."""
    device = choices["device"]
    if device.value == "cpu":
        if device.origin == "machine" and has_unusable_volta_cards():
            _log_faults(list(check_gpus(None, measure=False)))
        return
    findings = list(check_gpus(choices["tp"].value, measure=False))
    _log_faults([finding for finding in findings if finding.status != Status.FAILED])
    if failures := [f"\n  {finding}." for finding in findings if finding.status == Status.FAILED]:
        raise FaultError(
            f"this machine is not ready:{''.join(failures)}\n`v41 doctor` checks more; --skip-checks serves regardless"
        )


def warn_of_short_ram(plan: Plan) -> None:
    """Warns if the RAM or a cgroup is too small. The plan itself decides whether the server starts."""
    _log_faults(list(check_ram(plan)))


def _log_faults(findings: list[Finding]) -> None:
    for finding in findings:
        if finding.status in (Status.WARNING, Status.FAILED):
            logger.warning("%s.", finding)
