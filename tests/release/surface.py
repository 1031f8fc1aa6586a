"""Describes what the manual shows, and so what a program or a plugin may rely on.

`python -m tests.release.surface > tests/release/surface.json` pins a release.
"""

import importlib
import inspect
import io
import json
import os
import pkgutil
import re
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Literal, get_args, get_origin

from msgspec import NODEFAULT, Struct

from moorage import sdk
from moorage.core import hookspecs
from moorage.core.cli.main import main
from moorage.sdk.testing import LiveServer, install_plugin, run_cli

LISTS_THE_ROUTES = """
from moorage import sdk

@sdk.hookimpl
def moorage_register_routes(host):
    from moorage.sdk.web import json_response

    async def routes(_):
        answers = host.plugins.call_each("moorage_register_routes", host=host)
        found = [route for plugin, routes in answers if plugin != "lister" for route in routes]
        return json_response([[method, r.path, r.access] for r in found for method in r.methods])

    return [sdk.Route(path="/routes", handler=routes)]
"""


def parameters(function):
    """As in `name`, `name=` where it has a default, and `*name` where it is given by keyword only."""
    if isinstance(function, type) and issubclass(function, Struct):  # its annotations may not resolve
        fields, positional = function.__struct_fields__, function.__match_args__
        defaults = dict(zip(reversed(fields), reversed(function.__struct_defaults__), strict=False))
        return [
            "*" * (name not in positional) + name + "=" * (defaults.get(name, NODEFAULT) is not NODEFAULT)
            for name in fields
        ]
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # a class with a built-in constructor
        return []
    marks = {"KEYWORD_ONLY": "*", "VAR_POSITIONAL": "...", "VAR_KEYWORD": "*..."}
    return [marks.get(p.kind.name, "") + p.name + "=" * (p.default is not p.empty) for p in found]


def describe(value):
    if get_origin(value) is Literal:
        return list(get_args(value))
    return parameters(value) if inspect.isroutine(value) or inspect.isclass(value) else None


def public_modules():
    names = (module.name for module in pkgutil.walk_packages(sdk.__path__, "moorage.sdk."))
    return [sdk, *(importlib.import_module(name) for name in names if "._" not in name)]


def sdk_names():
    """The manual shows each name of each `__all__`."""
    found = {}
    for module in public_modules():
        name = module.__name__
        for attribute in module.__all__:
            value = getattr(module, attribute)
            found[f"{name}:{attribute}"] = describe(value)
            for base in value.__mro__ if inspect.isclass(value) else ():
                members = vars(base) if base.__module__.startswith("moorage") else ()
                fields = getattr(value, "__struct_fields__", ())  # its constructor shows these
                for member in (name for name in members if name[0] != "_" and name not in fields):
                    found[f"{name}:{attribute}.{member}"] = describe(getattr(value, member))
    return found


def hooks():
    return {name: parameters(spec) for name, spec in vars(hookspecs).items() if name.startswith("moorage_")}


def routes(home):
    """Who may use each."""
    with LiveServer("", home, install_plugin(home, "lister", LISTS_THE_ROUTES)) as server:
        return {f"{method} {path}": access for method, path, access in server.http.get("/routes").json()}


def flags(command):
    """The words that `--help` offers: flags and subcommands."""
    with redirect_stdout(io.StringIO()) as shown, suppress(SystemExit):
        main([*command.split(), "--config", os.devnull, "--help"])
    subcommands = re.findall(r"^    ([a-z][\w-]*)", shown.getvalue(), re.MULTILINE)
    return sorted({*subcommands, *re.findall(r"(?:^  |, )(--?[a-z][\w-]*)", shown.getvalue(), re.MULTILINE)})


def commands(command=""):
    found = {command: flags(command)}
    for word in (word for word in found[command] if not word.startswith("-")):
        found |= commands(f"{command} {word}".strip())
    return found


def config_keys(home):
    """Each with its default."""

    def walk(schema, path):
        for name, inner in schema.get("properties", {}).items():
            yield f"{path}{name}", inner.get("default")
            yield from walk(inner, f"{path}{name}.")
        for inner in (schema.get("items"), schema.get("additionalProperties"), *schema.get("anyOf", ())):
            yield from walk(inner, path) if isinstance(inner, dict) else ()

    return dict(walk(json.loads(run_cli("config", "schema", home=home).stdout), ""))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        parts = {"sdk": sdk_names(), "hooks": hooks(), "commands": commands()}
        parts |= {part.__name__: part(Path(folder)) for part in (routes, config_keys)}
    blocks = {
        part: ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(items.items()))
        for part, items in parts.items()
    }
    print("{" + ",\n".join(f'"{part}": {{\n{block}\n}}' for part, block in blocks.items()) + "}")
