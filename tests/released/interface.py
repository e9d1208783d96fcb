"""Lists the public interface, one fact a line: names, arguments, config keys, flags, the proto.

After an addition: `python -m tests.released.interface > tests/released/interface.txt`.
"""

import argparse
import dataclasses
import inspect
from importlib import import_module
from typing import get_args

from elastic import Config, cli
from elastic.control import control_pb2
from elastic.events import Kind

PACKAGES = [
    "elastic",
    *(
        f"elastic.{name}"
        for name in ["adapters", "callbacks", "config", "data", "recipes", "testing"]
    ),
]
NAMED_IN_DOCS = ["elastic.report.progress.ProgressDisplay"]


def _arguments(name, function):
    """Positions count only where an argument can be passed by position."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = [p.name for p in parameters if p.default is p.empty]
    yield f"{name} requires ({', '.join(required)})"
    for position, p in enumerate(parameters):
        place = "keyword" if p.kind is p.KEYWORD_ONLY else position
        default = "" if p.default is p.empty else f" = {p.default!r}"
        yield f"{name} argument {place}: {p.name}{default}"


def _class(name, kind):
    public = ["Exception", *import_module("elastic").__all__]
    bases = [base for base in kind.__mro__[1:] if base.__name__ in public]
    yield from (f"{name} is a {base.__name__}" for base in bases)
    if issubclass(kind, Exception) or name.startswith("elastic.config."):
        return  # the config's keys are listed apart
    if kind.__name__ != "Result":  # only fit() makes one
        yield from _arguments(name, kind)
    for member in dir(kind):
        value = inspect.getattr_static(kind, member)
        owner = next(base for base in kind.__mro__ if member in vars(base))
        if member.startswith("_") or owner in bases or not owner.__module__.startswith("elastic"):
            continue
        if inspect.isfunction(value):
            yield from _arguments(f"{name}.{member}", value)
        else:
            yield f"{name}.{member} exists"


def names():
    listed = [f"{p}.{name}" for p in PACKAGES for name in import_module(p).__all__]
    for name in listed + NAMED_IN_DOCS:
        module, _, attribute = name.rpartition(".")
        value = getattr(import_module(module), attribute)
        yield f"{name} exists"
        if inspect.isclass(value):
            yield from _class(name, value)
        elif inspect.isfunction(value):
            yield from _arguments(name, value)


def records():
    """What `trainer.status()` returns, and the kinds of events."""
    status = import_module("elastic.status")
    for kind in (status.RunStatus, status.WorkerInfo):
        yield from (f"{kind.__name__} has {field.name}" for field in dataclasses.fields(kind))
    yield from (f"worker state {state}" for state in get_args(status.WorkerState))
    yield from (f"event kind {kind}" for kind in get_args(Kind))


def config_keys():
    for section, keys in dataclasses.asdict(Config()).items():
        if section == "task":
            yield "config task"
        else:
            yield from (f"config {section}.{key} = {value!r}" for key, value in keys.items())


def flags():
    commands = argparse.ArgumentParser().add_subparsers()
    for name in cli._COMMANDS:
        import_module(f"elastic.commands.{name}").register(commands)
    for command, parser in commands.choices.items():
        positionals = [action for action in parser._actions if not action.option_strings]
        for position, action in enumerate(positionals):
            yield f"command {command} argument {position} takes {action.nargs or 1}"
        for action in parser._actions:
            count = 1 if action.nargs is None else action.nargs
            for flag in action.option_strings:
                yield f"command {command} {flag} takes {count}"


def proto():
    file = control_pb2.DESCRIPTOR
    for service in file.services_by_name.values():
        for call in service.methods:
            yield f"rpc {call.full_name}({call.input_type.name}) -> {call.output_type.name}"
    for message in file.message_types_by_name.values():
        for field in message.fields:
            yield f"proto {field.full_name} = {field.number}, type {field.type}"


def interface():
    return sorted({*names(), *records(), *config_keys(), *flags(), *proto()})


if __name__ == "__main__":
    print("\n".join(interface()))
