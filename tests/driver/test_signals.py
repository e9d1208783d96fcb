import signal

import pytest

from elastic.driver import signals
from elastic.driver.signals import saving_on_signals


def test_the_first_signal_asks_for_a_stop_and_the_second_leaves_at_once(monkeypatch):
    monkeypatch.setattr(signals, "monotonic", lambda: 0.0)
    happened, before = [], signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit) as exit_, saving_on_signals(lambda: happened.append("stop")):
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)  # its echo
        happened.append("went on")
        monkeypatch.setattr(signals, "monotonic", lambda: signals.ECHO_S)
        signal.raise_signal(signal.SIGTERM)
        happened.append("went on again")
    assert (happened, exit_.value.code) == (["stop", "went on"], 143)
    assert signal.getsignal(signal.SIGTERM) is before
