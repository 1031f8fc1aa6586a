"""Replaces `${NAME}` in the config's values with the environment variable of that name."""

import re
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import getitem
from typing import Any

from moorage.core.config.document import Fault, Key, name_key

_REFERENCE = re.compile(r"\$(?P<escaped>\$)?\{(?:(?P<name>[A-Za-z_]\w*)\})?", re.ASCII)
_ESCAPE = "For the text ${ itself, write $${."
_API_KEYS = ("server", "api_keys")
_TLS_FILES = (("server", "tls_certificate"), ("server", "tls_key"))


class Unset(Fault, frozen=True):
    """A variable has no value in this environment. It may have one in the server's."""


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
            faults.append(Unset(key, cause, f"Set it. {_ESCAPE}"))
        elif key[:2] == _API_KEYS and not environment[name]:
            cause = f"{name_key(key)}: the environment variable {name} is empty."
            faults.append(Unset(key, cause, "Give it a value, or remove the key."))
        else:
            return environment[name]
        return match[0]

    return expand(dict(tables), ()), faults


def remove_settings(tables: dict[str, Any], keys: Iterable[Key]) -> None:
    """Take out the setting, or the one API key, that holds each of `keys`.

    The files for TLS stay, since a client must still know that the server speaks HTTPS.
    """
    settings = {key[:3] if key[0] == "models" or key[:2] == _API_KEYS else key[:2] for key in keys}
    for *parents, last in sorted(settings.difference(_TLS_FILES), reverse=True):
        holder: Any = reduce(getitem, parents, tables)  # type: ignore[arg-type]
        del holder[last]
