"""What the rules share: the plugin under test, and the way to fail."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from moorage.core.inventory.steps import locate
from moorage.core.registry import Registry
from moorage.sdk import Config, Model

_T = TypeVar("_T")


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
    registry: Registry
    config: Config
    model: Model | None

    def call(self, **arguments: object) -> Any:
        return self.registry.one(self.plugin, self.hook, config=self.config, **arguments)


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
    failure = str(error) if isinstance(error, BrokenRuleError) else locate(error)
    return Finding(hook=hook, rule=name, failure=failure)
