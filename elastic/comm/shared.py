"""Messages between workers on one host, through shared memory instead of the network stack.

Each direction between two workers is a small ring buffer of slots, which stays in the CPU's cache.
A byte on a Unix socket says that a slot was filled or emptied. The socket closes when the peer
dies.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import secrets
import select
import socket
import struct
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

from elastic.comm.gather import gather
from elastic.comm.gloo import GlooGroup
from elastic.comm.group import GroupBroken, Messages
from elastic.comm.store import Rendezvous

AVAILABLE = hasattr(os, "memfd_create")
_SLOTS = 8
_SLOT = 256 << 10
_RING = _SLOTS * _SLOT
_FILLED = b"f"
_EMPTIED = b"e"

Spans = deque[tuple[int, int]]
"""The (address, length) of each piece of a tensor still to be copied. A piece fits one slot."""


class _Link:
    """This worker's end of the two rings that it shares with one peer."""

    def __init__(self, connection: socket.socket, memory: int, first: bool) -> None:
        self.connection = connection
        self.outgoing: Spans = deque()
        self.incoming: Spans = deque()
        self._map = mmap.mmap(memory, 2 * _RING)
        os.close(memory)
        base = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self._out, self._in = (base, base + _RING) if first else (base + _RING, base)
        # Running counts of slots.
        self._written = 0  # outgoing, filled by this worker
        self._freed = 0  # outgoing, emptied by the peer
        self._announced = 0  # incoming, filled by the peer
        self._read = 0  # incoming, emptied by this worker
        self._returned = 0  # incoming, which the peer has been told are empty

    def advance(self) -> bool:
        """Copy what the rings allow now. Returns whether any spans remain."""
        before = self._written
        while self.outgoing and self._written - self._freed < _SLOTS:
            address, length = self.outgoing.popleft()
            ctypes.memmove(self._out + self._written % _SLOTS * _SLOT, address, length)
            self._written += 1
        if self._written > before:
            self._notify(self._written - before)
        while self.incoming and self._read < self._announced:
            address, length = self.incoming.popleft()
            ctypes.memmove(address, self._in + self._read % _SLOTS * _SLOT, length)
            self._read += 1
        if self._read - self._returned >= _SLOTS // 2:
            with contextlib.suppress(OSError):  # the peer may have finished and left
                self._notify(0)
        return bool(self.outgoing or self.incoming)

    def _notify(self, filled: int) -> None:
        emptied, self._returned = self._read - self._returned, self._read
        self.connection.sendall(_FILLED * filled + _EMPTIED * emptied, socket.MSG_NOSIGNAL)

    def listen(self) -> None:
        """Block until the peer says that it has filled or emptied slots."""
        if not (news := self.connection.recv(4 * _SLOTS)):
            raise ConnectionResetError("Connection closed by peer")
        self._announced += news.count(_FILLED)
        self._freed += news.count(_EMPTIED)


class SharedGroup(GlooGroup):
    """A Gloo group that uses shared memory for `neighbours`, the ranks on this host."""

    def __init__(
        self, rendezvous: Rendezvous, name: str, rank: int, size: int, neighbours: Sequence[int]
    ) -> None:
        super().__init__(rendezvous, name, rank, size)
        self._neighbours = [peer for peer in neighbours if peer != rank]
        if len(self._neighbours) == size - 1:
            self.depth = 1
        self._links: dict[int, _Link] = {}
        self._sockets: list[socket.socket] = []
        self._in_use = threading.Lock()

    def connect(self) -> None:
        super().connect()
        listener = self._socket()
        name = f"\0elastic-{secrets.token_hex(8)}"
        listener.bind(name)
        listener.listen(socket.SOMAXCONN)
        names = gather(self, name)
        try:
            self._links = dict(self._link(peer, names[peer], listener) for peer in self._neighbours)
        except OSError as error:
            raise GroupBroken(str(error)) from None
        listener.shutdown(socket.SHUT_RDWR)

    def _descriptors(self) -> int:
        # A socket and a mapping for each link, the listener, and the memory being passed.
        return super()._descriptors() + 2 * len(self._neighbours) + 2

    def _socket(self, accepted: socket.socket | None = None) -> socket.socket:
        self._sockets.append(connection := accepted or socket.socket(socket.AF_UNIX))
        self.check()  # an earlier abort could not shut this socket down
        return connection

    def _link(self, peer: int, name: str, listener: socket.socket) -> tuple[int, _Link]:
        """Connect to `peer` if its rank is lower, or else accept any higher rank."""
        if peer < self.rank:
            connection = self._socket()
            memory = os.memfd_create("elastic")
            try:
                os.ftruncate(memory, 2 * _RING)
                connection.connect(name)
                socket.send_fds(connection, [struct.pack("i", self.rank)], [memory])
            except OSError:
                os.close(memory)
                raise
            return peer, _Link(connection, memory, first=False)
        while _user_of(connection := self._socket(listener.accept()[0])) != os.geteuid():
            connection.close()  # any user of the host can connect to an abstract socket
        greeting, memories, flags, _ = socket.recv_fds(connection, 4, 1)
        if flags & socket.MSG_CTRUNC:  # the kernel drops a descriptor for which there is no room
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if not memories:
            raise ConnectionResetError("Connection closed by peer")
        return struct.unpack("i", greeting)[0], _Link(connection, memories[0], first=True)

    def post(self, sends: Messages, receives: Messages) -> list[Any]:
        """The neighbours' messages are done when it returns."""
        if not (sends or receives):
            return []
        with self._in_use:
            self.check()
            busy: dict[int, _Link] = {}
            far_sends = self._queue(sends, busy, outgoing=True)
            far_receives = self._queue(receives, busy, outgoing=False)
            try:
                works = super().post(far_sends, far_receives)
                _pump(list(busy.values()))
            except (OSError, GroupBroken) as error:
                self.abort()  # the links still hold addresses of this call's tensors
                raise GroupBroken(str(error)) from None
        return works

    def _queue(self, messages: Messages, busy: dict[int, _Link], outgoing: bool) -> Messages:
        """Queue messages on their links, which join `busy`. Returns those for other hosts."""
        far = []
        for peer, tensor in messages:
            if (link := self._links.get(peer)) is None:
                far.append((peer, tensor))
                continue
            if not tensor.is_contiguous():
                raise ValueError("a message must be contiguous")
            busy[peer] = link
            start = tensor.data_ptr()
            end = tensor.data_ptr() + tensor.nbytes
            spans = link.outgoing if outgoing else link.incoming
            spans.extend((at, min(_SLOT, end - at)) for at in range(start, end, _SLOT))
        return far

    def abort(self) -> None:
        super().abort()
        for connection in list(self._sockets):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        super().close()
        with self._in_use:
            for connection in self._sockets:
                connection.close()
            self._links = {}
            self._sockets = []


def _pump(links: list[_Link]) -> None:
    """Copy and wait in turn until no link has spans left."""
    while links := [link for link in links if link.advance()]:
        if len(links) == 1:
            links[0].listen()
            continue
        by_descriptor = {link.connection.fileno(): link for link in links}
        poll = select.poll()
        for descriptor in by_descriptor:
            poll.register(descriptor, select.POLLIN)
        for descriptor, _ in poll.poll():
            by_descriptor[descriptor].listen()


def _user_of(connection: socket.socket) -> int:
    return struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
