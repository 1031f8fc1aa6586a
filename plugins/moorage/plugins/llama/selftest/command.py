"""Chooses the checks for each device and backend, runs them, and prints the report."""

import asyncio
import platform
import tempfile
from collections.abc import AsyncIterator, Iterator
from itertools import pairwise
from pathlib import Path

from msgspec import structs

from moorage.plugins.llama.selftest import memory
from moorage.plugins.llama.selftest.computing import Replies, Trial, difference, run_trial
from moorage.plugins.llama.selftest.results import Result, result_of
from moorage.sdk import (
    CPU,
    VERSION,
    Backend,
    CacheType,
    Caller,
    Device,
    Host,
    Inventory,
    Invocation,
    Layout,
    ModelSettings,
    MoorageError,
    Share,
    format_bytes,
)
from moorage.sdk.backends import ENGINE, ENGINE_PACKAGE, engine_version
from moorage.sdk.terminal import describe_kernels, print_json
from moorage.sdk.testing.hollow import Blueprint
from moorage.sdk.testing.random_model import write_random

_SMALL = Blueprint(
    architecture="llama",
    blocks=3,
    width=512,
    feed_forward=1024,
    heads=4,
    kv_heads=2,
    vocabulary=1024,
    context=4096,
)
_LAYERS = _SMALL.blocks + 1
_CONTEXT = 256
_TOLERANCE = 0.3
"""The largest error in a log-probability. Devices round differently; a wrong kernel is off by 2 or more."""
_TIMEOUTS = 30  # a driver may have many kernels to compile
_MISBEHAVED = ("wrong_result", "probe_crashed")
"""Problems that count as faults here, even on a device that the server can do without."""


async def selftest(invocation: Invocation) -> int:
    def say(line: str) -> None:
        if not invocation.args.json:
            print(line, flush=True)

    results = []
    async with invocation.host() as host:
        inventory = await host.inventory(kernels=True)
        for line in _heading(inventory):
            say(line)
        with tempfile.TemporaryDirectory(prefix="moorage-selftest-") as folder:
            async for result in _Suite(host, invocation.caller, inventory, Path(folder)).run():
                results.append(result)
                say(f"{result.outcome:8}{result.subject:24} {result.check:11}{result.detail}")
    faults, passed = (sum(result.outcome == outcome for result in results) for outcome in ("FAULT", "ok"))
    say(f"\n{passed} checks passed; {faults or 'no'} fault{'' if faults == 1 else 's'}.")
    if invocation.args.json:
        print_json({"version": 1, "inventory": inventory, "results": results})
    return int(faults > 0)


