"""Replaces `${NAME}` in the config's values with the environment variable of that name."""

import re
from collections.abc import Mapping
from typing import Any

from moorage.core.config.document import Fault, Key, name_key

_REFERENCE = re.compile(r"\$(?P<escaped>\$)?\{(?:(?P<name>[A-Za-z_]\w*)\})?", re.ASCII)
_ESCAPE = "For the text ${ itself, write $${."


def expand_variables(
    tables: Mapping[str, Any], environment: Mapping[str, str]
) -> tuple[dict[str, Any], list[Fault]]:
    """The tables with every variable replaced, and a fault for each that cannot be.

    A chat template is a program with a syntax of its own, so it is left as it is.
    """
    faults = []

    def expand(value: Any, key: Key) -> Any:
        if isinstance(value, dict):
            return {name: expand(item, (*key, name)) for name, item in value.items()}
        if isinstance(value, list):
            return [expand(item, (*key, position)) for position, item in enumerate(value)]
        if isinstance(value, str) and key[-1] != "template":
            return _REFERENCE.sub(lambda match: replace(match, key), value)
        return value

    def replace(match: re.Match[str], key: Key) -> str:
        name = match["name"]
        if match["escaped"]:
            return match[0][1:]
        if name is None:
            cause = f"{name_key(key)}: a variable is written as ${{NAME}}, with nothing else in the braces."
            faults.append(Fault(key, cause, _ESCAPE))
        elif name not in environment:
            cause = f"{name_key(key)}: the environment variable {name} is not set."
            faults.append(Fault(key, cause, f"Set it. {_ESCAPE}"))
        return environment.get(name, "")

    return expand(dict(tables), ()), faults
