"""Ends an answer's text at a stop string."""

from collections.abc import Sequence


class StopStrings:
    """Holds back only the text that may yet become one."""

    def __init__(self, strings: Sequence[str] = (), keeps_the_match: bool = False) -> None:
        self.match: str | None = None
        self._strings = strings
        self._longest = max(map(len, strings), default=0)
        self._keeps_the_match = keeps_the_match
        self._held = ""

    def add(self, text: str) -> str:
        """The text that may go out. After a match there is none."""
        if self.match is not None:
            return ""
        text = self._held + text
        ends = [(start + len(string), start, string) for string in self._strings if (start := text.find(string)) >= 0]
        if ends:
            (stop, start, self.match), self._held = min(ends), ""
            return text[: stop if self._keeps_the_match else start]
        starts = range(max(len(text) - self._longest + 1, 0), len(text))
        held = next((start for start in starts if any(s.startswith(text[start:]) for s in self._strings)), len(text))
        self._held = text[held:]
        return text[:held]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text
