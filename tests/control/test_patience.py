"""A command that meets a coordinator in the moment of its death."""

from types import SimpleNamespace

from elastic.commands import control
from elastic.control.client import Unreachable
from elastic.rundir import lease


def test_a_closed_socket_is_tried_again_while_its_process_still_counts_as_running(monkeypatch):
    monkeypatch.setattr(lease, "read_run", lambda run: {"started": 0})
    monkeypatch.setattr(lease, "awaits_successor", lambda info: True)
    monkeypatch.setattr(lease, "is_running", lambda info, key: True)
    failures = [Unreachable("Connection refused")]

    def action(client, args):
        if failures:
            raise failures.pop()
        return 0

    assert control._patiently(action, SimpleNamespace(run=None), None) == 0
    assert not failures
