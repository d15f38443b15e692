"""Reads a published file from the Hugging Face hub, or from the mirror in HF_ENDPOINT, as a series of byte ranges.

`hf_hub_download` is not used. It deletes what it has when it is interrupted, which can be 111 GB, and without Xet, as
on most mirrors, it refuses a file over 50 GB. The hub's CDN serves any file in ranges.
"""

import logging
import re
import threading
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any

from huggingface_hub import constants, get_session, hf_hub_url, hf_raise_for_status
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, http_stream_backoff, httpx  # type: ignore[attr-defined]

from v41 import __version__
from v41.checkpoint.published import PublishedFile
from v41.errors import FaultError, InputError

logger = logging.getLogger(__name__)

_CONNECTIONS = 4
_PIECE_BYTES = 64 << 20  # each costs a request, of which the hub allows some thousands in five minutes
_TIMEOUT_SECONDS = 60
_RETRY_SECONDS = (0.5, 1, 2, 4, 8, 15, 30, 60)  # pauses before retries; they restart when a try brings a byte
_QUOTE_CHARACTERS = 200
_SHA256 = re.compile("[0-9a-f]{64}")
_ADVICE_BY_STATUS = {
    401: "If the repository is gated, accept its terms and set HF_TOKEN; otherwise check the token and HF_ENDPOINT",
    403: "If the repository is gated, accept its terms and set HF_TOKEN",
    404: "The file or its revision is not there; check HF_ENDPOINT, or try the other --layout",
    429: "That is a rate limit: wait some minutes, or set HF_TOKEN for a higher one",
}


class RemoteFile:
    """A file on the hub. Constructing one asks for its first byte, and refuses a file that is not the published one."""

    def __init__(self, file: PublishedFile) -> None:
        self._file = file
        self._url = hf_hub_url(file.repository, file.name, revision=file.revision)
        self._headers = _request_headers()
        with self._explained(), self._get(range(1)) as response:
            ranged = "Content-Range" in response.headers
            size, sha256 = _size_of(response), _hash_of(response)
        if size is not None and not (file.has_size(size) and (sha256 is None or file.has_hash(sha256))):
            tagged = f" and the SHA-256 {sha256}" if sha256 else ""
            raise FaultError(
                f"{self._url} is not the published file: it has {size:,} bytes{tagged}, where v41 expects "
                f"{file.nbytes:,} bytes and the SHA-256 {' or '.join(file.versions)}. Check HF_ENDPOINT"
            )
        if size is None or (size > _PIECE_BYTES and not ranged):
            raise self._no_ranges()
        self.nbytes = size

    def pieces(self, start: int) -> Generator[bytearray, None, None]:
        """The bytes from `start` on, in order. Several pieces are on their way at a time."""
        abandoned = threading.Event()
        pending: deque[AsyncResult[bytearray]] = deque()
        # Its threads are daemons, so Ctrl-C need not wait for one that sleeps out a rate limit.
        with ThreadPool(_CONNECTIONS) as pool, self._explained():
            try:
                for first in range(start, self.nbytes, _PIECE_BYTES):
                    extent = range(first, min(first + _PIECE_BYTES, self.nbytes))
                    pending.append(pool.apply_async(self._piece, (extent, abandoned)))
                    if len(pending) > _CONNECTIONS:
                        yield pending.popleft().get()
                while pending:
                    yield pending.popleft().get()
            finally:
                abandoned.set()

    def _piece(self, extent: range, abandoned: threading.Event) -> bytearray:
        piece, waits = bytearray(), iter(_RETRY_SECONDS)
        while len(piece) < len(extent) and not abandoned.is_set():
            had = len(piece)
            try:
                self._append(piece, extent[had:])
            except httpx.TransportError as error:
                if len(piece) > had:
                    waits = iter(_RETRY_SECONDS)
                if (seconds := next(waits, None)) is None:
                    raise
                logger.warning("%s broke off at byte %d (%s); going on", self._file.name, extent[0] + len(piece), error)
                abandoned.wait(seconds)
        return piece

    def _append(self, piece: bytearray, extent: range) -> None:
        whole = len(piece) + len(extent)
        # If the library retried a lost connection, it would close the other threads' connections too.
        with self._get(extent, retry_on_exceptions=()) as response:
            served = response.headers.get("Content-Range", f"bytes 0-{self.nbytes - 1}/")
            if not served.startswith(f"bytes {extent[0]}-{extent[-1]}/"):
                raise self._no_ranges()
            for chunk in response.iter_bytes():
                piece += chunk[: whole - len(piece)]
        if len(piece) < whole:
            raise httpx.ReadError("the reply ended early")

    @contextmanager
    def _get(self, extent: range, **retries: Any) -> Iterator[httpx.Response]:
        """Requests a range, always via the hub, as the CDN's addresses expire. The library waits out 429 and 5xx."""
        headers = self._headers | {"Range": f"bytes={extent[0]}-{extent[-1]}"}
        with http_stream_backoff("GET", self._url, headers=headers, timeout=_TIMEOUT_SECONDS, **retries) as response:
            hf_raise_for_status(response)
            yield response

    def _no_ranges(self) -> FaultError:
        return FaultError(f"{self._url} does not serve byte ranges; name another mirror in HF_ENDPOINT")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except HfHubHTTPError as error:
            status = error.response.status_code
            advice = _ADVICE_BY_STATUS.get(status, "Try again later")
            words = f" ({error.server_message[:_QUOTE_CHARACTERS]!r})" if error.server_message else ""
            raise FaultError(f"{self._url} answered {status} {error.response.reason_phrase}{words}. {advice}") from None
        except OfflineModeIsEnabled:
            raise FaultError(f"HF_HUB_OFFLINE is set, and {self._file.name} must be downloaded; unset it") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise FaultError(
                f"cannot get {self._file.name} from {constants.ENDPOINT}: {str(error) or type(error).__name__}. "
                "Check the network, HTTPS_PROXY and HF_ENDPOINT"
            ) from None


def _request_headers() -> dict[str, str]:
    try:
        get_session()
    except (ImportError, ValueError):
        raise InputError(
            "ALL_PROXY, HTTPS_PROXY or HTTP_PROXY names a proxy that v41 cannot use, such as a SOCKS one; "
            "unset it, or give the proxy's http:// address"
        ) from None
    except OSError as error:
        raise InputError(f"cannot load the certificates in SSL_CERT_FILE or SSL_CERT_DIR: {error}") from None
    headers = build_hf_headers(library_name="v41", library_version=__version__)
    if not headers.get("authorization", "").isascii():
        raise InputError("the Hugging Face token has a character that no token has; copy it into HF_TOKEN again")
    return headers | {"Accept-Encoding": "identity"}


def _size_of(response: httpx.Response) -> int | None:
    size = response.headers.get("Content-Range", response.headers.get("Content-Length", "")).rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def _hash_of(response: httpx.Response) -> str | None:
    """The SHA-256 that the hub sends with its redirect. A plain ETag may look like one, but is the CDN's own hash."""
    tags = (step.headers.get("X-Linked-Etag", "") for step in (*response.history, response))
    return next((match[0] for tag in tags if (match := _SHA256.search(tag))), None)
