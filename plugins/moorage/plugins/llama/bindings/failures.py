"""The engine reports a failure as a null pointer and some log lines. This turns them into an error."""

import re

from moorage.plugins.llama.bindings.engine_log import Transcript
from moorage.sdk import MoorageError, OutOfMemoryError

_OUT_OF_MEMORY = re.compile(r"(failed|unable) to allocate|out of memory|std::bad_alloc", re.IGNORECASE)
_FUNCTION_NAME = re.compile(r"^\w+: (error loading model: |failed to initialize the context: )?")


def explain(log: Transcript, what: str, remedy: str) -> MoorageError:
    """`what` is a sentence without its full stop. The remedy is for any cause but lack of memory."""
    cause = f"{what}: {first_error(log)}."
    if ran_out_of_memory(log):
        return OutOfMemoryError(cause, "Free some memory, lower `context`, or raise `reserve`.")
    return MoorageError(cause, remedy)


def ran_out_of_memory(log: Transcript) -> bool:
    return any(_OUT_OF_MEMORY.search(line) for line in log.errors)


def first_error(log: Transcript) -> str:
    """The first error is the cause; those after it only say what failed in turn."""
    errors = [_FUNCTION_NAME.sub("", line).rstrip(".") for line in log.errors if line]
    return " ".join(errors[0].split()) if errors else "the engine gave no reason"
