"""Joining the workers' traces into one file, in which each worker is a process."""

import gzip
import json
from collections.abc import Iterator, Sequence
from typing import Any

from elastic.protocol.profile import STEP_BEGINS, STEP_ENDS, WorkerProfile

Event = dict[str, Any]
_PROCESSES = 1000
"""How many ids each worker has for its host and its GPUs."""
_STEPS_THREAD = 0
_FLOWS = ("s", "t", "f")


def write_trace(path: str, workers: Sequence[WorkerProfile], traces: Sequence[bytes]) -> None:
    """Only one worker's events are in memory at a time."""
    opener: Any = gzip.open if path.lower().endswith(".gz") else open
    with opener(path, "wt", encoding="utf-8") as file:
        file.write('{"displayTimeUnit": "ms", "traceEvents": [')
        separator = "\n"
        for index, (worker, trace) in enumerate(zip(workers, traces, strict=True)):
            # torch escapes neither control characters nor stray bytes in a range's name.
            text = gzip.decompress(trace).decode(errors="replace")
            for event in _events(json.loads(text, strict=False)["traceEvents"], worker, index):
                file.write(separator + json.dumps(event))
                separator = ",\n"
        file.write("\n]}\n")


def _events(events: list[Event], worker: WorkerProfile, index: int) -> Iterator[Event]:
    """Machines' clocks differ, so time counts from the vote after which all began to record."""
    begins = _marks(events, STEP_BEGINS)
    ends = _marks(events, STEP_ENDS)
    first = begins[str(worker.first_step)]
    base = (index + 1) * _PROCESSES
    pids = {first["pid"]: base}
    flows: dict[Any, int] = {}
    for event in events:
        is_torchs_frame = not isinstance(event.get("pid"), int) or event["pid"] < 0
        if is_torchs_frame or event.get("name", "").startswith((STEP_BEGINS, STEP_ENDS)):
            continue
        if event["ph"] == "M" or event["ts"] < first["ts"]:
            continue
        event["pid"] = pids.setdefault(event["pid"], base + len(pids))
        event["ts"] = round(event["ts"] - first["ts"], 3)
        if event["ph"] in _FLOWS:  # their ids count across processes
            event["id"] = index << 32 | flows.setdefault(event["id"], len(flows))
        yield event
    for step, begin in begins.items():
        yield {
            "ph": "X",
            "name": f"step {step}",
            "pid": base,
            "tid": _STEPS_THREAD,
            "ts": round(begin["ts"] - first["ts"], 3),
            "dur": round(ends[step]["ts"] - begin["ts"], 3),
        }
    for own, pid in pids.items():
        part = f"on {worker.address}" if pid == base else f"GPU {own}"
        yield _metadata("process_name", pid, 0, name=f"worker {worker.worker} {part}")
        yield _metadata("process_sort_index", pid, 0, sort_index=pid)
    yield _metadata("thread_name", base, _STEPS_THREAD, name="steps")
    for event in events:
        if event["ph"] == "M" and event["name"] == "thread_name" and event["pid"] in pids:
            yield event | {"pid": pids[event["pid"]], "ts": 0}


def _marks(events: list[Event], prefix: str) -> dict[str, Event]:
    """Copies, by step."""
    return {
        event["name"].removeprefix(prefix): dict(event)
        for event in events
        if event.get("cat") == "user_annotation" and event["name"].startswith(prefix)
    }


def _metadata(kind: str, pid: int, tid: int, **args: Any) -> Event:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": args}
