"""Keeps a client's text from becoming control tokens, whatever a template does with it.

Looking for whole spellings would not do: a template joins strings and cuts words out of them, and could
assemble a spelling from two harmless halves. So one character of every spelling, nearly always `<` or `[`,
is swapped for a placeholder throughout the client's text. Whatever control tokens the rendered prompt then
spells are the template's own. Images pass through the template as placeholders too.

Added tokens that the chat format gives a meaning, such as `<tool_call>`, are treated alike in a user's or a
tool's text. They stay tokens in the system prompt and in the assistant's turns, which the model wrote so.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from moorage.plugins.chat.controls import Controls
from moorage.sdk import BadRequestError, Control, Image, Plain, Segment

# Rare ideographs: printable, caseless and no kind of space, so no template filter alters them.
# Where a client does use one, it is swapped as well, and so comes back as itself.
PLACEHOLDERS = range(0x20000, 0x2A6D7)
_PLACEHOLDER = f"[{chr(PLACEHOLDERS[0])}-{chr(PLACEHOLDERS[-1])}]"


class Reserved(NamedTuple):
    """The tokens that a client's text must not become, under one template."""

    controls: Controls
    tags: Controls
    """The added tokens to which the chat format gives a meaning."""
    to_escape: re.Pattern[str]
    to_escape_in_trusted: re.Pattern[str]

    @classmethod
    def of(cls, controls: Controls, tags: Controls, searched: Collection[str]) -> "Reserved":
        both = Controls({**controls.tokens, **tags.tokens})
        return cls(
            controls,
            tags,
            _characters_to_escape(both, ()),
            _characters_to_escape(controls, [*searched, *tags.tokens]),
        )


def _characters_to_escape(controls: Controls, tags: Iterable[str]) -> re.Pattern[str]:
    """Match each character that an `Escaper` must swap.

    `tags` are what templates look for in messages, such as `</think>`. They are left unescaped, unless
    they have something in common with a control token.
    """
    marks, words = set(), set()
    for spelling in controls.tokens:
        if mark := re.search(r"[^\w\s]", spelling):
            marks.add(re.escape(mark[0]))
        else:
            words.add(f"(?={re.escape(spelling)})(?s:.)")
    kept = [
        re.escape(tag)
        for tag in tags
        if not any(tag in spelling or spelling in tag for spelling in controls.tokens)
    ]
    unless = f"(?!{'|'.join(kept)})" if kept else ""
    return re.compile(f"{unless}(?:{'|'.join([*sorted(marks), *sorted(words), _PLACEHOLDER])})")


class Escaper:
    """Escapes the client's text on its way into one prompt, and restores it on the way out."""

    def __init__(self, reserved: Reserved) -> None:
        self._reserved = reserved
        self._placeholders: dict[str, str] = {}
        self._images: dict[str, Image] = {}

    def text(self, text: str, *, trusted: bool = False) -> str:
        """`trusted` text is the system prompt or the assistant's."""
        return (self._reserved.to_escape_in_trusted if trusted else self._reserved.to_escape).sub(
            self._swap, text
        )

    def content(self, parts: Iterable[str | Image], *, trusted: bool = False) -> str:
        return "".join(self.text(p, trusted=trusted) if isinstance(p, str) else self._image(p) for p in parts)

    def value(self, value: Any) -> Any:
        """Escape every string in a JSON value, keys included."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.value(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        return value

    def segments(self, prompt: str) -> tuple[Segment, ...]:
        originals = {ord(placeholder): original for original, placeholder in self._placeholders.items()}
        segments: list[Segment] = []
        for part, token in self._reserved.controls.split(prompt):
            if token is not None:
                segments.append(Control(part))
                continue
            for piece in re.split(f"([{''.join(self._images)}])", part) if self._images else [part]:
                if piece in self._images:
                    segments.append(self._images[piece])
                elif piece:
                    segments += self._plain(piece, piece.translate(originals))
        return tuple(segments)

    def _plain(self, escaped: str, text: str) -> Iterator[Plain]:
        """A tag that the text spells only once it is restored is the client's. The two are equally long."""
        done = at = 0
        for part, token in self._reserved.tags.split(text) if escaped != text else ():
            if token is not None and not escaped.startswith(part, at):
                yield from [Plain(text[done:at])] if at > done else ()
                yield Plain(part, literal=True)
                done = at + len(part)
            at += len(part)
        if done < len(text):
            yield Plain(text[done:])

    def mark(self) -> str:
        """A character that none of the client's text has."""
        return self._placeholders.setdefault("", self._unused())

    def lost_images(self, prompt: str) -> int:
        return sum(placeholder not in prompt for placeholder in self._images)

    def _swap(self, match: re.Match[str]) -> str:
        if match[0] not in self._placeholders:
            self._placeholders[match[0]] = self._unused()
        return self._placeholders[match[0]]

    def _image(self, image: Image) -> str:
        placeholder = self._unused()
        self._images[placeholder] = image
        return placeholder

    def _unused(self) -> str:
        used = len(self._placeholders) + len(self._images)
        if used == len(PLACEHOLDERS):
            raise BadRequestError(
                "The prompt uses nearly every character of CJK Extension B.", "Send it in two parts."
            )
        return chr(PLACEHOLDERS[-1 - used])
