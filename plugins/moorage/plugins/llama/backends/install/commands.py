"""What the `backend` commands do."""

import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

import msgspec

from moorage.plugins.llama.backends.install import installing, prebuilt
from moorage.plugins.llama.backends.install.build_config import needs_architectures, parse_architectures
from moorage.plugins.llama.backends.install.choosing import choose_kinds, choose_wheels
from moorage.plugins.llama.backends.install.compiling import Build, default_jobs
from moorage.plugins.llama.backends.install.display import show_build, shown
from moorage.plugins.llama.backends.install.toolkits import find_tools
from moorage.plugins.llama.backends.wheels import WHEELS
from moorage.plugins.llama.settings import LlamaSettings
from moorage.sdk import CPU, Backend, BadRequestError, Host, Inventory, Invocation, MoorageError
from moorage.sdk.backends import (
    ENGINE_PACKAGE,
    BuildRecord,
    all_backends,
    install_folder,
    linked_kinds,
    module_name,
    read_folder,
)
from moorage.sdk.config import StoreSettings
from moorage.sdk.packages import engine_cache, engine_source, given_source, reinstall_command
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


async def install(invocation: Invocation) -> int:
    args = invocation.args
    if args.name:
        installing.check_name(args.name)
    kind = args.kind or next((wheel.kind for wheel in WHEELS if wheel.flavour == args.flavour), None)
    if not kind and (args.flavour or args.name):
        raise BadRequestError("--flavour and --name need a kind.", "Name cuda, rocm or vulkan.")
    async with invocation.host() as host:
        kinds = {kind: ""} if kind else choose_kinds(await host.inventory())
        if not kinds:
            print("Every GPU has a working backend. To replace one, name its kind.")
        for kind, reason in kinds.items():
            if reason:
                print(f"Installing {kind}: {reason}.", file=sys.stderr)
            name = args.name or (kind if args.flavour in (None, kind) else f"{kind}-{args.flavour}")
            await _install_prebuilt(host, kind, name, args.flavour, args.index)
    return 0


async def build(invocation: Invocation) -> int:
    args = invocation.args
    architectures = parse_architectures(args.kind, args.arch)
    installing.check_name(args.name or args.kind)
    _check_destination(args)
    async with invocation.host() as host:
        await _build(host, args, architectures)
    return 0


async def renew(invocation: Invocation) -> int:
    """One that fails does not hold up the others."""
    stale = [b for b in all_backends(invocation.config) if any(p.code == "backend_stale" for p in b.problems)]
    if not stale:
        print("No backend is stale.")
    failures = 0
    async with invocation.host() as host:
        for backend in stale:
            try:
                await _renew(host, backend, invocation.args.index)
            except MoorageError as error:
                print(f'Backend "{backend.name}" was not renewed. {error}', file=sys.stderr)
                failures += 1
    return int(failures > 0)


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


async def _install_prebuilt(host: Host, kind: str, name: str, flavour: str | None, index: str | None) -> None:
    _check_not_linked(kind)
    index = index or host.config.plugin_settings("llama", LlamaSettings).wheel_index
    if not index.startswith(("http://", "https://")):
        raise BadRequestError(
            f'The index "{index}" is not a web address.', "Start it with https:// or http://."
        )
    wheels = choose_wheels(kind, flavour, await host.inventory())
    try:
        fetched = await shown(partial(prebuilt.fetch, wheels, index, StoreSettings.of(host.config)))
    except OSError as error:
        remedy = f"Check the free space and the permissions of {engine_cache()}. The same command resumes."
        raise MoorageError(f"A download could not be saved: {error}.", remedy) from error
    _print_installed(host, name, await installing.install(host, name, fetched.export))
    fetched.discard()


async def _renew(host: Host, backend: Backend, index: str | None) -> None:
    """Make it again in the way that it was made."""
    folder = Path(backend.path or "")
    record = BuildRecord.read(folder)
    if folder.parent != install_folder(host.config) or not record.built:
        remedy = f"Get a new one where it came from, or delete {folder} and run `moorage backend install`."
        raise MoorageError("It was not made on this machine.", remedy)
    print(f'Renewing backend "{backend.name}".', file=sys.stderr)
    if record.flavour:  # one that was chosen for the machine is chosen afresh
        flavour = None if backend.name == backend.kind else record.flavour
        await _install_prebuilt(host, backend.kind, backend.name, flavour, index)
    else:
        unset = dict.fromkeys(("source", "jobs", "output"))
        args = Namespace(kind=backend.kind, name=backend.name, toolkit=_toolkit_of(record), **unset)
        await _build(host, args, record.architectures)


def _toolkit_of(record: BuildRecord) -> Path | None:
    folder = Path(record.toolkit_folder)
    return folder if record.toolkit_folder and folder.is_dir() else None


async def _build(host: Host, args: Namespace, architectures: tuple[str, ...]) -> None:
    if needs_architectures(args.kind):
        architectures = await _choose_architectures(host, args, architectures)
    made = await _compile(host, args, architectures)
    if args.output:
        print(f"Wrote {args.output}. It is not validated: install it with `moorage backend add DIR`.")
    else:
        name = args.name or args.kind
        _print_installed(host, name, await installing.install(host, name, made.export))


async def _compile(host: Host, args: Namespace, architectures: tuple[str, ...]) -> Build:
    try:
        source = args.source and given_source(args.source)
        for_cuda_here = args.kind == "cuda" and not args.output
        cards = installing.devices_for("cuda", await host.inventory()) if for_cuda_here else []
        driver = cards[0].details["CUDA"] if cards else ""
        settings = StoreSettings.of(host.config)
        config = await find_tools(args.kind, architectures, args.toolkit, driver, settings)
        source = source or await shown(partial(engine_source, settings))
        made = Build(config, source, engine_cache(), args.toolkit)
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
        _check_not_linked(args.kind)
    elif args.output.exists():
        ours = ("libcudart.", "libcublas", module_name(args.kind), BuildRecord.FILE_NAME)
        if not args.output.is_dir() or any(not file.name.startswith(ours) for file in args.output.iterdir()):
            raise BadRequestError(f"{args.output} holds something else.", "Give --output a new folder.")


def _check_not_linked(kind: str) -> None:
    if kind in linked_kinds():
        raise MoorageError(
            f"The installed engine has {kind} built in, and cannot load a second build of it.",
            f"Use that one, or first install {ENGINE_PACKAGE} without {kind}: `{reinstall_command()}`.",
        )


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
        flavour, built_for = (backend.details.get(key, "-") for key in ("flavour", "architectures"))
        rows.append((backend.name, devices, flavour, built_for, backend.path or "(in the engine)"))
    print_table(("NAME", "VALIDATED ON", "FLAVOUR", "BUILT FOR", "PATH"), rows)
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
