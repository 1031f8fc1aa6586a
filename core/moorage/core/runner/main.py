"""A runner's life: load the model, say where it went, then serve until killed."""

import gc
import os
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from msgspec import DecodeError, Raw, msgpack

from moorage.core.children.context import ProbeContext, failure
from moorage.core.errors import BadRequestError
from moorage.core.placing.probe import bound_engine
from moorage.core.runner.decoding import Decoder
from moorage.core.runner.messages import LOAD, Cancel, Measured, Order, Task
from moorage.core.runner.outbox import Outbox
from moorage.core.runner.pulse import Pulse
from moorage.core.runner.tasks import Action, Preparer

_PREPARING_THREADS = 4


def host_model(probe: ProbeContext, order: Order) -> None:
    """Never returns: from the first moment it speaks in batches of reports, not as a called function."""
    outbox = Outbox(probe.link)
    pulse = Pulse(probe.link, probe.config.server.stall_timeout)
    try:
        engine, binding = bound_engine(probe, order.backend, order.devices, needed=order.layout.device_ids)
        loaded = engine.load(order.model, order.layout, binding)
        decoder = Decoder(loaded, outbox, pulse)
        measure = partial(engine.measure, order.model, devices=binding)
        preparer = Preparer(probe, order, loaded, measure, decoder, outbox)
    except Exception as error:
        outbox.send(LOAD, failure(error))
        os._exit(1)
    outbox.send(LOAD, Measured(decoder.placement))
    gc.freeze()  # or each full collection would walk the vocabulary and every module, in mid-reply
    dispatcher = _Dispatcher(preparer, decoder, outbox, pulse)
    threading.Thread(target=dispatcher.listen, args=(probe,), name="dispatch", daemon=True).start()
    try:
        decoder.run()
    finally:  # the engine's state is unknown: die, so that the server starts afresh
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)


class _Dispatcher:
    """Hands tasks to the preparing threads, and what those leave to the decode thread."""

    def __init__(self, preparer: Preparer, decoder: Decoder, outbox: Outbox, pulse: Pulse) -> None:
        self._preparer, self._decoder, self._outbox, self._pulse = preparer, decoder, outbox, pulse
        self._wanted: set[int] = set()
        """Tasks that are being prepared, and have not been cancelled."""

    def listen(self, probe: ProbeContext) -> None:
        threads = ThreadPoolExecutor(_PREPARING_THREADS, "prepare")
        numbered = msgpack.Decoder(tuple[int, Raw])
        tasks = msgpack.Decoder(Task | Cancel)
        while True:
            number, raw = numbered.decode(probe.link.receive())
            try:
                task = tasks.decode(raw)
            except (
                DecodeError
            ) as error:  # a struct's constructor checks no ranges, so they are first met here
                self._outbox.send(number, BadRequestError(f"A value is out of range: {error}.").event())
                continue
            if isinstance(task, Cancel):
                self._wanted.discard(number)
                self._decoder.post(partial(self._decoder.cancel, number))
            else:
                self._wanted.add(number)
                threads.submit(self._prepare, number, task)

    def _prepare(self, number: int, task: Task) -> None:
        if number not in self._wanted:
            return
        try:
            with self._pulse.preparing(number):
                prepared = self._preparer.prepare(number, task)
        except Exception as error:
            prepared = failure(error)
        if callable(prepared):
            self._decoder.post(partial(self._begin, number, prepared))
        else:
            self._wanted.discard(number)
            self._outbox.send(number, prepared)

    def _begin(self, number: int, action: Action) -> None:
        if number in self._wanted:
            self._wanted.discard(number)
            action()
