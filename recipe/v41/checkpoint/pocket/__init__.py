"""The pocket model and its drafter, which `v41 serve --demo` serves. docs/testing.md describes them."""

from pathlib import Path

POCKET_FOLDER = Path(__file__).parent
