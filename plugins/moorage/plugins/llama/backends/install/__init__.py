"""The `backend` commands, and the search for backends that no device provider looks for."""

import os
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Awaitable, Callable, Sequence
from importlib import import_module
from pathlib import Path

from moorage.sdk import Backend, Command, Config, Device, Invocation

__all__ = ["COMMANDS", "find_backends"]


def find_backends(config: Config, devices: Sequence[Device]) -> list[Backend]:
    """Backends of kinds that have no provider, such as Vulkan, and folders too damaged to have a kind."""
    from moorage.plugins.llama.backends.install.unowned import find_unowned

    return find_unowned(config, devices)


def _deferred(name: str) -> Callable[[Invocation], Awaitable[int]]:
    async def run(invocation: Invocation) -> int:
        status: int = await getattr(import_module(f"{__name__}.commands"), name)(invocation)
        return status

    return run


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a number of 1 or more")
    return int(text)


def _folder(text: str) -> Path:
    return Path(os.path.expanduser(text)).resolve()  # noqa: PTH111 - Path's raises for an unknown user


def _configure_index(parser: ArgumentParser) -> None:
    parser.add_argument("--index", metavar="URL", help="a mirror of the engine's wheel index")


def _configure_install(parser: ArgumentParser) -> None:
    kinds = ("cuda", "rocm", "vulkan")
    parser.add_argument("kind", nargs="?", choices=kinds, type=str.lower, help="default: what the GPUs need")
    parser.add_argument(
        "--flavour", "--flavor", type=str.lower, help="such as cu124 (default: the newest that suits)"
    )
    parser.add_argument("--name", help="the name to install it under (default: its kind, and any --flavour)")
    _configure_index(parser)


def _configure_build(parser: ArgumentParser) -> None:
    parser.add_argument("kind", choices=("cuda", "rocm", "vulkan", "rpc"), type=str.lower)
    parser.add_argument(
        "--arch", action="append", default=[], help="such as 8.6 or gfx1100 (default: the cards found)"
    )
    parser.add_argument("--toolkit", type=_folder, metavar="DIR", help="the CUDA, ROCm or Vulkan toolkit")
    parser.add_argument("--source", type=_folder, metavar="DIR", help="the engine's unpacked source archive")
    parser.add_argument("--jobs", "-j", type=_positive, metavar="N", help="how many compilers run at once")
    destination = parser.add_mutually_exclusive_group()
    destination.add_argument("--name", help="the name to install it under (default: its kind)")
    destination.add_argument(
        "--output", type=_folder, metavar="DIR", help="write it here for another machine; install nothing"
    )


def _configure_add(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=_folder, metavar="DIR", help="a folder with a ggml module in it")
    parser.add_argument("--name", help="the name to install it under (default: the folder's)")


COMMANDS = [
    Command(
        name="backend list",
        help="list the backends, and the devices on which each computed a right answer",
        run=_deferred("list_backends"),
        reports=True,
    ),
    Command(
        name="backend install",
        help="download a prebuilt backend for this machine's GPUs, validate it and install it",
        run=_deferred("install"),
        configure=_configure_install,
    ),
    Command(
        name="backend renew",
        help="install or build again each backend that an upgrade has left stale",
        run=_deferred("renew"),
        configure=_configure_index,
    ),
    Command(
        name="backend build",
        help="compile a backend for this machine's GPUs, validate it and install it",
        run=_deferred("build"),
        configure=_configure_build,
    ),
    Command(
        name="backend add",
        help="validate and install a backend that was built elsewhere",
        run=_deferred("add"),
        configure=_configure_add,
    ),
    Command(
        name="backend remove",
        help="delete an installed backend",
        run=_deferred("remove"),
        configure=lambda parser: parser.add_argument("name"),
    ),
]
