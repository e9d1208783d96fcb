"""The TCP stores through which the members of a group find each other. Each worker hosts one."""

import ipaddress
import os
import socket
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch.distributed as dist

from elastic.util import descriptors

_STORE_DESCRIPTORS = 12
"""A store's listener, its own client, and libuv's event loop."""


@dataclass(frozen=True)
class Rendezvous:
    """The store at which one group's members meet, and the group's timeouts."""

    host: str
    port: int
    prefix: str
    """Names the generation or the replica, so that a late worker cannot join a newer group."""
    connect_s: float
    """How long forming the group may take."""
    wait_s: float
    """The backend's own timeout for a wait. The coordinator aborts the group well before it."""

    def store(self, name: str) -> dist.Store:
        client = dist.TCPStore(
            self.host, self.port, is_master=False, timeout=timedelta(seconds=self.connect_s)
        )
        return dist.PrefixStore(f"{self.prefix}/{name}", client)


def host_store(address: str) -> dist.TCPStore:
    """Serve a store on `address` alone. By default, torch listens on every interface."""
    descriptors.require(_STORE_DESCRIPTORS)  # else torch says only that its loop failed
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def bind_backends(address: str) -> None:
    """Point Gloo and NCCL at the interface that has this address, unless the user chose one."""
    loopback = ipaddress.ip_address(address).is_loopback
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address in (address, "127.0.0.1" if loopback else "") for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
            return
