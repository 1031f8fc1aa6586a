"""Turns a failure of the engine into an error.

The engine's API gives only a null pointer or a status, so the cause, and whether memory ran out, are read
from its log.
"""

import re

from moorage.plugins.llama.bindings.engine_log import CapturedLog
from moorage.sdk import MoorageError, OutOfMemoryError

_OUT_OF_MEMORY = re.compile(r"(failed|unable) to allocate|out of memory|std::bad_alloc", re.IGNORECASE)
_FUNCTION_NAME = re.compile(r"^\w+: (error loading model: |failed to initialize the context: )?")


def explain(log: CapturedLog, what: str, remedy: str) -> MoorageError:
    """`what` is a sentence without its full stop. The remedy is for any cause but lack of memory."""
    cause = f"{what}: {first_error(log)}."
    if ran_out_of_memory(log):
        return OutOfMemoryError(cause, "Free some memory, lower `context`, or raise `reserve`.")
    return MoorageError(cause, remedy)


def ran_out_of_memory(log: CapturedLog) -> bool:
    return any(_OUT_OF_MEMORY.search(line) for line in log.errors)


def first_error(log: CapturedLog) -> str:
    """The first error in the log, which is the cause. Later ones only report its consequences."""
    errors = [_FUNCTION_NAME.sub("", line).rstrip(".") for line in log.errors if line]
    return " ".join(errors[0].split()) if errors else "the engine gave no reason"
