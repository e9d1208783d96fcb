"""Ray nodes that start however slow their agents are. As a script, it is the `ray` command.

A raylet waits 15 s for an agent to write down each port that the raylet was not given, and then
aborts. Under load an agent's imports take longer, and no setting lengthens the wait. So give the
node all of `ports.agent_ports()`, and start it inside `passing_listen_port`.
"""

import re
from unittest.mock import patch

from ray._private import services

_FLAG = "dashboard_agent_listen_port"


def passing_listen_port():
    """Ray passes this one port to the agent alone, although the raylet has a flag for it."""
    start = services.start_ray_process

    def start_with_flag(command, process_type, *args, **options):
        if process_type == "raylet":
            port = re.search(r"--listen-port=(\d+)", " ".join(command))[1]
            # The raylet of Ray 2.52 has neither the flag nor the wait.
            command = [*command, f"--undefok={_FLAG}", f"--{_FLAG}={port}"]
        return start(command, process_type, *args, **options)

    return patch.object(services, "start_ray_process", start_with_flag)


if __name__ == "__main__":
    from ray.scripts.scripts import main

    with passing_listen_port():
        main()
