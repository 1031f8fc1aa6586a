"""The chat loop, and its commands. They have the names that they have in `ollama run`."""

import asyncio
import shlex
import sys
from collections.abc import Coroutine
from difflib import get_close_matches
from typing import Any

from msgspec import structs

from moorage.plugins.control.attachments import starts_with_image
from moorage.plugins.control.conversation import Conversation
from moorage.plugins.control.editor import Editor, unquoted
from moorage.plugins.control.interrupts import on_interrupt
from moorage.plugins.control.manual import COMMANDS, PAGES, PARTS, SWITCHES
from moorage.plugins.control.values import THINKING, read_format
from moorage.sdk import BadRequestError, MoorageError, Options, format_bytes
from moorage.sdk.store import Name, read_options, render_parameters
from moorage.sdk.terminal import format_table, print_table, printable


class ChatLoop:
    def __init__(self, conversation: Conversation, home: str) -> None:
        self._conversation = conversation
        self._editor = Editor(home, COMMANDS)

    async def run(self) -> None:
        await self._conversation.load(self._conversation.model)
        self._replay()
        while (line := await self._editor.read()) not in (None, "/bye", "/exit"):
            if line:
                await _interruptibly(self._obey(line))

    async def _obey(self, line: str) -> None:
        conversation = self._conversation
        if not _is_command(line):
            await conversation.say(unquoted(line))
            print()
            return
        match line.split(maxsplit=2):
            case ["/set", name, *value]:
                print(self._set(name, "".join(value)))
            case ["/show", part] if part in PARTS:
                print(printable(await self._show(part)).rstrip("\n"))
            case ["/list", *prefix]:
                await self._list("".join(prefix))
            case ["/load", model]:
                print(f"Loading model '{model}'")
                await conversation.open(model, load=True)
                conversation.system = None  # or it would hide that of a saved chat
                self._replay()
            case ["/save", name]:
                await conversation.save(Name.require(name))
                print(f"Created new model '{name}'")
            case ["/clear"]:
                conversation.turns = []
                print("Cleared session context")
            case ["/?" | "/help", *topic] | [("/set" | "/show") as topic]:
                print(PAGES.get("".join(topic).lstrip("/").removesuffix("s"), PAGES[""]))
            case ["/load" | "/save" as command, *_]:
                print(f"Usage:\n  {command} <modelname>")
            case _:
                raise _unknown(line)

    def _set(self, name: str, value: str) -> str:
        conversation = self._conversation
        match name:
            case "parameter":
                return self._set_parameter(value)
            case "system" if value:
                conversation.system = unquoted(value)
                return "Set system message."
            case "format":
                conversation.format = read_format(value)
                return f"Set format to '{value}' mode."
            case "noformat":
                conversation.format = None
                return "Disabled format."
            case "think" if value:
                if value not in THINKING:
                    raise BadRequestError(f"{value!r} is not a level.", f"Give one of {', '.join(THINKING)}.")
                conversation.think = THINKING[value]
                return f"Set 'think' mode to '{value}'."
            case "system":
                return PAGES["set"]
        return self._switch(name)

    def _switch(self, name: str) -> str:
        if name not in SWITCHES:
            raise _unknown(f"/set {name}")
        is_on = not name.startswith("no") and name != "quiet"
        match name.removeprefix("no"):
            case "think":
                self._conversation.think = is_on
            case "history":
                self._editor.history.enabled = is_on
            case "wordwrap":
                self._conversation.style.wrap = is_on
            case _:
                self._conversation.style.verbose = is_on
        return f"Set '{name}' mode."

    def _set_parameter(self, text: str) -> str:
        name, *values = _words(text) or [""]
        if not values:
            return PAGES["parameter"]
        is_list = name in ("stop", "dry_sequence_breakers")
        options, faults = read_options({name: values if is_list else " ".join(values)})
        if faults:
            near = (
                []
                if name in Options.__struct_fields__
                else get_close_matches(name, Options.__struct_fields__, n=1)
            )
            remedy = f"Did you mean {near[0]}?" if near else "`/set parameter` lists them."
            raise BadRequestError(f"The parameter {name!r} cannot be set: {faults[name]}.", remedy)
        self._conversation.options = options.over(self._conversation.options)
        return f"Set parameter '{name}' to '{', '.join(values)}'"

    async def _show(self, part: str) -> str:
        conversation = self._conversation
        model = await conversation.session.describe(conversation.model)
        if part == "info":
            details = structs.asdict(model.details) | {"capabilities": ", ".join(model.details.capabilities)}
            rows = [(f"  {key.replace('_', ' ')}", str(value)) for key, value in details.items() if value]
            return "\n".join([model.name, *format_table(rows)])
        if part == "parameters":
            sections = {"Model": model.options, "User": conversation.options}
            texts = {owner: render_parameters(options) or "None." for owner, options in sections.items()}
            return "\n\n".join(f"{owner} defined parameters:\n{text}" for owner, text in texts.items())
        text: str = (conversation.system if part == "system" else None) or getattr(model, part)
        return text or f"There is no {part} to show for this model."

    async def _list(self, prefix: str) -> None:
        models = (await self._conversation.session.catalog()).models
        named = (model for model in models if model.name.lower().startswith(prefix.lower()))
        print_table(("NAME", "SIZE"), [(printable(m.name), format_bytes(m.size_bytes)) for m in named])

    def _replay(self) -> None:
        """Show the turns that were saved with the model."""
        description = self._conversation.description
        for turn in description.messages if description else ():
            if turn.role != "system":
                print(printable(f">>> {turn.content}" if turn.role == "user" else f"{turn.content}\n"))


async def _interruptibly(work: Coroutine[Any, Any, None]) -> None:
    """Ctrl-C ends only this work, and so does an error; the chat goes on."""
    task, loop = asyncio.ensure_future(work), asyncio.get_running_loop()
    with on_interrupt(lambda *_: loop.call_soon_threadsafe(task.cancel)):
        await asyncio.wait([task])
    try:
        task.result()
    except asyncio.CancelledError:
        print()
    except MoorageError as error:
        print(f"moorage: {printable(str(error))}", file=sys.stderr)


def _is_command(line: str) -> bool:
    """Pasted code may begin with a slash too, and so may an image's path."""
    if line.split()[0] in COMMANDS:
        return True
    return line.startswith("/") and "\n" not in line and not starts_with_image(line)


def _words(text: str) -> list[str]:
    """Quotes group words. Backslashes stay as they are."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""
    try:
        return list(lexer)
    except ValueError:
        return text.split()


def _unknown(line: str) -> BadRequestError:
    words = line.split()
    command = " ".join(words[: 2 if words[0] in COMMANDS else 1])
    return BadRequestError(f"Unknown command '{command}'.", 'Type /? for help, or put a message in """.')
