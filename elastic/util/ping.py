"""Asking whether a machine's kernel is there, whatever its processes are doing.

A kernel accepts or refuses a TCP connection by itself, even for a process that is stopped.
"""

import contextlib
import errno
import select
import socket
from collections.abc import Sequence

from elastic.util import descriptors

ATTEMPTS = 8
"""Each is a connection of its own, since TCP repeats a lost SYN only after a second."""
_ANSWERS = (0, errno.ECONNREFUSED, errno.ECONNRESET)
_NO_ANSWER = (errno.EINPROGRESS, errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ETIMEDOUT)


def refusing_socket(address: str) -> socket.socket:
    """Holds a port that refuses every connection. A listener's full backlog would drop them."""
    holder = socket.socket(_family(address))
    try:
        holder.bind((address, 0))
    except OSError:
        holder.close()
        raise
    return holder


def kernel_answers(address: str, ports: Sequence[int], timeout_s: float) -> bool | None:
    """Whether any of these ports accepts or refuses in time. None if this machine cannot ask.

    It counts attempts and reads no clock, so time in which the caller stood still is no evidence.
    """
    if descriptors.free() < 4 * ATTEMPTS:  # the last ones are the training thread's
        return None
    waiting: dict[int, socket.socket] = {}
    poller = select.poll()

    def outcomes(wait_s: float) -> list[int]:
        # A wait that a signal has interrupted may end without a last look.
        ready = [number for number, _ in poller.poll(1000 * wait_s) or poller.poll(0)]
        for number in ready:
            poller.unregister(number)
        return [waiting[n].getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) for n in ready]

    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        for attempt in range(ATTEMPTS):
            connection = cleanup.enter_context(socket.socket(_family(address)))
            connection.setblocking(False)
            codes = [connection.connect_ex((address, ports[attempt % len(ports)]))]
            if codes == [errno.EINPROGRESS]:
                waiting[connection.fileno()] = connection
                poller.register(connection, select.POLLOUT)
            # An error on the way, such as a router's, does not shorten the wait.
            while all(code in _NO_ANSWER for code in codes) and codes:
                codes = outcomes(timeout_s / ATTEMPTS)
            if codes:
                return True if any(code in _ANSWERS for code in codes) else None
        return False
    return None


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
