"""Every watcher here is given a mock's address. The default one is only compared."""

import contextlib
import json
import random
import threading
import time
from email.utils import formatdate
from queue import SimpleQueue

import pytest

from elastic.config import load_config
from elastic.errors import ConfigError
from elastic.util import preemption
from tests.support.cloud import MACHINE, azure_event, metadata_service
from tests.support.ports import free_port

NOTICES = {
    "aws": "AWS will terminate this spot instance at 2017-09-18T08:22:00Z",
    "gcp": "GCP is preempting this machine",
    "azure": "Azure has scheduled Preempt for this machine, not before "
    "Mon, 19 Sep 2016 18:29:47 GMT",
}
DEFAULTS = dict(vars(preemption))
BASE = {"train": {"steps": 1, "global_batch_size": 1, "micro_batch_size": 1}}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(preemption, "DEFAULT_ENDPOINT", "unusable")
    monkeypatch.setattr(preemption, "POLL_S", 0.002)
    monkeypatch.setattr(preemption, "TROUBLE_AFTER_S", 0)


class Watcher:
    def __init__(self, cloud, url, on_trouble=None):
        self.notices = SimpleQueue()
        self.troubles = SimpleQueue()
        self.stop = threading.Event()
        before = set(threading.enumerate())
        on_trouble = on_trouble or self.troubles.put
        preemption.watch_for_notice(cloud, url, self.notices.put, on_trouble, self.stop)
        self._threads = [t for t in {*threading.enumerate()} - before if "notices" in t.name]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop.set()
        self.join()

    def join(self):
        for thread in self._threads:
            thread.join(10)
            assert thread.daemon and not thread.is_alive()

    def only_notice(self):
        notice = self.notices.get(timeout=10)
        self.join()
        assert self.notices.empty()
        return notice


@contextlib.contextmanager
def watching(cloud, override=None):
    with metadata_service(cloud) as service:
        service.override = override
        with Watcher(cloud, service.url) as watcher:
            yield service, watcher


def test_the_defaults_are_the_clouds_address_and_leave_most_of_30_s():
    assert DEFAULTS["DEFAULT_ENDPOINT"] == "http://169.254.169.254"
    assert 2 * DEFAULTS["POLL_S"] + DEFAULTS["TIMEOUT_S"] <= 5
    assert load_config(BASE).faults.preemption_notices is None


@pytest.mark.parametrize("cloud", NOTICES)
def test_a_notice_is_passed_on_once_and_no_proxy_or_random_number_is_used(cloud, monkeypatch):
    state = random.getstate()
    with metadata_service(cloud) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        with watching(cloud) as (service, watcher):
            service.await_requests(5)
            assert watcher.notices.empty()
            service.preempt()
            assert watcher.only_notice() == NOTICES[cloud]
    assert watcher.troubles.empty() and not proxy.requests
    assert random.getstate() == state


def test_the_aws_token_is_kept_until_it_expires():
    with watching("aws") as (service, watcher):
        service.await_requests(5)
        service.tokens.clear()
        service.await_requests(5)
        service.preempt()
        assert watcher.only_notice() == NOTICES["aws"]
    assert service.requests.count(("PUT", "/latest/api/token")) == 2
    assert watcher.troubles.empty()


def test_azures_harmless_distant_past_and_foreign_events_are_no_notice():
    with watching("azure") as (service, watcher):
        service.events = [
            azure_event("Freeze"),
            azure_event("Preempt", f"{MACHINE}0"),
            azure_event("Redeploy", not_before=formatdate(time.time() + 3600, usegmt=True)),
            azure_event("Reboot", not_before=""),
        ]
        service.await_requests(4)
        assert watcher.notices.empty() and watcher.troubles.empty()


@pytest.mark.parametrize(("kind", "in_s"), [("Terminate", 900), ("Reboot", 200), ("Redeploy", 0)])
def test_azures_other_ends_of_a_machine_are_notices(kind, in_s):
    when = formatdate(time.time() + in_s, usegmt=True)
    with watching("azure") as (service, watcher):
        service.events = [azure_event(kind, MACHINE.upper(), when)]
        assert watcher.only_notice().endswith(f"{kind} for this machine, not before {when}")


def drip(request):
    request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nTRUE")
    while True:  # until the client hangs up
        request.wfile.write(b" ")
        time.sleep(0.01)


def test_azures_first_answer_may_be_slow(monkeypatch):
    def slow(request):
        if "scheduledevents" not in request.path:
            return request.reply(200, MACHINE)
        time.sleep(2 * preemption.TIMEOUT_S)
        request.reply(200, json.dumps({"Events": [azure_event("Preempt")]}))

    monkeypatch.setattr(preemption, "TIMEOUT_S", 0.2)
    with watching("azure", slow) as (_, watcher):
        assert watcher.only_notice() == NOTICES["azure"]


