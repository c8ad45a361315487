"""One HTTP request and its answer, over a connected socket."""

import io
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from joomiz import wire

_AT_ONCE = 1 << 18


class Answer(io.BufferedReader):
    """The body, read as it arrives. Names in `headers` are spelled `Like-This`. A failure is an `OSError`."""

    def __init__(self, sock: socket.socket) -> None:
        incoming = wire.Incoming()
        super().__init__(_Body(sock, incoming), 1 << 16)
        while not incoming.status:
            incoming.feed(sock.recv(_AT_ONCE))
        self.status, self.reason, self.headers = incoming.status, incoming.reason, dict(incoming.headers)
        self.content_type = self.headers.get("Content-Type", "").partition(";")[0].strip()


def exchange(sock: socket.socket, method: str, target: str, headers: Mapping[str, str], body: bytes | None) -> Answer:
    # A server may refuse and hang up before it has read a large body. Its answer says why.
    with suppress(BrokenPipeError, ConnectionResetError):
        sock.sendall(wire.request(method, target, headers, body))
    return Answer(sock)


class _Body(io.RawIOBase):
    def __init__(self, sock: socket.socket, incoming: wire.Incoming) -> None:
        self._sock, self._incoming = sock, incoming

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        body = self._incoming.body
        while not (body or self._incoming.complete):
            self._incoming.feed(self._sock.recv(_AT_ONCE))
        count = min(len(buffer), len(body))
        buffer[:count] = body[:count]
        del body[:count]
        return count
