"""Which requests the API key lets in, both while the model loads and after."""

import hashlib
import hmac
from collections.abc import Iterable, Iterator

from pydantic import SecretStr

OPEN_PATHS = ("/health", "/metrics")
REFUSAL = "This server needs its API key, as `Authorization: Bearer KEY` or as `x-api-key: KEY`."

Headers = Iterable[tuple[bytes, bytes]]  # with the names in lower case


def has_key(headers: Headers, key: SecretStr) -> bool:
    expected = _digest(key.get_secret_value().encode())
    return any(hmac.compare_digest(_digest(offered), expected) for offered in _offered_keys(headers))


def _offered_keys(headers: Headers) -> Iterator[bytes]:
    for name, value in headers:
        scheme, _, credentials = value.partition(b" ")
        if name == b"x-api-key":
            yield value
        elif name == b"authorization" and scheme.lower() == b"bearer":
            yield credentials.strip()


def _digest(key: bytes) -> bytes:
    """Keys are compared by their digests, so that the time taken does not even tell a key's length."""
    return hashlib.sha256(key).digest()
