"""Framed messages over one socket. Each worker has its own, so a death can't hold a shared lock."""

import contextlib
import errno
import socket
import struct
from array import array
from collections import deque

_LENGTH = struct.Struct("<Q")
_READ_SIZE = 1 << 18
_MAX_FDS = 253  # The kernel's limit for one message.
_QUIET = int(getattr(socket, "MSG_NOSIGNAL", 0))
_TRUNCATED = int(getattr(socket, "MSG_CTRUNC", 0))
_CLOSE_ON_EXEC = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))


def socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # socket.setdefaulttimeout would otherwise apply.
        if end.family in (socket.AF_INET, socket.AF_INET6):
            # Windows pairs sockets over TCP, which would hold a small message back until the last
            # is acknowledged.
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
    return pair


class Channel:
    """One end of the socket between the training process and a worker."""

    def __init__(self, end: socket.socket, fds: deque[int] | None = None) -> None:
        """Descriptors that arrive are appended to `fds`. Without it, none is expected."""
        self.socket = end
        self.outbox = bytearray()
        self._fds = fds
        self._inbox = bytearray()
        self._scratch = memoryview(bytearray(_READ_SIZE))

    def send(self, message: bytes, fds: list[int] | None = None) -> None:
        """Blocks until all is written. For the worker's end."""
        data = _LENGTH.pack(len(message)) + message
        if fds:
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))]
            data = data[self.socket.sendmsg([data], rights, _QUIET) :]
        if data:
            self.socket.sendall(data, _QUIET)

    def post(self, message: bytes) -> None:
        """Never blocks, since the worker may be hung. What doesn't fit waits in `outbox`."""
        self.outbox += _LENGTH.pack(len(message))
        self.outbox += message
        self.flush()

    def flush(self) -> None:
        try:
            del self.outbox[: self.socket.send(self.outbox, _QUIET)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.outbox.clear()  # Reading will find that the worker is dead.

    def receive(self) -> list[bytearray]:
        """Read once, and return the messages now complete.

        `EOFError` means that no more will come.
        """
        try:
            count = self._read()
        except ConnectionError:
            count = 0
        if not count:
            raise EOFError
        inbox, messages = self._inbox, []
        inbox += self._scratch[:count]
        while len(inbox) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(inbox)[0]
            if len(inbox) < end:
                break
            messages.append(inbox[_LENGTH.size : end])
            del inbox[:end]
        return messages

    def _read(self) -> int:
        if self._fds is None:
            return self.socket.recv_into(self._scratch)
        room = socket.CMSG_SPACE(4 * _MAX_FDS)
        count, rights, flags, _ = self.socket.recvmsg_into([self._scratch], room, _CLOSE_ON_EXEC)
        for _, _, data in rights:
            self._fds += array("i", data)
        if flags & _TRUNCATED:
            raise OSError(
                errno.EMFILE, "Too many open files to receive a batch. Raise `ulimit -n`."
            )
        return count

    def close(self) -> None:
        self.socket.close()
        while self._fds:
            socket.close(self._fds.pop())
