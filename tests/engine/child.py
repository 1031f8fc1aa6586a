"""An engine in a process of its own, as a process can hold only one build of a backend."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest import mock

from moorage.plugins.llama import moorage_load_backend
from moorage.sdk import CPU, Config, Failed, MoorageError

_held = {}


@contextmanager
def engine_child(environment):
    """Yields `call(function, *arguments)`, which runs a function of this module there."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, environment):
            pool.submit(os.getpid).result()

        def call(function, *arguments):
            result = pool.submit(_guarded, function, *arguments).result()
            if isinstance(result, Failed):
                raise result.error()
            return result

        yield call


def _guarded(function, *arguments):
    try:
        return function(*arguments)
    except MoorageError as error:
        return error.event()


def open_backend(backend):
    engine = _held["engine"] = moorage_load_backend(Config(home=""), backend)
    cpu, *cards = devices = sorted(engine.devices(), key=lambda device: device.kind != "cpu")
    _held["binding"] = {CPU: cpu} | {f"cuda:{index}": card for index, card in enumerate(cards)}
    return devices


def multiply(device, weights, inputs):
    return _held["engine"].multiply(_held["binding"][device], weights, inputs, "f32")


def measure(model, layout):
    return _held["engine"].measure(model, layout, _held["binding"])


def estimate(model, layout):
    with mock.patch("moorage.plugins.llama.bindings.abi._is_known_library", return_value=False):
        return measure(model, layout)


def load(model, layout):
    _held["loaded"] = _held["engine"].load(model, layout, _held["binding"])
    return placement()


def placement():
    return _held["loaded"].placement()


def resize(context):
    _held["loaded"].resize(context)


def logits(tokens):
    from tests.engine.loading import decode

    return decode(_held["loaded"].session, tokens)


def unload():
    if "loaded" in _held:
        _held.pop("loaded").close()
