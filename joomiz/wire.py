"""A client's side of HTTP/1.1 with no I/O, on `httptools`, for the command line and for the server's own calls.

Importing a whole client library takes a command longer than a small plan and apply take, and calling through one was a
third of each step of a chain.
"""

from collections.abc import Mapping

import httptools

_LONGEST_HEAD = 1 << 17


def request(method: str, target: str, headers: Mapping[str, str], body: bytes | None) -> bytes:
    """Raises ValueError for text that could end its line."""
    lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    if " " in target or not all(line.isascii() and line.isprintable() for line in lines):
        raise ValueError("a path or a header may hold only printable ASCII")
    if body is not None or method != "GET":
        lines.append(f"Content-Length: {len(body or b'')}")
    return "\r\n".join([*lines, "", ""]).encode() + (body or b"")


class Incoming:
    """One answer, as far as it has come. Names in `headers` are spelled `Like-This`. `on_` methods are the parser's."""

    def __init__(self) -> None:
        self.status, self.reason = 0, ""
        self.headers: list[tuple[str, str]] = []
        self.body = bytearray()
        """Its reader may take bytes off the front."""
        self.complete = False
        self.reusable = False
        """Whether the connection may carry another call."""
        self._since_body = 0
        self._parser = httptools.HttpResponseParser(self)
        # Small devices write these. The danger is to a proxy, which passes on what it has read.
        self._parser.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_chunked_length=True,
            lenient_keep_alive=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )

    def feed(self, data: bytes | bytearray) -> None:
        """Takes what was received, which is nothing at the end. Raises `ConnectionError`, which quotes none of it."""
        if not data:
            if not self.status or any(name in ("Content-Length", "Transfer-Encoding") for name, _ in self.headers):
                raise ConnectionError("it closed before the answer was complete")
            self.complete = True
            return
        self._since_body += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.reusable = False
            if not self.complete:
                raise ConnectionError("the answer is not HTTP") from None
        if self._since_body > _LONGEST_HEAD and not self.complete:
            raise ConnectionError("the answer's headers are too long")

    def on_message_begin(self) -> None:
        if self.complete:
            raise ConnectionError  # Stops the parser, so that nothing is taken from an answer that nobody asked for.
        self.reason, self.headers = "", []

    def on_status(self, reason: bytes) -> None:
        self.reason += reason.decode("latin-1")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers.append((name.decode("latin-1").rstrip().title(), value.decode("latin-1").rstrip(" \t")))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status

    def on_body(self, data: bytes) -> None:
        self.body += data
        self._since_body = 0

    def on_message_complete(self) -> None:
        self.complete = bool(self.status)
        self.reusable = self.complete and self._parser.should_keep_alive()
