"""`moorage run`: one prompt, piped input, or a chat."""

import asyncio
import os
import signal
import stat
import sys
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress

from moorage.plugins.control.session import Session, open_session
from moorage.plugins.control.wording import where
from moorage.sdk import (
    BadRequestError,
    Command,
    Failed,
    Finished,
    Invocation,
    Message,
    MoorageError,
    NotFoundError,
    Placement,
    Started,
    Text,
    Thinking,
    Warned,
)
from moorage.sdk.terminal import show_progress
from moorage.sdk.text import decode_text

_HELP = 'Type a message. /clear forgets the conversation, """ opens and closes several lines, /bye ends.'


def _configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name, a GGUF file, or hf.co/OWNER/REPO[:QUANT]")
    parser.add_argument(
        "prompt", metavar="PROMPT", nargs="*", help="with none, and no piped input, start a chat"
    )
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")


async def _run(invocation: Invocation) -> int:
    args = invocation.args
    opening = [Message(role="system", content=(args.system,))] if args.system else []
    typed = os.fsencode(" ".join(args.prompt)).decode(errors="replace")
    prompt = "\n\n".join(filter(None, (_piped(), typed)))
    if not prompt and not sys.stdin.isatty():
        raise BadRequestError("There is no prompt.", "Give one as an argument or on standard input.")
    async with open_session(invocation, args.model) as session:
        speaker = _Speaker(session, args.model)
        if prompt:
            await speaker.answer([*opening, Message(role="user", content=(prompt,))])
        else:
            await _converse(speaker, opening)
    return 0


class _Speaker:
    """Prints replies to standard output, and all that is said about them to standard error."""

    def __init__(self, session: Session, model: str) -> None:
        self._session = session
        self._may_pull = "/" in model and "." in model.partition("/")[0].strip(".")
        """Only a model that is named with its host is downloaded unasked: a typo should cost nothing."""
        self._warned: set[Warned] = set()

    async def answer(self, messages: Sequence[Message]) -> str:
        try:
            return await self._stream(messages)
        except NotFoundError:
            if not self._may_pull:
                raise
        self._may_pull = False
        await show_progress(self._session.pull())
        return await self._stream(messages)

    async def _stream(self, messages: Sequence[Message]) -> str:
        text, placement = "", None
        async with aclosing(self._session.chat(messages)) as events:
            async for event in events:
                match event:
                    case Text(piece):
                        text += piece
                        print(piece, end="", flush=True)
                    case Thinking(piece):
                        _remark(piece, end="")
                    case Warned() if event not in self._warned:
                        self._warned.add(event)
                        print(f"warning: {event.message}", file=sys.stderr)
                    case Started():
                        placement = event.placement
                    case Failed():
                        print(end="\n" if text else "", flush=True)
                        raise event.error()
                    case Finished() if placement:
                        print(flush=True)
                        _remark(_summary(placement, event))
        return text


async def _converse(speaker: _Speaker, opening: Sequence[Message]) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` editing and history)
    _remark(_HELP)
    history = [*opening]
    while (line := _read_turn()) not in (None, "/bye", "/exit"):
        if line == "/clear":
            history = [*opening]
        elif line in ("/?", "/help"):
            _remark(_HELP)
        elif line:
            asked = [*history, Message(role="user", content=(line,))]
            reply = await _interruptibly(speaker, asked)
            history = history if reply is None else [*asked, Message(role="assistant", content=(reply,))]


async def _interruptibly(speaker: _Speaker, messages: Sequence[Message]) -> str | None:
    """Ctrl-C ends this reply, and a refused message only itself; the chat goes on."""
    task, loop = asyncio.ensure_future(speaker.answer(messages)), asyncio.get_running_loop()
    with _on_interrupt(lambda *_: loop.call_soon_threadsafe(task.cancel)):
        await asyncio.wait([task])
    if task.cancelled():
        print()
        return None
    try:
        return task.result()
    except NotFoundError:
        raise
    except MoorageError as error:
        print(f"moorage: {error}", file=sys.stderr)
        return None


def _read_turn() -> str | None:
    """Blocks the event loop, which has nothing to do until there is a message."""
    with _on_interrupt(signal.default_int_handler):
        try:
            lines = [input(">>> ").strip()]
            while lines[0].startswith('"""') and not "\n".join(lines)[3:].rstrip().endswith('"""'):
                lines.append(input("... "))
        except EOFError:
            print()
            return None
        except KeyboardInterrupt:
            _remark("\nUse /bye or Ctrl-D to end.")
            return ""
    turn = "\n".join(lines).strip()
    return turn[3:-3].strip() if turn.startswith('"""') else turn


@contextmanager
def _on_interrupt(handler: "signal._HANDLER") -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _piped() -> str:
    """Only a pipe or a file is read: under a service manager or ssh, an idle socket would block for ever."""
    mode = os.fstat(sys.stdin.fileno()).st_mode
    return decode_text(sys.stdin.buffer.read()).strip() if stat.S_ISFIFO(mode) or stat.S_ISREG(mode) else ""


def _summary(placement: Placement, finished: Finished) -> str:
    usage = finished.usage
    parts = [f"ran on {where(placement)}", f"{usage.completion_tokens} tokens"]
    if usage.completion_seconds:
        parts[-1] += f" at {usage.completion_tokens / usage.completion_seconds:.1f} tokens/s"
    if usage.load_seconds:
        parts.append(f"loaded in {usage.load_seconds:.1f} s")
    if finished.reason == "length":
        parts.append("stopped at the length limit")
    return f"[{'; '.join(parts)}]"


def _remark(text: str, end: str = "\n") -> None:
    dim = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    print(f"\x1b[2m{text}\x1b[0m" if dim else text, end=end, file=sys.stderr, flush=True)


COMMAND = Command(name="run", help="ask a model something, or chat with it", run=_run, configure=_configure)
