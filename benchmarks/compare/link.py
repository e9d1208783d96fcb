"""A slowed link: the loopback device of a network namespace that ends with its trial."""

import os
import re
import subprocess
from pathlib import Path


def behind_link(mbit: int) -> list[str]:
    """A command prefix that puts the command behind a link. Both directions share the rate."""
    shape = f"tc qdisc add dev lo root tbf rate {mbit}mbit burst 512kb latency 200ms"
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    script = f'PATH="$PATH:/usr/sbin:/sbin"; ip link set lo up && {shape} && exec "$@"'
    return ["unshare", *as_root, "--net", "sh", "-c", script, "link"]


def obstacle(mbit: int) -> str | None:
    """Why this machine cannot slow a link, if it cannot."""
    try:
        probe = subprocess.run(
            [*behind_link(mbit), "true"], capture_output=True, text=True, timeout=10
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"no slowed link: {error}"
    return f"no slowed link: {probe.stderr.strip()}" if probe.returncode else None


def bytes_carried(pid: int) -> int:
    """The bytes that loopback has carried so far in the network namespace of `pid`."""
    return int(re.findall(r"\blo:\s*(\d+)", Path(f"/proc/{pid}/net/dev").read_text())[0])
