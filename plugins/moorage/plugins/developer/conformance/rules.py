"""What the rules share: the plugin under test, and the way to fail."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from moorage.sdk import Config, Control, Hooks, Model, ModelDetails, MoorageError, Plain, Vocabulary

_T = TypeVar("_T")

STRANGER = Model(
    name="conformance-stranger",
    files=("conformance-stranger",),
    digest="0" * 64,
    size_bytes=0,
    modified=datetime.fromtimestamp(0, UTC),
    details=ModelDetails(format="unheard-of"),
)


class Finding(Struct, frozen=True, kw_only=True):
    hook: str
    rule: str
    failure: str | None = None
    skipped: str | None = None


class BrokenRuleError(Exception):
    pass


class NotApplicableError(Exception):
    """The rule has nothing to judge here; the message says what it would need."""


@dataclass(frozen=True)
class Subject:
    plugin: str
    hook: str
    plugins: Hooks
    config: Config
    model: Model | None

    def call(self, **arguments: object) -> Any:
        return self.plugins.call(self.plugin, self.hook, config=self.config, **arguments)

    def answers(self, hook: str, **arguments: object) -> dict[str, Any]:
        """What every plugin answers to another hook, but for those that pass."""
        names = self.plugins.implementers(hook)
        answers = {name: self.plugins.call(name, hook, config=self.config, **arguments) for name in names}
        return {name: answer for name, answer in answers.items() if answer is not None}


class ByteTokenizer:
    """The least tokenizer that a chat format can be given."""

    vocabulary = Vocabulary(
        size=258, controls={"<|im_start|>": 256, "<|im_end|>": 257}, ends=frozenset({257}), eos="<|im_end|>"
    )

    def encode(self, segments: Sequence[Plain | Control], *, add_special: bool) -> list[int]:
        return list("".join(segment.text for segment in segments).encode())

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    def piece(self, token: int) -> bytes:
        return bytes([token]) if token < 256 else [*self.vocabulary.controls][token - 256].encode()


def require(condition: object, failure: str) -> None:
    if not condition:
        raise BrokenRuleError(failure)


def typed(value: object, kind: type[_T]) -> _T:
    """A struct's constructor checks no types, so a wrong one would first show in another process."""
    try:
        return msgspec.convert(msgspec.to_builtins(value), kind)
    except (TypeError, msgspec.ValidationError) as error:
        raise BrokenRuleError(f"its answer is not a sound {kind.__name__}: {error}") from error


def finding(hook: str, rule: Callable[..., object], error: Exception | None) -> Finding:
    """A rule's name is its wording."""
    name = rule.__name__.replace("_", " ")
    if isinstance(error, NotApplicableError):
        return Finding(hook=hook, rule=name, skipped=str(error))
    if error is None:
        return Finding(hook=hook, rule=name)
    if isinstance(error, BrokenRuleError | MoorageError):
        return Finding(hook=hook, rule=name, failure=str(error))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    failure = f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
    return Finding(hook=hook, rule=name, failure=failure)
