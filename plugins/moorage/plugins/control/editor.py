"""The line editor of a chat: history, pasted text, several lines, and completion of commands."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import NestedCompleter
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from moorage.plugins.control.printing import remark

_OPENS_QUOTES = re.compile(r'\s*(?:/set\s+system\s+)?"""')
_HISTORY_HEADER = b"# moorage history, version 1\n"


class History(FileHistory):
    """Readable by its owner alone. A chat goes on without a file that cannot be used."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path = path
        self.enabled = os.environ.get("OLLAMA_NOHISTORY", "").lower() in ("", "0", "false")

    def store_string(self, string: str) -> None:
        if not self.enabled:
            return
        try:
            if not self._path.exists():
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.touch(mode=0o600)
                self._path.write_bytes(_HISTORY_HEADER)
            super().store_string(string)
        except OSError as error:
            remark(f"History is off: {self._path} cannot be written ({error.strerror}).")
            self.enabled = False


class Editor:
    def __init__(self, home: str, commands: Mapping[str, object]) -> None:
        self.history = History(Path(home, "history"))
        if editor := os.environ.get("OLLAMA_EDITOR"):
            os.environ["VISUAL"] = editor
        self._session: PromptSession[str] = PromptSession(
            ">>> ",
            prompt_continuation="... ",
            placeholder=[("fg:ansibrightblack", "Send a message (/? for help)")],
            multiline=True,
            history=self.history,
            key_bindings=_keys(),
            completer=NestedCompleter.from_nested_dict(commands),
            complete_while_typing=False,
            complete_style=CompleteStyle.READLINE_LIKE,
            enable_suspend=True,
            output=create_output(always_prefer_tty=True),
        )

    async def read(self) -> str | None:
        """None at the end of input. Ctrl-C drops what was typed."""
        try:
            typed = await self._session.prompt_async(handle_sigint=False)
        except EOFError:
            return None
        except KeyboardInterrupt:
            if not self._session.default_buffer.text:
                remark("Use Ctrl-D or /bye to exit.")
            return ""
        return typed.encode(errors="replace").decode().strip()


def unquoted(text: str) -> str:
    """Without the triple quotes that hold several lines together."""
    is_quoted = len(text) >= 6 and text.startswith('"""') and text.endswith('"""')
    return text[3:-3].strip("\n") if is_quoted else text


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def _send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        opening = _OPENS_QUOTES.match(buffer.text)
        if opening and not buffer.text[opening.end() :].rstrip().endswith('"""'):
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def _new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("c-g", filter=~is_searching)
    def _edit(event: KeyPressEvent) -> None:
        event.current_buffer.open_in_editor()

    return keys
