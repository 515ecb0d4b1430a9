"""GET /ui and its files, which hold no data. The page's scripts read /v2/status."""

import functools
from importlib import resources

from despina.core.buffers import Buffer
from despina.core.errors import quote
from despina.engine.inference.context import Api, RequestContext
from despina.frontends.http.plain_route import ErrorRoute, PlainRoute
from despina.frontends.http.responses import Response, error_headers, status_of
from despina.transport.http1.parsing import HttpError
from despina.transport.http1.service import Route, response_start

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
# Nothing may run or load but the page's own files, and no script may turn text into markup.
_HEADERS = (
    b"Content-Security-Policy: default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; "
    b"img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    b"require-trusted-types-for 'script'\r\nX-Content-Type-Options: nosniff\r\nCache-Control: no-store\r\n"
)


def page_route(path: str, context: RequestContext) -> Route:
    """Returns the route of /ui, or of a file under it.

    A refusal has the page as its body too, so that it can ask for a key. A browser sends no key for the other files.
    """
    name = path.removeprefix("/ui").removeprefix("/")
    refusal = None if name else context.denied.get(Api.STATISTICS) or context.denied.get(Api.MODEL_CONFIG)
    name = name or "page.html"
    if (content := _read_files().get(name)) is None:
        return ErrorRoute(HttpError(404, f"Not Found: {quote(path)}; the status page is /ui"))
    if path == "/ui":  # its links are relative, since a proxy may put the server under a prefix
        content = content.replace(b'="./', b'="ui/')
    kind = _TYPES[name.rpartition(".")[2]]
    start = response_start(status_of(refusal) if refusal else 200, f"{kind}; charset=utf-8")

    async def answer(body: Buffer) -> Response:
        return start + _HEADERS + (error_headers(refusal) if refusal else b""), content

    return PlainRoute(answer, body_limit=0)


@functools.cache
def _read_files() -> dict[str, bytes]:
    files = resources.files("despina.frontends.ui").iterdir()
    return {file.name: file.read_bytes() for file in files if file.name.rpartition(".")[2] in _TYPES}
