"""What the `backend` commands do."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import msgspec

from moorage.plugins.llama.building import installing
from moorage.plugins.llama.building.compiling import Build, default_jobs
from moorage.plugins.llama.building.display import fetch_source, show_build
from moorage.plugins.llama.building.recipes import (
    Recipe,
    make_recipe,
    needs_architectures,
    parse_architectures,
)
from moorage.sdk import CPU, Backend, BadRequestError, Host, Inventory, Invocation, MoorageError
from moorage.sdk.backends import (
    ENGINE_PACKAGE,
    RECORD_NAME,
    install_folder,
    linked_kinds,
    module_name,
    read_folder,
)
from moorage.sdk.engine_source import engine_cache, given_source
from moorage.sdk.terminal import print_json, print_table


async def list_backends(invocation: Invocation) -> int:
    async with invocation.host() as host:
        inventory = await host.inventory()
    if invocation.args.json:
        rows = [
            msgspec.to_builtins(backend) | {"validated": _validated(backend, inventory)}
            for backend in inventory.backends
        ]
        print_json({"backends": rows})
    else:
        _print_backends(inventory)
    problems = [problem for backend in inventory.backends for problem in backend.problems]
    return int(any(problem.severity == "fault" for problem in problems))


async def build(invocation: Invocation) -> int:
    args = invocation.args
    architectures = parse_architectures(args.kind, args.arch)
    name = args.name or args.kind
    installing.check_name(name)
    _check_destination(args)
    async with invocation.host() as host:
        if needs_architectures(args.kind):
            architectures = await _choose_architectures(host, args, architectures)
        made = await _compile(make_recipe(args.kind, architectures, args.toolkit), args)
        if args.output:
            print(f"Wrote {args.output}. It is not validated: install it with `moorage backend add DIR`.")
        else:
            _print_installed(host, name, await installing.install(host, name, made.export))
    return 0


async def add(invocation: Invocation) -> int:
    folder: Path = invocation.args.folder
    name = invocation.args.name or folder.name
    _check_source_folder(folder, install_folder(invocation.config))
    installing.check_name(name)
    backend = read_folder(folder, name)
    if backend.problems:
        raise installing.refusal(name, backend.problems)
    async with invocation.host() as host:
        trial = await installing.install(host, name, partial(installing.copy_backend, folder, backend))
        _print_installed(host, name, trial)
    return 0


async def remove(invocation: Invocation) -> int:
    folder = await installing.uninstall(invocation.config, invocation.args.name)
    print(f"Deleted {folder}.")
    return 0


async def _compile(recipe: Recipe, args: Namespace) -> Build:
    try:
        made = Build(
            recipe, given_source(args.source) if args.source else await fetch_source(), engine_cache()
        )
        await show_build(made.run(args.jobs or default_jobs()))
        if args.output:
            made.export(args.output)
    except OSError as error:
        remedy = "Check the free space and the permissions there. The same command resumes the build."
        raise MoorageError(f"The build could not write its files: {error}.", remedy) from error
    return made


def _check_destination(args: Namespace) -> None:
    """Refuse now what would otherwise be refused after a long compile."""
    if args.output is None:
        if args.kind in linked_kinds():
            raise MoorageError(
                f"The installed engine has {args.kind} built in, and cannot load a second build of it.",
                f"Use that one, or install {ENGINE_PACKAGE} without {args.kind}.",
            )
    elif args.output.exists():
        ours = {module_name(args.kind), RECORD_NAME}
        if not args.output.is_dir() or any(file.name not in ours for file in args.output.iterdir()):
            raise BadRequestError(f"{args.output} holds something else.", "Give --output a new folder.")


def _check_source_folder(folder: Path, installed: Path) -> None:
    if not folder.is_dir():
        cause = "is not a folder" if folder.exists() else "does not exist"
        raise BadRequestError(f"{folder} {cause}.", "Give the folder that holds the module.")
    if installed.resolve().is_relative_to(folder.resolve()):
        raise BadRequestError(
            f"{folder} cannot be copied into {installed}, which is inside it.",
            "Put the module in a folder of its own.",
        )


async def _choose_architectures(host: Host, args: Namespace, given: tuple[str, ...]) -> tuple[str, ...]:
    if given and args.output:
        return given
    inventory = await host.inventory()
    cards = installing.devices_for(args.kind, inventory)
    if not cards:
        causes = [f"{p.message} {p.remedy}" for p in inventory.problems if p.severity == "fault"]
        raise MoorageError(
            " ".join([f"No {args.kind} card was found to build for and to validate on.", *causes]),
            "To build for another machine, give both --arch and --output.",
        )
    return given or parse_architectures(args.kind, [card.architecture for card in cards])


def _validated(backend: Backend, inventory: Inventory) -> list[str]:
    return [device.id for device in inventory.devices if backend.name in device.backends]


def _print_backends(inventory: Inventory) -> None:
    rows = []
    for backend in inventory.backends:
        devices = " ".join(_validated(backend, inventory)) or "-"
        built_for = backend.details.get("architectures", "-")
        rows.append((backend.name, devices, built_for, backend.path or "(in the engine)"))
    print_table(("NAME", "VALIDATED ON", "BUILT FOR", "PATH"), rows)
    _print_problems(inventory)


def _print_installed(host: Host, name: str, trial: Inventory) -> None:
    print(f'Installed backend "{name}" in {install_folder(host.config) / name}.')
    for device in trial.devices:
        if device.usable and device.id != CPU:
            print(f"It computed a right answer on {device.id} ({device.name}).")
    _print_problems(trial)


def _print_problems(inventory: Inventory) -> None:
    for problem in dict.fromkeys(problem for backend in inventory.backends for problem in backend.problems):
        print(f"\n{problem.code}: {problem.message}\n  {problem.remedy}")
