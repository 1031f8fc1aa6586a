"""`moorage run`: one prompt, piped input, or a chat. Its flags are those of `ollama run`."""

import os
import stat
import sys
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from typing import Any

from moorage.plugins.control.values import THINKING, read_format
from moorage.sdk import BadRequestError, Command, Invocation
from moorage.sdk.config import QuantityError, parse_seconds
from moorage.sdk.files import decode_text


def _configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name, a GGUF file, or hf.co/OWNER/REPO[:QUANT]")
    # With nargs="*", argparse would take the prompt to be empty wherever a flag follows the model.
    prompt = add("prompt", metavar="PROMPT", nargs="+", help='with none, chat; "" only loads the model')
    prompt.required = False
    add("--system", metavar="TEXT", help="the system prompt")
    add("--format", type=_format_argument, help="json, or a JSON Schema")
    add("--think", action="store_const", const=True, help=f"also --think={'|'.join(THINKING)}")
    add("--hidethinking", action="store_true", help="think, but do not show it")
    add("--keepalive", metavar="DURATION", type=_duration, help="how long the model stays loaded, as in 5m")
    add("--verbose", action="store_true", help="show each reply's timings")
    add("--nowordwrap", action="store_true", help="let the terminal break lines where it will")
    add("--insecure", action="store_true", help="pull from a registry over plain HTTP")
    add("--dimensions", metavar="N", type=int, help="shorten an embedding to N numbers")
    add(
        "--truncate",
        action="store_true",
        default=True,
        help="--truncate=false refuses too long a text to embed",
    )
    # A value counts only after "=", so that `--think "a prompt"` keeps its prompt.
    for word, level in THINKING.items():
        add(f"--think={word}", dest="think", action="store_const", const=level, help=SUPPRESS)
    for word in ("true", "false"):
        add(f"--truncate={word}", dest="truncate", action=f"store_{word}", default=True, help=SUPPRESS)


def _format_argument(text: str) -> Any:
    try:
        return read_format(text)
    except BadRequestError as error:
        raise ArgumentTypeError(str(error)) from error


def _duration(text: str) -> str:
    try:
        parse_seconds(text)
    except QuantityError as error:
        raise ArgumentTypeError(str(error)) from error
    return text


async def _run(invocation: Invocation) -> int:
    from moorage.plugins.control.conversation import Conversation
    from moorage.plugins.control.session import open_session

    args = invocation.args
    typed, piped = os.fsencode(" ".join(args.prompt or ())).decode(errors="replace"), _piped()
    if not (args.prompt or piped or sys.stdin.isatty()):
        raise BadRequestError("There is no prompt.", "Give one as an argument or on standard input.")
    async with open_session(invocation, args.model) as session:
        conversation = Conversation(session, args)
        await conversation.open(args.model)
        if args.prompt and not (typed or piped):
            await conversation.preload()
        elif conversation.only_embeds:
            await conversation.embed(
                "\n\n".join(filter(None, (piped, typed))), args.dimensions, args.truncate
            )
        elif typed or piped:
            await conversation.say(typed, document=piped)
        else:
            from moorage.plugins.control.chat import ChatLoop

            await ChatLoop(conversation, invocation.config.home).run()
    return 0


def _piped() -> str:
    """Only a pipe or a file is read: under a service manager or ssh, an idle socket would block for ever."""
    mode = os.fstat(sys.stdin.fileno()).st_mode
    return decode_text(sys.stdin.buffer.read()).strip() if stat.S_ISFIFO(mode) or stat.S_ISREG(mode) else ""


COMMAND = Command(name="run", help="ask a model something, or chat with it", run=_run, configure=_configure)
