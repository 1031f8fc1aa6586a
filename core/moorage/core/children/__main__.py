"""The program that every child runs: it loads the plugins, then calls the functions that it is asked to."""

import importlib
import inspect
import os
from contextlib import suppress
from typing import get_type_hints

from msgspec import Raw, msgpack

from moorage.core.children.context import ProbeContext, failure
from moorage.core.children.link import Link
from moorage.core.children.wire import Call, Hello, Returned
from moorage.core.registry import Registry


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or numpy's threads spin on the engine's cores
    link = Link()
    hello = msgpack.decode(link.receive(), type=Hello)
    probe = ProbeContext(Registry(hello.disabled_plugins), link)
    if hello.spare:
        _prepare(probe.registry)
    while True:
        call = msgpack.decode(link.receive(), type=Call)
        try:
            link.send(Returned(Raw(msgpack.encode(_run(probe, call)))))
        except Exception as error:
            link.send(failure(error))


def _prepare(registry: Registry) -> None:
    for module in ("moorage.core.placing.probe", "moorage.core.runner.main"):
        importlib.import_module(module)
    for plugin in registry.implementers("moorage_prepare_child"):
        with suppress(Exception):
            registry.one(plugin, "moorage_prepare_child")


def _run(probe: ProbeContext, call: Call) -> object:
    probe.config = call.config
    os.environ.update(call.environment)
    function = getattr(importlib.import_module(call.module), call.function)
    _, parameter = inspect.signature(function).parameters
    return function(probe, msgpack.decode(call.argument, type=get_type_hints(function)[parameter]))


if __name__ == "__main__":
    main()
