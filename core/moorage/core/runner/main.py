"""A runner's life: load the model, say where it went, then serve until killed."""

import os
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from msgspec import DecodeError, Raw, msgpack

from moorage.core import launch
from moorage.core.errors import BadRequestError
from moorage.core.placement.plans import LoadPlan, open_engine
from moorage.core.process.context import ChildContext, failure
from moorage.core.runner.chores import Chores
from moorage.core.runner.decoder import Decoder
from moorage.core.runner.outbox import Outbox
from moorage.core.runner.protocol import LOAD, Cancel, Chore, Measured, Task
from moorage.core.runner.tasks import Action, Preparer
from moorage.core.runner.watchdog import Watchdog

_PREPARING_THREADS = 4
_NUMBERED, _TASK = msgpack.Decoder(tuple[int, int, Raw]), msgpack.Decoder(Task | Cancel)


def run_model(child: ChildContext, chosen: LoadPlan) -> None:
    """Never returns: from the first moment it speaks in batches of reports, not as a called function."""
    outbox, wanted = Outbox(child.channel), set[int]()
    watchdog = Watchdog(child.channel, child.config.server.stall_timeout)
    try:
        engine, binding = open_engine(child, chosen.backend, chosen.devices)
        loaded = engine.load(chosen.model, chosen.plan.layout, binding)
        decoder = Decoder(loaded, outbox, watchdog)
        make_preparer = partial(Preparer, child, loaded, decoder, outbox, wanted)
        chores = Chores(chosen, loaded, partial(engine.measure, devices=binding), make_preparer, decoder)
    except Exception as error:
        outbox.send(LOAD, failure(error))
        os._exit(1)
    measured = Measured(
        decoder.placement,
        tuple(loaded.warnings),
        resizes_live=loaded.resizes_live,
        saves_prefixes=loaded.saves_prefixes,
        swaps_adapters=loaded.swaps_adapters,
        tokens_per_second=loaded.tokens_per_second,
        generates=bool(loaded.generator),
        background_slots=loaded.background_slots,
    )
    child.channel.deliver = _Dispatcher(chores, wanted, decoder, outbox, watchdog).dispatch
    outbox.send(LOAD, measured)
    launch.settle()  # or each full collection would walk the vocabulary and every module, in mid-reply
    try:
        decoder.run()
    finally:  # the engine's state is unknown: die, so that the server starts afresh
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)


class _Dispatcher:
    """Hands tasks to the preparing threads, and what those leave to the decode thread."""

    def __init__(
        self, chores: Chores, wanted: set[int], decoder: Decoder, outbox: Outbox, watchdog: Watchdog
    ) -> None:
        self._chores, self._decoder, self._outbox, self._watchdog = chores, decoder, outbox, watchdog
        self._wanted = wanted
        self._threads = ThreadPoolExecutor(_PREPARING_THREADS, "prepare")

    def dispatch(self, message: bytes) -> None:
        number, name, raw = _NUMBERED.decode(message)
        try:
            task = _TASK.decode(raw)
        except DecodeError as error:  # a constructor checks no ranges, so they are first met here
            self._outbox.send(number, BadRequestError(f"A value is out of range: {error}.").event())
            return
        if isinstance(task, Cancel):
            self._wanted.discard(number)
            self._decoder.post(partial(self._decoder.cancel, number))
        else:
            self._wanted.add(number)
            self._threads.submit(self._prepare, number, name, task)

    def _prepare(self, number: int, name: int, task: Task) -> None:
        if number not in self._wanted:
            return
        try:
            with self._watchdog.preparing(number):
                if isinstance(task, Chore):
                    prepared = self._chores.prepare(number, task)
                else:
                    prepared = self._chores.preparers[name].prepare(number, task)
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
