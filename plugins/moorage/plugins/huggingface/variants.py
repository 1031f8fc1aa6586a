"""Which of a repository's GGUF files a tag means. The hub and its cache choose alike."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import NamedTuple

from moorage.sdk import NotFoundError
from moorage.sdk.gguf import Shard
from moorage.sdk.store.names import DEFAULT_TAG, Name, as_part

_QUANTIZATION = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q[1-8](?:_[A-Z0-9]{1,3}){0,3}|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])"
)
_PREFERRED = (
    "Q4_K_M",
    "Q4_K_XL",
    "Q4_K_S",
    "Q4_0",
    "IQ4_XS",
    "MXFP4",
    "Q5_K_M",
    "Q6_K",
    "Q8_0",
    "F16",
    "BF16",
)
_PREFERRED_PROJECTORS = ("F16", "BF16", "Q8_0", "F32")
_NOT_MODELS = re.compile(r"(?<![a-z])(mmproj|imatrix(?=\.gguf))|^mtp-", re.IGNORECASE)


class Variant(NamedTuple):
    tag: str
    """Its quantisation; or its file's name, where that alone tells it from the others."""
    stem: str
    files: tuple[str, ...]
    """Every shard, whether or not the repository has it."""


def variants(paths: Collection[str]) -> list[Variant]:
    found: dict[tuple[str, ...], str] = {}
    for path in map(PurePosixPath, sorted(paths)):
        if path.suffix.lower() == ".gguf" and not _NOT_MODELS.search(path.name):
            shard = Shard.parse(path.name)
            names = shard.names() if shard else [path.name]
            found[tuple(str(path.with_name(name)) for name in names)] = shard.stem if shard else path.stem
    labels = {files: _quantization(files[0]) for files in found}
    uses = Counter(labels.values())
    return [
        Variant(label if label and uses[label] == 1 else as_part(found[files]), found[files], files)
        for files, label in labels.items()
    ]


def choose(name: Name, choices: list[Variant]) -> Variant:
    """The variant that the tag names, by quantisation or file; for `latest`, the most usual one."""
    wanted = name.tag.upper().removesuffix(".GGUF")
    if name.tag.lower() == DEFAULT_TAG:
        return min(choices, key=lambda choice: (_rank(choice.files[0], _PREFERRED), len(choice.stem)))
    exact = [
        choice
        for choice in choices
        if wanted in (choice.tag.upper(), choice.stem.upper(), PurePosixPath(choice.files[0]).stem.upper())
    ]
    near = [choice for choice in choices if wanted == _quantization(choice.files[0]).removeprefix("UD-")]
    if len(matches := exact or near) == 1:
        return matches[0]
    tags = ", ".join(choice.tag for choice in matches or choices)
    fault = "has more than one" if matches else "has no"
    raise NotFoundError(f"{name.host}/{name.owner}/{name.model} {fault} {name.tag}.", f"Choose from: {tags}.")


def projector(paths: Collection[str]) -> str | None:
    found = [path for path in sorted(paths) if re.search(r"mmproj[^/]*\.gguf$", path, re.IGNORECASE)]
    return min(found, key=lambda path: _rank(path, _PREFERRED_PROJECTORS), default=None)


def _quantization(path: str) -> str:
    found = _QUANTIZATION.findall(path.upper())
    return found[-1].replace("FP16", "F16").replace("FP32", "F32") if found else ""


def _rank(path: str, preferred: tuple[str, ...]) -> int:
    label = _quantization(path).removeprefix("UD-")
    return preferred.index(label) if label in preferred else len(preferred)
