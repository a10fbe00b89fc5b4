"""Finds the process at the other end of a socket, a pipe or a file lock, on this host."""

import contextlib
import os
import socket
import stat
import struct
from pathlib import Path

import psutil

# From linux/sock_diag.h and linux/unix_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST = 4, 20, 1
_SHOW_PEER, _PEER_ATTRIBUTE = 4, 2
_UNIX_REQUEST = struct.Struct("=IHHIIBBHIIIII")
_UNIX_REPLY = struct.Struct("=4xH26xHHI")
_ANY = 0xFFFFFFFF


def lineage(pid: int | None) -> list[int]:
    """The process and its ancestors, or nothing if it is not known."""
    with contextlib.suppress(psutil.Error):
        if pid:
            return [pid, *(parent.pid for parent in psutil.Process(pid).parents())]
    return []


def remote_port(pid: int, descriptor: int) -> int | None:
    for connection in psutil.Process(pid).net_connections("tcp"):
        if connection.fd == descriptor and connection.raddr:
            return int(connection.raddr.port)
    return None


def other_end_of(pid: int, descriptor: int) -> int | None:
    name = os.readlink(f"/proc/{pid}/fd/{descriptor}")
    status = os.stat(f"/proc/{pid}/fd/{descriptor}")
    if stat.S_ISFIFO(status.st_mode):
        return _one_of(pid, _holders(name, unlike=_is_writable(pid, descriptor)))
    if not stat.S_ISSOCK(status.st_mode):
        return None
    if peer_inode := _unix_peer(status.st_ino):
        return _one_of(pid, _holders(f"socket:[{peer_inode}]"))
    return _tcp_peer(pid, descriptor)


def holder_of_file_lock(pid: int) -> int | None:
    """In /proc/locks, those who wait for a lock follow its holder, after an arrow."""
    holder = None
    for line in Path("/proc/locks").read_text().splitlines():
        fields = line.split()
        if fields[1] != "->":
            holder = int(fields[4])
        elif int(fields[5]) == pid:
            return holder
    return None


def _tcp_peer(pid: int, descriptor: int) -> int | None:
    ours = [each for each in psutil.Process(pid).net_connections("tcp") if each.fd == descriptor]
    if not ours or not ours[0].raddr:
        return None
    here, there = _plain(ours[0].laddr), _plain(ours[0].raddr)
    connections = psutil.net_connections("tcp")
    ends = [
        each for each in connections if (_plain(each.laddr), _plain(each.raddr)) == (there, here)
    ]
    if not ends:
        return None  # it is on another host
    # Until the server accepts it, a connection belongs to no process.
    listeners = [
        each
        for each in connections
        if each.status == psutil.CONN_LISTEN and _plain(each.laddr)[1:] == there[1:]
    ]
    return next((each.pid for each in (*ends, *listeners) if each.pid), None)


def _plain(address: tuple[str, int] | tuple[()]) -> tuple[object, ...]:
    return (address[0].removeprefix("::ffff:"), address[1]) if address else ()


def _unix_peer(inode: int) -> int | None:
    header = (_UNIX_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _REQUEST, 0, 0)
    request = _UNIX_REQUEST.pack(*header, socket.AF_UNIX, 0, 0, _ANY, inode, _SHOW_PEER, _ANY, _ANY)
    with (
        contextlib.suppress(OSError, struct.error),
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel,
    ):
        kernel.settimeout(1)
        kernel.send(request)
        kind, _, attribute, peer = _UNIX_REPLY.unpack_from(kernel.recv(4096))
        if (kind, attribute) == (_SOCK_DIAG_BY_FAMILY, _PEER_ATTRIBUTE):
            return int(peer)
    return None


def _is_writable(pid: int, descriptor: int | str) -> bool:
    return bool(os.lstat(f"/proc/{pid}/fd/{descriptor}").st_mode & 0o200)


def _holders(name: str, unlike: bool | None = None) -> set[int]:
    """The processes that have it open. A pipe's ends share a name, and differ in being writable."""
    holders = set()
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                is_it = os.readlink(f"/proc/{pid}/fd/{descriptor}") == name
                if is_it and _is_writable(pid, descriptor) != unlike:
                    holders.add(pid)
    return holders


def _one_of(waiter: int, holders: set[int]) -> int | None:
    """A fork inherits every end, so the holder is known only if the others descend from it."""
    holders = holders - set(lineage(waiter)) or holders - {waiter}
    eldest = {holder for holder in holders if holders.isdisjoint(lineage(holder)[1:])}
    if len(eldest) == 1 or all(waiter in lineage(holder) for holder in eldest):
        return min(eldest, default=None)
    return None
