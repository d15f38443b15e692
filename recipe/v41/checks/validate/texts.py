"""The texts that `quality` scores: the user's own, or the two for which a loss has been published."""

import logging
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException, IncompleteRead
from pathlib import Path
from urllib.error import HTTPError, URLError

from v41.checks.validate.client import printable
from v41.errors import FaultError, InputError
from v41.settings.paths import cache_dir
from v41.settings.whole_file import write_whole

logger = logging.getLogger(__name__)
_DOWNLOAD_SECONDS = 30
_MOST_BYTES = 2**20


@dataclass(frozen=True)
class PublishedText:
    """A text with a published loss. No hash is published, so it is known by its length and its last words."""

    name: str
    characters: int
    ending: str

    def matches(self, text: str) -> bool:
        return len(text.rstrip()) == self.characters and text.rstrip().endswith(self.ending)


PUBLISHED_TEXTS = (
    PublishedText("ja-kokoro.txt", 19_709, "奥さんとは滅多に顔を合せなかったから。"),
    PublishedText("en-holmes.txt", 44_772, "“IRENE NORTON, _née_ ADLER.”"),
)


def read_text(path: Path, most_characters: int = _MOST_BYTES) -> str:
    """The file's start, without a byte-order mark, and with LF for CRLF."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(most_characters)
    except OSError as error:
        raise InputError(f"--text is {path}, which cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"--text is {path}, which is not UTF-8 text; save it as UTF-8") from None
    if not text.strip():
        raise InputError(f"--text is {path}, which is empty")
    return text


def are_published(texts: list[str]) -> bool:
    found = all(any(map(published.matches, texts)) for published in PUBLISHED_TEXTS)
    return found and len(texts) == len(PUBLISHED_TEXTS)


def fetch_published(folder_url: str) -> list[Path]:
    """The published texts' files in the cache. One that is missing or damaged there is downloaded."""
    paths = [cache_dir() / "texts" / published.name for published in PUBLISHED_TEXTS]
    for published, path in zip(PUBLISHED_TEXTS, paths, strict=True):
        if _holds(path, published):
            continue
        content = _download(folder_url, published)
        try:
            write_whole(path, content)
        except OSError as error:
            raise FaultError(f"cannot write {path}: {error.strerror}. V41_CACHE_DIR names another folder") from None
        if not _holds(path, published):
            path.unlink()
            raise _download_failure(folder_url, published, "what came is not the whole published text")
    return paths


def _holds(path: Path, published: PublishedText) -> bool:
    with suppress(InputError):
        return published.matches(read_text(path))
    return False


def _download(folder_url: str, published: PublishedText) -> bytes:
    url = f"{folder_url}/{published.name}"
    logger.info("Downloading %s", url)
    try:
        with urllib.request.urlopen(url, timeout=_DOWNLOAD_SECONDS) as response:
            content: bytes = response.read(_MOST_BYTES)
            return content
    except HTTPError as error:
        error.close()
        cause = f"HTTP {error.code}"
    except IncompleteRead:
        cause = "the transfer was cut short"
    except URLError as error:
        cause = str(error.reason)
    except (OSError, HTTPException, ValueError) as error:
        cause = str(error)
    raise _download_failure(folder_url, published, printable(cause))


def _download_failure(folder_url: str, published: PublishedText, cause: str) -> FaultError:
    addresses = "".join(f"\n  {folder_url}/{each.name}" for each in PUBLISHED_TEXTS)
    flags = " ".join(f"--text {each.name}" for each in PUBLISHED_TEXTS)
    return FaultError(
        f"cannot download {published.name}: {cause}. Try again, or get these two files on another machine:{addresses}\n"
        f"Then `v41 validate quality {flags}` makes the same comparison with the published loss."
    )
