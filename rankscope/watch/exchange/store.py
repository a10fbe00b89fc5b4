"""A client of c10d's TCPStore, so that a watcher need not import torch.

It speaks the protocol of torch 2.2 and later, and no request of it can make the server wait.
"""

import contextlib
import enum
import socket
import struct
from collections.abc import Iterator, Mapping, Sequence

MOST_BYTES = 4 << 20
"""In one value. The server drops a client that sends more than 8 MiB."""

_MAGIC = 0x3C85F7CE
_ABSENT = b"\0absent"
# torch's older server blocks while it sends, so our requests must fit into the socket's buffer.
_READS_AT_ONCE = 64


def is_tcp_address(address: str) -> bool:
    """A job can also meet at a file."""
    port = address.rpartition(":")[2]
    return "/" not in address and port.isdecimal() and int(port) < 1 << 16


class _Query(enum.IntEnum):
    VALIDATE = 0
    SET = 1
    COMPARE_SET = 2
    ADD = 4
    APPEND = 9


class Store:
    """Calls block while the server does not answer. After an OSError, make a new one."""

    def __init__(self, address: str, prefix: str) -> None:
        host, _, port = address.rpartition(":")
        self._prefix = prefix
        self._socket = socket.create_connection((host.strip("[]"), int(port)))
        if self._socket.getsockname() == self._socket.getpeername():
            # With nobody listening, TCP can connect a port to itself. The job needs that port.
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._socket.close()
            raise ConnectionRefusedError
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._replies = self._socket.makefile("rb")
        self._socket.sendall(struct.pack("<BI", _Query.VALIDATE, _MAGIC))

    def write(self, values: Mapping[str, bytes]) -> None:
        for key, value in values.items():
            self._socket.sendall(self._request(_Query.SET, key, value))

    def append(self, key: str, value: bytes) -> None:
        self._socket.sendall(self._request(_Query.APPEND, key, value))

    def count_up(self, key: str) -> int:
        self._socket.sendall(self._request(_Query.ADD, key) + struct.pack("<q", 1))
        return int.from_bytes(self._receive(8), "little")

    def read(self, key: str) -> bytes:
        return next(self.read_each([key]))

    def read_each(self, keys: Sequence[str]) -> Iterator[bytes]:
        """Empty for an absent key."""
        for first in range(0, len(keys), _READS_AT_ONCE):
            batch = keys[first : first + _READS_AT_ONCE]
            # A GET of an absent key is an error. A swap that fails returns the value.
            requests = (self._request(_Query.COMPARE_SET, key, _ABSENT, _ABSENT) for key in batch)
            self._socket.sendall(b"".join(requests))
            values = [self._receive(int.from_bytes(self._receive(8), "little")) for _ in batch]
            yield from (b"" if value == _ABSENT else value for value in values)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes a thread that waits for a reply
        self._replies.close()
        self._socket.close()

    def _request(self, query: _Query, key: str, *values: bytes) -> bytes:
        parts = (f"/{self._prefix}/{key}".encode(), *values)
        return bytes([query]) + b"".join(struct.pack("<Q", len(part)) + part for part in parts)

    def _receive(self, size: int) -> bytes:
        if size > MOST_BYTES:
            raise ConnectionError("it is not a store of torch's")
        data = self._replies.read(size)
        if len(data) < size:
            raise ConnectionError("the store has closed")
        return data
