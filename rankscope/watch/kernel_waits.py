"""Asks the kernel what a rank's threads are blocked on. It pauses nothing."""

import os
import platform
import re
import stat
import struct
from pathlib import Path

import psutil

from rankscope.core.model.kernel_waits import Blocker, KernelWait
from rankscope.watch.other_ends import holder_of_file_lock, lineage, other_end_of, remote_port

_NUMBERS = {
    # x86-64, AArch64
    "read": (0, 63), "write": (1, 64), "readv": (19, 65), "writev": (20, 66), "accept": (43, 202),
    "accept4": (288, 242), "connect": (42, 203), "sendto": (44, 206), "recvfrom": (45, 207),
    "sendmsg": (46, 211), "recvmsg": (47, 212), "poll": (7, None), "ppoll": (271, 73),
    "select": (23, None), "pselect6": (270, 72), "epoll_wait": (232, None),
    "nanosleep": (35, 101), "clock_nanosleep": (230, 115), "pause": (34, None), "futex": (202, 98),
    "flock": (73, 32), "fcntl": (72, 25), "restart_syscall": (219, 128), "epoll_pwait": (281, 22),
}  # fmt: skip
_CALLS = {numbers[platform.machine() == "aarch64"]: name for name, numbers in _NUMBERS.items()}
_FUTEX_IS_PRIVATE = 128
_UNTIL_A_TIME = 1
_MOST_DESCRIPTORS = 64


class BlockedThread:
    """One thread, for as long as it stays on one line."""

    def __init__(self, pid: int, thread: int, stack: int, store_ports: set[int]) -> None:
        self.stack = stack
        self._pid, self._thread, self._store_ports = pid, thread, store_ports
        self._folder = Path(f"/proc/{pid}/task/{thread}")
        self._first_wakeups: int | None = None
        self._first_deadline = b""
        self._last: tuple[object, KernelWait] | None = None

    def look(self) -> KernelWait | None:
        """None if the kernel does not tell us, or the thread is gone."""
        try:
            return self._look()
        except (OSError, ValueError, IndexError, struct.error, psutil.Error):
            return None

    def _look(self) -> KernelWait | None:
        number, *arguments = (self._folder / "syscall").read_text().split()
        status = (self._folder / "status").read_text()
        wakeups = int(re.findall(r"\nvoluntary_ctxt_switches:\s*(\d+)", status)[0])
        if self._first_wakeups is None:
            self._first_wakeups = wakeups
        call = "running" if number == "running" else _CALLS.get(int(number), "other")
        last = self._last[1] if self._last else None
        # After py-spy's pause a call goes on under this name. One that polls also runs a little.
        if call == "restart_syscall" or (
            call == "running" and last and last.blocker is Blocker.POLLING
        ):
            return last
        values = [int(argument, 16) for argument in arguments]
        descriptors = self._descriptors(call, values)
        has_woken = wakeups > self._first_wakeups + 2  # py-spy's pause accounts for two
        if call == "clock_nanosleep" and values[1] & _UNTIL_A_TIME:
            deadline = self._read_memory(values[2], 16)
            self._first_deadline = self._first_deadline or deadline
            has_woken = deadline != self._first_deadline
        blocker = _blocker(call, values, descriptors, has_woken)
        key = (blocker, descriptors)
        if self._last is None or self._last[0] != key:
            self._last = key, self._with_other_end(blocker, descriptors)
        return self._last[1]

    def _descriptors(self, call: str, arguments: list[int]) -> dict[int, int]:
        """Those that it waits for, each with its type of file."""
        if call in ("poll", "ppoll"):
            entries = self._read_memory(arguments[0], 8 * min(arguments[1], _MOST_DESCRIPTORS))
            numbers = [number for (number,) in struct.iter_unpack("=i4x", entries)]
        elif call in ("select", "pselect6"):
            count = min(arguments[0], 1024) if arguments[1] else 0
            bits = int.from_bytes(self._read_memory(arguments[1], (count + 7) // 8), "little")
            numbers = [number for number in range(count) if bits >> number & 1]
        elif call.startswith("epoll"):
            watched = Path(f"/proc/{self._pid}/fdinfo/{arguments[0]}").read_text()
            numbers = [int(number) for number in re.findall(r"tfd:\s*(\d+)", watched)]
        elif call.startswith(("read", "write", "accept", "connect", "send", "recv")):
            numbers = arguments[:1]
        else:
            numbers = []
        numbers = [number for number in numbers if number >= 0][:_MOST_DESCRIPTORS]
        return {
            number: stat.S_IFMT(os.stat(f"/proc/{self._pid}/fd/{number}").st_mode)
            for number in numbers
        }

    def _read_memory(self, address: int, size: int) -> bytes:
        with open(f"/proc/{self._pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address) if size else b""

    def _with_other_end(self, blocker: Blocker, descriptors: dict[int, int]) -> KernelWait:
        peers: set[int | None] = set()
        if blocker is Blocker.FILE_LOCK:
            peers.add(holder_of_file_lock(self._pid))
        for number, kind in descriptors.items():
            if kind == stat.S_IFSOCK and remote_port(self._pid, number) in self._store_ports:
                return KernelWait(self._thread, self.stack, Blocker.STORE, [])
            peers.add(other_end_of(self._pid, number))
        # An event loop also watches a socket of its own, through which it is woken.
        peers = peers - {None, self._pid} if len(descriptors) > 1 else peers
        peer = peers.pop() if len(peers) == 1 else None
        return KernelWait(self._thread, self.stack, blocker, lineage(peer))


def _blocker(
    call: str, arguments: list[int], descriptors: dict[int, int], has_woken: bool
) -> Blocker:
    if call == "running":
        return Blocker.NOTHING
    if call == "futex":
        return Blocker.LOCK if arguments[1] & _FUTEX_IS_PRIVATE else Blocker.SHARED_LOCK
    if call in ("flock", "fcntl"):
        return Blocker.FILE_LOCK
    if stat.S_IFSOCK in descriptors.values():
        return Blocker.SOCKET
    if stat.S_IFIFO in descriptors.values():
        return Blocker.PIPE
    if descriptors or call == "other":
        return Blocker.OTHER
    return Blocker.POLLING if has_woken else Blocker.SLEEP