class _Suite:
    def __init__(self, host: Host, caller: Caller, inventory: Inventory, folder: Path) -> None:
        self._host, self._caller, self._inventory, self._folder = host, caller, inventory, folder
        self._small = folder / "small.gguf"
        self._references: dict[str, Replies] = {}
        """The CPU's replies, by the type of the cache."""

    async def run(self) -> AsyncIterator[Result]:
        for problem in self._inventory.all_problems():
            if problem.severity == "fault" or problem.code in _MISBEHAVED:
                detail = f"{problem.message} {problem.remedy} [{problem.code}]"
                yield Result("this machine", "validation", "FAULT", detail)
        await asyncio.to_thread(write_random, self._small, _SMALL)
        local = [device for device in self._inventory.devices if device.kind != "remote"]
        for device in (device for device in local if not device.usable):
            codes = ", ".join(problem.code for problem in device.problems)
            yield Result(device.id, "all", "skipped", f"it is not offered: {codes}")
        # The CPU comes first, as the others are compared with it.
        for backend in sorted(self._inventory.backends, key=lambda backend: backend.kind != "cpu"):
            devices = [device for device in local if backend.name in device.backends]
            if backend.engine != ENGINE or backend.kind == "rpc":
                yield Result(
                    backend.name, "all", "skipped", "only the llama engine's local backends are tried"
                )
                continue
            for device in devices:
                async for result in self._check_device(backend, device):
                    yield result
            gpus = [device for device in devices if device.id != CPU]
            for pair in pairwise(gpus):
                yield await self._compare("split", backend, pair)

    async def _check_device(self, backend: Backend, device: Device) -> AsyncIterator[Result]:
        yield await self._compare("logits", backend, (device,))
        yield await self._compare("q8_0 cache", backend, (device,), kv_cache="q8_0")
        if device.id == CPU and any(kernel.by == "moorage" for kernel in self._inventory.kernels):
            for kv_cache in ("f16", "q8_0"):
                yield await self._compare("kernels", backend, (device,), kv_cache, kernels="moorage")
        yield await self._compare("resize", backend, (device,), resize_to=4 * _CONTEXT)
        subject = _subject(backend, (device,))
        if (shared := device.kind != "discrete") or not device.provider:
            why = "its memory is the host's" if shared else "no driver gives a second opinion"
            yield Result(subject, "memory", "skipped", f"with unload and eviction: {why}")
            return
        checks = memory.check_memory(
            self._host.config, subject, device, backend.name, self._small, self._folder
        )
        while result := await asyncio.to_thread(next, checks, None):
            yield result

    async def _compare(
        self,
        check: str,
        backend: Backend,
        devices: tuple[Device, ...],
        kv_cache: CacheType = "f16",
        resize_to: int | None = None,
        kernels: str = "engine",
    ) -> Result:
        """The engine's own CPU kernels give the reference."""
        subject, gpus = _subject(backend, devices), [device for device in devices if device.id != CPU]
        shares = tuple(Share(gpu.id, _LAYERS // len(gpus)) for gpu in gpus)
        layout = Layout(gpus=shares, context=_CONTEXT, kv_cache=kv_cache)
        try:
            model = await self._host.resolve(str(self._small), self._caller)
            settings = ModelSettings(speculation=False, extra={"kernels": kernels})
            model = structs.replace(model, settings=settings, draft=None, projector=None)
            seconds = _TIMEOUTS * self._host.config.backends.probe_timeout
            replies = await self._host.in_child(
                run_trial, Trial(backend, devices, model, layout, resize_to), seconds=seconds
            )
        except MoorageError as error:
            log_tail = str(error.details.get("log", "")).splitlines()[-2:]
            return Result(subject, check, "FAULT", " ".join([error.cause, *log_tail]))
        reference = self._references.get(kv_cache) or self._references.get("f16")
        if not gpus:
            self._references.setdefault(kv_cache, replies)
        if gpus and reference is None:
            return Result(subject, check, "skipped", "the CPU gave nothing to compare it with")
        gap = difference(replies, reference or replies)
        detail = f"within {gap:.3f} of the CPU's log-probabilities (at most {_TOLERANCE})"
        if kernels != "engine":
            detail = (
                f"Moorage's are within {gap:.3f} of the engine's (at most {_TOLERANCE}), cache {kv_cache}"
            )
        return result_of(
            subject, check, gap <= _TOLERANCE, detail if reference else "finite; the reference for the rest"
        )


def _subject(backend: Backend, devices: tuple[Device, ...]) -> str:
    return f"{'+'.join(device.id for device in devices)} with {backend.name}"


def _heading(inventory: Inventory) -> Iterator[str]:
    system = f"Python {platform.python_version()}, {platform.platform(terse=True)}"
    yield f"Moorage {VERSION}, {ENGINE_PACKAGE} {engine_version()}, {system}"
    for device in inventory.devices:
        size = f"{format_bytes(device.free_bytes)} free of {format_bytes(device.total_bytes)}"
        facts = (f"{name} {value}" for name, value in device.details.items())
        yield f"{device.id}: {', '.join(filter(None, (device.name, device.architecture, size, *facts)))}"
    for backend in inventory.backends:
        build = [backend.details.get(key, "") for key in ("flavour", "toolkit", "architectures")]
        if any(build):
            yield f"backend {backend.name}: {', '.join(filter(None, build))}"
    yield from (f"CPU kernels: {line}" for line in describe_kernels(inventory.kernels))
    yield ""
