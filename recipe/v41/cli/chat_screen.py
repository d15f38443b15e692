"""`v41 chat` on the terminal: the reply on stdout as it is, all else dimmed on stderr."""

import sys
from typing import TextIO

from v41.checks.validate.client import printable
from v41.checks.validate.reply import Output

_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"


class Screen:
    def __init__(self) -> None:
        self._mid_line: TextIO | None = None

    def show(self, output: Output) -> None:
        self.aside(output.thought)
        self._write(sys.stdout, output.text)

    def aside(self, text: str) -> None:
        self._write(sys.stderr, text)

    def end_line(self) -> None:
        if self._mid_line:
            print(file=self._mid_line, flush=True)
            self._mid_line = None

    def _write(self, file: TextIO, text: str) -> None:
        if not text:
            return
        if self._mid_line is not file:
            self.end_line()
        dim = file is sys.stderr and file.isatty()
        print(f"{_DIM}{printable(text)}{_PLAIN}" if dim else printable(text), end="", file=file, flush=True)
        self._mid_line = None if text.endswith("\n") else file
