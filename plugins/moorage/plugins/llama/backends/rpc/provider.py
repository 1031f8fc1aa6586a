"""Asks each worker for its devices. A worker that cannot be used is still listed, with the reason."""

import itertools
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing
from http.client import HTTPConnection, HTTPException

import msgspec

from moorage.plugins.llama.backends.rpc.settings import RpcSettings, parse_address
from moorage.plugins.llama.backends.rpc.status import STATUS_VERSION, Build, WorkerStatus
from moorage.plugins.llama.bindings.workers import ENDPOINTS_VARIABLE, may_reach, remote_uuid
from moorage.sdk import MIB, Device, Discovery, Problem
from moorage.sdk.backends import ENGINE_PACKAGE, engine_version

Answer = WorkerStatus | Problem


def discover(settings: RpcSettings) -> Discovery:
    """A worker's first device has the worker's place in the config as its number; others come after."""
    endpoints = dict.fromkeys("{}:{}".format(*parse_address(worker)) for worker in settings.workers)
    answers = _ask_all([endpoint for endpoint in endpoints if may_reach(endpoint)], settings.timeout)
    further_numbers = itertools.count(len(answers))
    instances: dict[str, str] = {}
    devices: list[Device] = []
    problems = []
    for number, (endpoint, answer) in enumerate(answers.items()):
        if isinstance(answer, Problem):
            devices.append(_absent(endpoint, number, answer))
        elif (first := instances.setdefault(answer.instance, endpoint)) != endpoint:
            problems.append(_repeated(endpoint, first))
        else:
            devices += _offered(endpoint, answer, itertools.chain([number], further_numbers))
    return Discovery(devices=tuple(devices), problems=tuple(problems))


def read_status(endpoint: str, body: bytes) -> Answer:
    """What a worker's answer says, or why it cannot be used."""
    try:
        build = msgspec.json.decode(body, type=Build)
        if (build.version, build.engine_version) == (STATUS_VERSION, engine_version()):
            return msgspec.json.decode(body, type=WorkerStatus)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return _foreign(endpoint)
    return Problem(
        code="worker_incompatible",
        message=f"The worker at {endpoint} is another build: it has {ENGINE_PACKAGE} {build.engine_version} "
        f"and protocol {build.version}, and this machine has {engine_version()} and {STATUS_VERSION}.",
        remedy="Install the same version of Moorage on both.",
    )


def _ask_all(endpoints: list[str], seconds: float) -> dict[str, Answer]:
    """Ask all at once, against one deadline, which also bounds a name lookup or a trickling answer."""
    deadline = time.monotonic() + seconds
    futures: dict[str, Future[Answer]] = {endpoint: Future() for endpoint in endpoints}

    def ask(endpoint: str) -> None:
        futures[endpoint].set_result(_ask(endpoint, seconds))

    for endpoint in endpoints:
        threading.Thread(target=ask, args=[endpoint], daemon=True).start()  # a pool would wait for it
    answers = {}
    for endpoint, future in futures.items():
        try:
            answers[endpoint] = future.result(max(0, deadline - time.monotonic()))
        except TimeoutError:
            answers[endpoint] = _silent(endpoint, seconds)
    return answers


def _ask(endpoint: str, seconds: float) -> Answer:
    try:
        with closing(HTTPConnection(endpoint, timeout=seconds)) as connection:
            connection.request("GET", "/status")
            return read_status(endpoint, connection.getresponse().read(MIB))
    except TimeoutError:
        return _silent(endpoint, seconds)
    except (OSError, UnicodeError) as error:
        return Problem(
            code="worker_unreachable",
            message=f"The worker at {endpoint} cannot be reached: {getattr(error, 'strerror', '') or error}.",
            remedy="Start `moorage worker` there (llama.cpp's own rpc-server will not do), and check any "
            "tunnel. It is asked again before each load.",
        )
    except HTTPException:
        return _foreign(endpoint)


def _offered(endpoint: str, status: WorkerStatus, numbers: Iterator[int]) -> Iterator[Device]:
    for index, device in enumerate(status.devices):
        problems = [
            msgspec.structs.replace(problem, message=f"On the worker at {endpoint}: {problem.message}")
            for problem in device.problems
            if not device.usable
        ]
        if status.connections >= status.max_connections:
            problems.append(_busy(endpoint, status))
        yield Device(
            id=f"rpc:{next(numbers)}",
            name=f"{device.name} at {endpoint}",
            kind="remote",
            total_bytes=device.total_bytes,
            free_bytes=device.free_bytes,
            uuid=remote_uuid(endpoint, index),
            bandwidth=device.bandwidth,
            visibility={ENDPOINTS_VARIABLE: endpoint},
            # The instance is here so that a worker that has restarted is validated again.
            details={"device there": device.id, "instance": status.instance},
            setup="Run `moorage backend build rpc`.",
            problems=tuple(problems),
        )


def _absent(endpoint: str, number: int, problem: Problem) -> Device:
    return Device(
        id=f"rpc:{number}",
        name=f"worker at {endpoint}",
        kind="remote",
        total_bytes=0,
        free_bytes=0,
        uuid=remote_uuid(endpoint, 0),
        problems=(problem,),
    )


def _silent(endpoint: str, seconds: float) -> Problem:
    return Problem(
        code="worker_silent",
        message=f"The worker at {endpoint} gave no answer in {seconds:g} s.",
        remedy="It may be frozen, or behind a firewall. If it is only slow, raise `timeout` under "
        "[plugins.rpc]. It is asked again before each load.",
    )


def _busy(endpoint: str, status: WorkerStatus) -> Problem:
    return Problem(
        code="worker_busy",
        message=f"The worker at {endpoint} is busy: it is at its limit of clients, {status.max_connections}.",
        remedy="Unload a model that uses it, or raise `connections` under [plugins.rpc.worker] there.",
    )


def _foreign(endpoint: str) -> Problem:
    return Problem(
        code="worker_incompatible",
        message=f"What answers at {endpoint} is not a Moorage worker.",
        remedy="Check the address in `workers` under [plugins.rpc].",
    )


def _repeated(endpoint: str, first: str) -> Problem:
    return Problem(
        code="worker_repeated",
        message=f"{endpoint} is the same worker as {first}. Its devices count once.",
        remedy="Take one of them out of `workers` under [plugins.rpc].",
        severity="notice",
    )
