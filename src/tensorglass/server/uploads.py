"""Receives a request's body, within the limits on its size and on the time that it takes."""

import asyncio
import zlib

from starlette.requests import Request

from tensorglass.server.limits import ServerLimits
from tensorglass.server.refusals import HttpRefusal, over_limit

# The routes whose bodies hold sound or tensors.
_UPLOAD_PREFIXES = ("/v1/audio/", "/v2/")
# With this, zlib takes both its own header and gzip's.
_ANY_HEADER = 32 + zlib.MAX_WBITS


async def receive_body(request: Request, path: str, limits: ServerLimits) -> bytes:
    """Read and decompress a body. One that declares too large a size is refused before any of it is read."""
    limit_name = "max_upload_bytes" if path.startswith(_UPLOAD_PREFIXES) else "max_body_bytes"
    limit = getattr(limits, limit_name)

    def check(size: int) -> None:
        if size > limit:
            raise over_limit(413, "The body is too large", limit_name, limit)

    check(int(request.headers.get("content-length", 0)))
    chunks = []
    received = 0
    try:
        async with asyncio.timeout(limits.client_timeout):
            async for chunk in request.stream():
                received += len(chunk)
                check(received)
                chunks.append(chunk)
    except TimeoutError:
        raise over_limit(408, "The body came too slowly", "client_timeout", limits.client_timeout) from None
    body = b"".join(chunks)

    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding != "identity":
        body = await asyncio.to_thread(_decompress, body, encoding, limit + 1)
        check(len(body))
    return body


def _decompress(body: bytes, encoding: str, most: int) -> bytes:
    """Give at most the first `most` bytes of a compressed body."""
    if encoding not in ("gzip", "deflate"):
        raise HttpRefusal(415, f"A body may be compressed with gzip or deflate, not {encoding!r}.")
    decompressor = zlib.decompressobj(_ANY_HEADER)
    try:
        plain = decompressor.decompress(body, most)
    except zlib.error as error:
        raise HttpRefusal(400, f"The body is not valid {encoding}: {error}.") from None
    if len(plain) < most and not decompressor.eof:
        raise HttpRefusal(400, f"The body's {encoding} stream is cut short.")
    return plain
