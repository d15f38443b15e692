"""What a check says."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from v41.errors import FaultError, InputError

GIGABYTE = 1e9


class Status(StrEnum):
    OK = "ok"
    WARNING = "warning"  # it will run, but slower or at a risk
    FAILED = "failed"
    UNKNOWN = "unknown"  # the machine would not say
    SKIPPED = "skipped"  # it does not apply here


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str
    remedy: str | None = None

    def __str__(self) -> str:
        return f"{self.check}: {self.detail}" + (f". {self.remedy}" if self.remedy else "")


def ok(check: str, detail: str) -> Finding:
    return Finding(check, Status.OK, detail)


def warning(check: str, detail: str, remedy: str) -> Finding:
    return Finding(check, Status.WARNING, detail, remedy)


def failed(check: str, detail: str, remedy: str) -> Finding:
    return Finding(check, Status.FAILED, detail, remedy)


def unknown(check: str, cause: str) -> Finding:
    return Finding(check, Status.UNKNOWN, f"could not tell: {cause}")


def skipped(check: str, reason: str) -> Finding:
    return Finding(check, Status.SKIPPED, reason)


def refusal(check: str, error: InputError | FaultError) -> Finding:
    """A failure from the error that would stop `serve`: its first sentence is the cause, and the rest the remedy."""
    cause, _, remedy = str(error).partition(". ")
    return Finding(check, Status.FAILED, cause, remedy.removesuffix(".") or None)


def guarded(check: str, findings: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    """Turns any error in `findings` into an unknown finding, so that the other checks still run."""
    try:
        yield from findings()
    except Exception as error:
        yield unknown(check, f"{type(error).__name__}: {error}")