@pytest.mark.parametrize(
    ("cloud", "answer", "cause"),
    [
        ("aws", lambda r: r.reply(403), "HTTP status 403"),
        ("aws", lambda r: r.reply(200, "two\r\nlines"), "token is malformed"),
        ("gcp", lambda r: r.reply(200, "\x1b[2J\nTRUE"), r"FALSE: \x1b[2J\nTRUE)"),
        ("gcp", lambda r: r.reply(200, "TRUE" + " " * 2**20), "over 262144 bytes"),
        ("gcp", lambda r: r.reply(307, Location="/elsewhere"), "HTTP status 307"),
        ("gcp", lambda r: r.wfile.write(b"\x1b[2J\r\n"), r"BadStatusLine: \x1b[2J"),
        ("gcp", lambda r: r.rfile.read(), "took over 0.3 s"),
        ("gcp", drip, "took over 0.3 s"),
        ("azure", lambda r: r.reply(200, "<html>"), "JSONDecodeError"),
        ("azure", lambda r: r.reply(200, "[" * 100_000), "RecursionError"),
        ("azure", lambda r: r.reply(200, ""), "name is empty"),
    ],
)
def test_a_bad_answer_is_reported_once_and_polling_goes_on(cloud, answer, cause, monkeypatch):
    def override(request):
        if "/name" in request.path and "name" not in cause:
            return request.reply(200, MACHINE)
        answer(request)

    if "took" in cause:
        monkeypatch.setattr(preemption, "TIMEOUT_S", 0.3)
    with watching(cloud, override) as (service, watcher):
        trouble = watcher.troubles.get(timeout=10)
        assert cause in trouble and service.url in trouble and trouble.isprintable()
        service.await_requests(1)
        assert watcher.notices.empty()
        service.override = None
        service.preempt()
        assert watcher.only_notice() == NOTICES[cloud]
    assert watcher.troubles.empty()
    assert ("GET", "/elsewhere") not in service.requests


def test_a_short_outage_is_not_reported(monkeypatch):
    monkeypatch.setattr(preemption, "TROUBLE_AFTER_S", 60)
    with watching("azure", lambda request: request.reply(429)) as (service, watcher):
        service.await_requests(3)
    assert watcher.troubles.empty()


def test_a_closed_port_is_reported():
    with Watcher("aws", f"http://127.0.0.1:{free_port()}") as watcher:
        assert "ConnectionRefusedError" in watcher.troubles.get(timeout=10)


def test_a_notices_words_stay_one_short_line():
    notice = json.dumps({"action": "\x1b[2J\n\u202e", "time": "9" * 5000})
    with watching("aws", lambda r: r.reply(200, notice if r.command == "GET" else "t")) as (_, w):
        assert w.only_notice() == rf"AWS will \x1b[2J\n\u202e this spot instance at {'9' * 120}"


def test_neither_a_wrong_cloud_nor_a_failing_callback_raises(caplog):
    with metadata_service("gcp") as service:
        assert "KeyError" in Watcher("ibm", service.url).troubles.get_nowait()
        service.override = lambda request: request.reply(500)
        with Watcher("gcp", service.url, on_trouble=lambda text: 1 / 0):
            service.await_requests(3)
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("url", ["http://127.0.0.1:81", "https://localhost/", "http://[::1]:81"])
def test_the_config_takes_a_url(url):
    faults = {"preemption_notices": "gcp", "preemption_endpoint": url}
    assert load_config(BASE | {"faults": faults}).faults.preemption_endpoint == url


@pytest.mark.parametrize(
    "url",
    [
        *("", "localhost:81", "file:///tmp", "http://", "http://:81", "http://[::1", "http://a b"),
        *("http://a/latest", "http://a?b", "http://a#b", "http://a:99999", "http://a:b"),
        *("http://a\n", "http://me:secret@a"),
    ],
)
def test_the_config_refuses_any_other_endpoint(url):
    faults = {"preemption_notices": "gcp", "preemption_endpoint": url}
    with pytest.raises(ConfigError, match=r"faults\.preemption_endpoint must be http") as caught:
        load_config(BASE | {"faults": faults})
    assert "secret" not in str(caught.value)


def test_the_config_refuses_an_endpoint_without_a_cloud():
    with pytest.raises(ConfigError, match=r"Set faults\.preemption_notices"):
        load_config(BASE, ["faults.preemption_endpoint=http://127.0.0.1:81"])
