"""What `list` and `show` say of a model: as JSON, and as text."""

import asyncio
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from msgspec import Struct, structs

from moorage.plugins.sources.translation.copies import copy_bytes
from moorage.plugins.sources.translation.layouts import TRANSLATED
from moorage.sdk import Caller, Host, Model, ModelDetails, Options, Problem, format_bytes
from moorage.sdk.gguf import read_header
from moorage.sdk.store import Name, StoreReader, render_modelfile, render_parameters
from moorage.sdk.terminal import print_table

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_AGES = (("year", 365 * 86400), ("month", 30 * 86400), ("day", 86400), ("hour", 3600), ("minute", 60))


class Card(Struct, frozen=True, kw_only=True):
    name: str
    digest: str
    size_bytes: int
    modified: datetime
    details: ModelDetails
    files: tuple[str, ...]
    problems: tuple[Problem, ...]
    copy_bytes: int = 0
    """What its translated copy takes in the store, beside `size_bytes`."""

    @classmethod
    def of(cls, model: Model, store: StoreReader) -> "Card":
        facts = {field: getattr(model, field) for field in cls.__struct_fields__ if field != "copy_bytes"}
        return cls(**facts, copy_bytes=copy_bytes(store, model) if _is_translated(model.problems) else 0)

    def shown_to(self, caller: Caller) -> "Card":
        """Only an admin is shown paths on the server."""
        return self if caller.admin else structs.replace(self, **self._without_paths())

    def _without_paths(self) -> dict[str, object]:
        return {"files": tuple(map(_file_name, self.files))}


class FullCard(Card, frozen=True, kw_only=True):
    projector: str | None
    adapters: tuple[str, ...]
    draft: str | None
    options: Options
    system: str
    template: str
    license: str
    modelfile: str
    pulled: bool = False
    """Whether `pull --all` updates it."""

    @classmethod
    def of(cls, model: Model, store: StoreReader) -> "FullCard":
        """Reads the header, for a template that is in the weights."""
        template = model.settings.template or model.template
        if template is None and model.details.format == "gguf" and model.details.family:
            template = read_header(model.files[0]).text("tokenizer.chat_template")
        return cls(
            **structs.asdict(Card.of(model, store)),
            projector=model.projector,
            adapters=(*model.adapters, *(adapter.path for adapter in model.settings.adapters)),
            draft=model.draft,
            options=model.settings.options.over(model.options),
            system=model.system,
            template=template or "",
            license=model.license,
            modelfile=render_modelfile(model),
            pulled=bool((name := Name.parse(model.name)) and store.is_pulled(name)),
        )

    def _without_paths(self) -> dict[str, object]:
        return super()._without_paths() | {
            "projector": self.projector and _file_name(self.projector),
            "adapters": tuple(map(_file_name, self.adapters)),
            "draft": self.draft and _file_name(self.draft),
            "modelfile": "",
        }


def _file_name(path: str) -> str:
    return Path(path).name


async def cards_of(host: Host, caller: Caller) -> list[Card]:
    models, store = await host.models(caller), StoreReader.own(host.config)
    return await asyncio.to_thread(lambda: [Card.of(model, store) for model in models])


def printable(text: str) -> str:
    """A stranger wrote the model's texts, and must not get to drive the terminal."""
    return _CONTROL.sub("\ufffd", text)


def print_listing(cards: Sequence[Card]) -> None:
    rows = [[printable(cell) for cell in _row(card)] for card in cards]
    print_table(("NAME", "ID", "SIZE", "FAMILY", "QUANT", "MODIFIED", ""), rows)
    for card in cards:
        for problem in card.problems:
            if problem.severity == "fault":
                print(printable(f"\n{card.name}: {problem.message} {problem.remedy}"))


def sheet(card: FullCard) -> Iterator[str]:
    details = card.details
    facts = {
        "architecture": details.family,
        "parameters": _count(details.parameters),
        "quantization": details.quantization,
        "context length": f"{details.context_length:,}" if details.context_length else "",
        "embedding length": f"{details.embedding_length:,}" if details.embedding_length else "",
        "capabilities": ", ".join(details.capabilities),
        "size": format_bytes(card.size_bytes),
        "translated copy": format_bytes(card.copy_bytes) if card.copy_bytes else "",
        "digest": card.digest,
    }
    sections = {
        card.name: [f"{name:<18}{value}" for name, value in facts.items() if value],
        "Files": [path for path in (*card.files, card.projector, *card.adapters, card.draft) if path],
        "Parameters": render_parameters(card.options).splitlines(),
        "System": card.system.strip().splitlines(),
        "License": [line.strip() for line in card.license.splitlines() if line.strip()][:2],
        "Problems": [f"{problem.message} {problem.remedy}" for problem in card.problems],
    }
    for title, lines in sections.items():
        if lines:
            yield "\n  ".join([title if title == card.name else f"\n{title}", *lines])


def _row(card: Card) -> tuple[str, ...]:
    fault = next((problem.code for problem in card.problems if problem.severity == "fault"), None)
    return (
        *(card.name, card.digest[:12], format_bytes(card.size_bytes)),
        *(card.details.family[:24], card.details.quantization, _age(card.modified)),
        f"cannot load ({fault})" if fault else _copy(card),
    )


def _copy(card: Card) -> str:
    if card.copy_bytes:
        return f"+ {format_bytes(card.copy_bytes)} translated copy"
    return "translated on first use" if _is_translated(card.problems) else ""


def _is_translated(problems: Sequence[Problem]) -> bool:
    return any(problem.code == TRANSLATED for problem in problems)


def _age(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    for unit, length in _AGES:
        if (count := int(seconds // length)) > 0:
            return f"{count} {unit}{'s' * (count > 1)} ago"
    return "just now"


def _count(parameters: int) -> str:
    for suffix, size in (("B", 10**9), ("M", 10**6), ("K", 10**3)):
        if parameters >= size:
            return f"{parameters / size:.1f}{suffix}"
    return str(parameters or "")
