"""The page at `/`. Its files hold no data, so they need no key: the page asks for it, and then calls the API."""

from functools import cache
from pathlib import Path

from starlette.responses import Response

_FOLDER = Path(__file__).parent
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    # Even if a reply did become markup, it could run nothing and load nothing. No other site may frame the page.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

PAGE_FILES = {
    "/": _FOLDER / "index.html",
    **{f"/v41/page/{file.name}": file for file in _FOLDER.iterdir() if file.suffix in (".css", ".js")},
}
"""By URL path."""


def page_response(path: str) -> Response:
    file = PAGE_FILES[path]
    return Response(_read(file), headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])


@cache
def _read(file: Path) -> bytes:
    return file.read_bytes()
