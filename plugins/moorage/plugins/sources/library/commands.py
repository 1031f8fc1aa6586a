"""`pull`, `list`, `show`, `create`, `cp` and `rm`. Each imports what it needs only when it runs."""

import sys
from argparse import ArgumentParser
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from moorage.sdk import BadRequestError, Command, Invocation, MoorageError
from moorage.sdk.store import Name
from moorage.sdk.terminal import print_json, show_progress

if TYPE_CHECKING:
    from moorage.plugins.sources.library.access import Library

_PARTS = ("modelfile", "template", "system", "parameters", "license")


async def _pull(invocation: Invocation) -> int:
    if invocation.args.all:
        return await _pull_all(invocation)
    reference = invocation.args.model
    if _is_path(reference):
        raise BadRequestError(f"{reference} is a path, and needs no pull.", f"Try `moorage run {reference}`.")
    async with _library(invocation) as library:
        await show_progress(library.pull(reference))
        card = await library.card(reference)
    print(f"Pulled {card.name}")
    return 0


async def _pull_all(invocation: Invocation) -> int:
    """One that fails costs no other its update."""
    failed = 0
    async with _library(invocation) as library:
        cards = [await library.card(card.name) for card in await library.cards()]
        if not (pulled := [card for card in cards if card.pulled]):
            print("No model in the store was pulled, so there is nothing to update.")
        for before in pulled:
            try:
                await show_progress(library.pull(before.name))
                is_same = (await library.card(before.name)).digest == before.digest
                print(f"{before.name} is up to date" if is_same else f"Updated {before.name}", flush=True)
            except MoorageError as error:
                print(f"{before.name} was not updated: {error}", file=sys.stderr)
                failed = 1
    return failed


async def _list(invocation: Invocation) -> int:
    from moorage.plugins.sources.library.cards import print_listing

    async with _library(invocation) as library:
        cards = sorted(await library.cards(), key=lambda card: card.modified, reverse=True)
    cards = [card for card in cards if invocation.args.filter.lower() in card.name.lower()]
    if invocation.args.json:
        print_json({"models": cards})
    elif cards or invocation.args.filter:
        print_listing(cards)
    else:
        print("No models yet. Get one with `moorage pull hf.co/OWNER/REPO`.")
    return 0


async def _show(invocation: Invocation) -> int:
    from moorage.plugins.sources.library.cards import printable, sheet
    from moorage.sdk.store import render_parameters

    args = invocation.args
    async with _library(invocation, local=_is_path(args.model)) as library:
        card = await library.card(args.model)
    if args.json:
        print_json(card)
    elif args.part:
        text = render_parameters(card.options) if args.part == "parameters" else getattr(card, args.part)
        print((printable(text) if sys.stdout.isatty() else text).removesuffix("\n"))
    else:
        print(printable("\n".join(sheet(card))))
    return int(any(problem.severity == "fault" for problem in card.problems))


async def _create(invocation: Invocation) -> int:
    from moorage.plugins.sources.library.model_spec import read_modelfile

    name, spec = Name.require(invocation.args.name), read_modelfile(Path(invocation.args.file))
    spec.quantization = invocation.args.quantize
    async with _library(invocation) as library:
        await show_progress(library.create(name, spec))
    print(f"Created {name}")
    return 0


async def _copy(invocation: Invocation) -> int:
    source, target = invocation.args.source, Name.require(invocation.args.target)
    async with _library(invocation) as library:
        if warning := await library.copy(source, target):
            print(f"warning: {warning}", file=sys.stderr)
    print(f"Copied {source} to {target}")
    return 0


async def _remove(invocation: Invocation) -> int:
    status = 0
    async with _library(invocation) as library:
        for reference in invocation.args.models:
            try:
                print(await library.remove(reference))
            except MoorageError as error:
                print(f"moorage: {error}", file=sys.stderr)
                status = 1
    return status


def _library(invocation: Invocation, *, local: bool = False) -> "AbstractAsyncContextManager[Library]":
    from moorage.plugins.sources.library.access import open_library

    return open_library(invocation, local=local)


def _is_path(reference: str) -> bool:
    from moorage.plugins.sources.library.finding import looks_like_path

    return looks_like_path(reference)


def _pull_arguments(parser: ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("model", nargs="?", help="hf.co/OWNER/REPO[:QUANT], or a name in Ollama's registry")
    what.add_argument(
        "--all", action="store_true", help="update every pulled model that has changed upstream"
    )


def _list_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("filter", nargs="?", default="", help="list only the names that contain this")


def _show_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="a model's name, or the path of a GGUF file")
    parts = parser.add_mutually_exclusive_group()
    for part in _PARTS:
        parts.add_argument(
            f"--{part}", dest="part", action="store_const", const=part, help=f"print only its {part}"
        )


def _create_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", help="what to call the new model")
    parser.add_argument("-f", "--file", default="Modelfile", help="the Modelfile (default: ./Modelfile)")
    parser.add_argument("-q", "--quantize", metavar="QUANT", help="quantise the weights, as in Q4_K_M")


def _copy_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", help="a model's name, or the path of a GGUF file")
    parser.add_argument("target", help="the new name")


def _remove_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "models", nargs="+", metavar="model", help="a model in the store, or one with a translated copy"
    )


COMMANDS = [
    Command(name="pull", help="Download a model", run=_pull, configure=_pull_arguments),
    Command(name="list", help="List the models", run=_list, configure=_list_arguments, reports=True),
    Command(name="show", help="Describe a model", run=_show, configure=_show_arguments, reports=True),
    Command(name="create", help="Make a model from a Modelfile", run=_create, configure=_create_arguments),
    Command(name="cp", help="Give a model a second name", run=_copy, configure=_copy_arguments),
    Command(name="rm", help="Remove models from the store", run=_remove, configure=_remove_arguments),
]
