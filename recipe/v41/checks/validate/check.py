"""What the checks have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import ClassVar, Generic, TypeVar

from v41.checks.validate.client import RequestError
from v41.checks.validate.options import Options
from v41.checks.validate.reply import Json
from v41.checks.validate.server import Server
from v41.checks.validate.sizing import Sizer

Row = TypeVar("Row")
UNMEASURED = "–"


@dataclass(frozen=True)
class Table:
    headings: tuple[str, ...]
    rows: list[tuple[str, ...]]
    text_columns: tuple[int, ...] = (0,)
    """The columns that hold text. The others hold figures."""


def figure(value: float | None, decimals: int = 0) -> str:
    return UNMEASURED if value is None else f"{value:,.{decimals}f}"


class Check(ABC, Generic[Row]):
    """One check. Its constructor validates the options and sends nothing, so a long run cannot end in a usage error."""

    name: ClassVar[str]
    title: ClassVar[str]
    published: ClassVar[str | None] = None
    """What #1277 reports for the same measurement."""

    def __init__(self, server: Server, sizer: Sizer, options: Options, progress: Callable[[str], None]) -> None:
        self.server = server
        self.sizer = sizer
        self.options = options
        self.progress = progress
        self.rows: list[Row] = []
        self.failures: list[str] = []
        self.notes: list[str] = []
        self.finished = False
        self.prepare()

    @abstractmethod
    def prepare(self) -> None: ...

    @abstractmethod
    async def run(self) -> None: ...

    @abstractmethod
    def headline(self) -> str:
        """The result in a few words. Only asked for once there are rows."""

    @abstractmethod
    def table(self) -> Table: ...

    def lead(self) -> tuple[float, str] | None:
        """Tokens a second, and of what, to head the report. Only asked for once there are rows."""
        return None

    def further_tables(self) -> list[Table]:
        return []

    def summary(self) -> Json:
        """Figures over all rows, for JSON."""
        return {}

    @property
    def status(self) -> str:
        return "failed" if self.failures else "passed" if self.finished else "unfinished"

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    @contextmanager
    def step(self, what: str) -> Iterator[None]:
        """A context for one step. A failed request in it is recorded as a failure, and the check goes on."""
        self.progress(f"{self.name}: {what}")
        try:
            yield
        except RequestError as error:
            self.failures.append(f"{what}: {error}")

    def as_json(self) -> Json:
        rows = [asdict(row) for row in self.rows]  # type: ignore[call-overload]
        outcome = {"status": self.status, "failures": self.failures, "notes": self.notes}
        return outcome | {"rows": rows, "summary": self.summary()}
