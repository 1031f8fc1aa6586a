"""`moorage plugin new`: writes a plugin that installs, and whose tests pass."""

import re
import shutil
import sys
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path
from string import Template

from moorage.sdk import SDK_VERSION, Command, Invocation, MoorageError
from moorage.sdk.terminal import shell_command

_TEMPLATES = Path(__file__).with_name("templates")


def _name(text: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", text):
        raise ArgumentTypeError(f"{text!r} is not like my-plugin: lower-case letters, digits and hyphens")
    return text


def _configure(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", type=_name)
    parser.add_argument("--kind", choices=("request", "provider", "planner"), required=True)
    parser.add_argument("--folder", type=Path, metavar="DIR", help="where to write it (default: ./NAME)")


async def _new(invocation: Invocation) -> int:
    name, kind = invocation.args.name, invocation.args.kind
    if any(plugin.name == name for plugin in invocation.plugins):
        raise MoorageError(f'A plugin named "{name}" is already installed.', "Choose another name.")
    folder: Path = invocation.args.folder or Path(name)
    _write(folder, name, kind)
    _tell_next_steps(folder, kind)
    return 0


def _tell_next_steps(folder: Path, kind: str) -> None:
    python, place = shell_command(sys.executable), shell_command(str(folder.absolute()))
    install = f"uv pip install --python {python}" if shutil.which("uv") else f"{python} -m pip install"
    print(f"Wrote {folder}. Next:\n  {install} pytest -e {place}")
    print(f"  {python} -m pytest {place}\n  moorage {'doctor' if kind == 'provider' else 'plugin list'}")
    if Path(sys.prefix, "uv-receipt.toml").exists():
        print("An upgrade of this uv tool would drop it. To keep it, install Moorage again, adding:")
        print(f"  --with-editable {place}")


def _write(folder: Path, name: str, kind: str) -> None:
    module = f"moorage_{name.replace('-', '_')}"
    sources = {"pyproject.toml": "pyproject", f"{module}.py": kind, f"test_{module}.py": f"{kind}_test"}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise MoorageError(f"{folder} is not empty.", "Choose another name, or another --folder.")
        for target, source in sources.items():
            template = Template((_TEMPLATES / f"{source}.template").read_text(encoding="utf-8"))
            text = template.substitute(name=name, module=module, kind=kind, sdk=SDK_VERSION)
            (folder / target).write_text(text, encoding="utf-8")
    except OSError as error:
        raise MoorageError(
            f"{folder} cannot be written: {error.strerror}.", "Give another --folder."
        ) from error


NEW = Command(name="plugin new", help="write a new plugin, with its tests", run=_new, configure=_configure)
