"""What `run` has said to a model, and the settings under which it says more."""

import asyncio
import sys
from argparse import Namespace
from contextlib import aclosing

import msgspec

from moorage.plugins.control import wire
from moorage.plugins.control.attachments import attach_images
from moorage.plugins.control.printing import Printer, Style, remark
from moorage.plugins.control.session import Session
from moorage.plugins.control.wording import names_a_host
from moorage.sdk import BadRequestError, ForbiddenError, NotFoundError, Options
from moorage.sdk.store import Name
from moorage.sdk.terminal import agrees, show_progress
from moorage.sdk.web import floats


class Conversation:
    def __init__(self, session: Session, args: Namespace) -> None:
        self.session = session
        self.model = ""
        self.description: wire.Description | None = None
        """None for a name that only a plugin knows, and reroutes."""
        self.turns: list[wire.ChatMessage] = []
        self.system: str | None = args.system
        self.options = Options()
        self.format = args.format
        self.think: wire.Think = args.think
        self.style = Style(wrap=not args.nowordwrap, verbose=args.verbose, thinking=not args.hidethinking)
        self._keep_alive: str | None = args.keepalive
        self._insecure: bool = args.insecure

    @property
    def only_embeds(self) -> bool:
        able = self.description.details.capabilities if self.description else ()
        return "embedding" in able and "completion" not in able

    async def open(self, model: str, *, load: bool = False) -> None:
        """Start anew with `model`, which is pulled if need be. A failure changes nothing."""
        description = await self._find(model)
        if description:
            await show_progress(self.session.prepare(model))
        if load:
            await self.load(model)
        self.model, self.description, self.turns = model, description, []

    async def load(self, model: str) -> None:
        body = wire.LoadBody(model=model, options=self.options, keep_alive=self._keep_alive)
        for warning in (await self.session.load(body)).warnings:
            self.style.warn(warning)

    async def preload(self) -> None:
        if not self.session.has_server:
            raise BadRequestError(
                "The prompt is empty, and there is no server to keep the model loaded.",
                "Give a prompt, or start `moorage serve`.",
            )
        await self.load(self.model)

    async def say(self, typed: str, document: str = "") -> None:
        """Print the reply, and remember as much of it as came. Only what was typed can name a file."""
        sees = self.description is None or "vision" in self.description.details.capabilities
        text, images = attach_images(typed, sees=sees)
        asked = wire.ChatMessage(
            role="user", content="\n\n".join(filter(None, (document, text))), images=images
        )
        opening = [wire.ChatMessage(role="system", content=self.system)] if self.system else []
        body = wire.ChatBody(
            model=self.model,
            messages=(*opening, *self.turns, asked),
            options=self.options,
            keep_alive=self._keep_alive,
            format=self.format,
            think=self.think,
        )
        printer = Printer(self.style)
        try:
            async with aclosing(self.session.chat(body)) as events:
                async for event in events:
                    printer.show(event)
        except asyncio.CancelledError:  # Ctrl-C: what was read so far is part of the conversation
            if printer.text:
                self._remember(asked, printer)
            raise
        finally:
            printer.close()
        self._remember(asked, printer)

    async def embed(self, text: str, dimensions: int | None, truncate: bool) -> None:
        if not text:
            raise BadRequestError(
                f'Model "{self.model}" makes embeddings, and cannot chat.', "Give it a text."
            )
        if dimensions is not None and dimensions < 1:
            raise BadRequestError(f"--dimensions is {dimensions}.", "Give a number from 1 up.")
        body = wire.EmbedBody(
            model=self.model, keep_alive=self._keep_alive, text=text, dimensions=dimensions, truncate=truncate
        )
        result = await self.session.embed(body)
        for warning in result.warnings:
            self.style.warn(warning)
        print(msgspec.json.encode(floats(result.vectors[0])).decode())

    async def save(self, name: Name) -> None:
        if any(turn.images for turn in self.turns):
            remark("Images are not saved.")
        opening = self.description.messages if self.description else ()
        await self.session.save(name, self.model, self.system, self.options, (*opening, *self.turns))

    def _remember(self, asked: wire.ChatMessage, printer: Printer) -> None:
        self.turns += (
            asked,
            wire.ChatMessage(role="assistant", content=printer.text, thinking=printer.thinking),
        )

    async def _find(self, model: str) -> wire.Description | None:
        """Only a model that is named with its host is downloaded unasked: a typo should cost nothing."""
        try:
            return await self.session.describe(model)
        except ForbiddenError:
            return None
        except NotFoundError as absent:
            if not names_a_host(model) and not _wants_pull(model, absent):
                return None
        plain = self._insecure and names_a_host(model) and "://" not in model
        await show_progress(self.session.pull(f"http://{model}" if plain else model))
        return await self.session.describe(model)


def _wants_pull(model: str, absent: NotFoundError) -> bool:
    can_ask = sys.stdin.isatty() and sys.stderr.isatty() and Name.parse(model) is not None
    return can_ask and agrees(f"{absent}\nPull {model} from Ollama's registry?")
