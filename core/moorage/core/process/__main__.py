"""The program that every child runs: it loads the plugins, then calls the functions that it is asked to."""

# ruff: noqa: E402
from moorage.core import launch

launch.begin()

import importlib
import inspect
import os
from typing import get_type_hints

from msgspec import Raw, msgpack

from moorage.core.plugins import PluginManager
from moorage.core.process.channel import Channel
from moorage.core.process.context import ChildContext, failure
from moorage.core.process.wire import Call, Hello, Returned


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or numpy's threads spin on the engine's cores
    channel = Channel()
    hello = msgpack.decode(channel.receive(), type=Hello)
    child = ChildContext(PluginManager(hello.disabled_plugins), channel)
    if hello.spare:
        for module in ("moorage.core.placement.plans", "moorage.core.runner.main"):
            importlib.import_module(module)
        child.import_ahead()
    while True:
        call = msgpack.decode(channel.receive(), type=Call)
        try:
            channel.send(Returned(Raw(msgpack.encode(_run(child, call)))))
        except Exception as error:
            channel.send(failure(error))


def _run(child: ChildContext, call: Call) -> object:
    child.config = call.config
    os.environ.update(call.environment)
    function = getattr(importlib.import_module(call.module), call.function)
    _, parameter = inspect.signature(function).parameters
    return function(child, msgpack.decode(call.argument, type=get_type_hints(function)[parameter]))


if __name__ == "__main__":
    main()
