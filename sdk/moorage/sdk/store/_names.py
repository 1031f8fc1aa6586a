"""Model names: `[HOST/][OWNER/]MODEL[:TAG]`. A name that parses is safe to use as a path and in a URL."""

import re
from typing import NamedTuple

from moorage.sdk import BadRequestError

DEFAULT_HOST = "registry.ollama.ai"
"""The host of a name that gives none."""
DEFAULT_OWNER = "library"
"""The owner of a name that gives none."""
DEFAULT_TAG = "latest"
"""The tag of a name that gives none."""
HUB_HOST = "hf.co"
"""Hugging Face's host, however a name spelt it."""

_HOST_ALIASES = {"huggingface.co": HUB_HOST, "www.huggingface.co": HUB_HOST, "ollama.com": DEFAULT_HOST}
_PART = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
_HOST = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}(?::[0-9]{1,5})?"
_NAME = re.compile(rf"(?:(?:(?:https?://)?({_HOST})/)?({_PART})/)?({_PART})(?::({_PART}))?")
_HUB_PAGE = re.compile(
    rf"(?:https?://)?(?i:hf\.co|(?:www\.)?huggingface\.co)/({_PART})/({_PART})"
    rf"(?:/|/tree/main/?|/(?:blob|resolve)/main/(?:{_PART}/)*({_PART})\.gguf)?(?:[?#].*)?"
)
"""A repository's address, or that of a GGUF in it, as copied from a browser."""


class Name(NamedTuple):
    """A model's name, with every part filled in."""

    host: str
    owner: str
    model: str
    tag: str

    @classmethod
    def parse(cls, reference: str) -> "Name | None":
        if page := _HUB_PAGE.fullmatch(reference.strip()):
            return cls(HUB_HOST, page[1], page[2], page[3] or DEFAULT_TAG)
        match = _NAME.fullmatch(reference.strip())
        if match is None:
            return None
        host, owner, model, tag = match.groups()
        return cls(canonical_host(host or DEFAULT_HOST), owner or DEFAULT_OWNER, model, tag or DEFAULT_TAG)

    @classmethod
    def require(cls, reference: str) -> "Name":
        if (name := cls.parse(reference)) is None:
            raise BadRequestError(
                f"{reference!r:.200} is not a valid model name.",
                "Use letters, digits, '.', '_' and '-', as in `coder` or `team/coder:7b`.",
            )
        return name

    @staticmethod
    def as_part(text: str) -> str:
        """The nearest thing to `text`, such as a file's name, that can be a part of a name."""
        return re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip(".-")[:128] or "model"

    def same_as(self, other: "Name") -> bool:
        return str(self).lower() == str(other).lower()

    def __str__(self) -> str:
        """The shortest spelling that has the tag."""
        if self.host != DEFAULT_HOST:
            return f"{self.host}/{self.owner}/{self.model}:{self.tag}"
        owner = "" if self.owner == DEFAULT_OWNER else f"{self.owner}/"
        return f"{owner}{self.model}:{self.tag}"


def canonical_host(host: str) -> str:
    return _HOST_ALIASES.get(host.lower(), host.lower())
