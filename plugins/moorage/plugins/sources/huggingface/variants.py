"""Which of a repository's GGUF files a tag means. The hub and its cache choose alike."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import NamedTuple

from moorage.sdk import NotFoundError
from moorage.sdk.gguf import Header, Shard
from moorage.sdk.store import DEFAULT_TAG, Name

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
_NOT_MODELS = re.compile(r"(?<![a-z])(mmproj|imatrix(?=\.gguf)|dflash|dspark|eagle3)|^mtp-", re.IGNORECASE)
_DRAFT_FOLDERS = re.compile(r"mtp|drafts?|speculative|dflash\d*|dspark|eagle3", re.IGNORECASE)
_DRAFT_ARCHITECTURES = re.compile(r"dflash\d*|dspark|eagle3|.*[-_]assistant")


class Variant(NamedTuple):
    tag: str
    """Its quantisation; or its file's name, where that alone tells it from the others."""
    stem: str
    files: tuple[str, ...]
    """Every shard, whether or not the repository has it."""

    @property
    def words(self) -> frozenset[str]:
        return frozenset(re.findall(r"[A-Z0-9]+", self.stem.upper()))

    @property
    def may_be_draft_head(self) -> bool:
        """A whole model that has its MTP head is named in the same way: only the header tells."""
        return len(self.files) == 1 and not self.words.isdisjoint({"MTP", "DRAFT", "ASSISTANT"})


def is_draft_head(header: Header) -> bool:
    names = [tensor.name for tensor in header.tensors]
    is_mtp_alone = any(".nextn." in name for name in names) and not any(n.startswith("blk.0.") for n in names)
    return is_mtp_alone or bool(_DRAFT_ARCHITECTURES.fullmatch(header.architecture))


def variants(paths: Collection[str]) -> list[Variant]:
    found: dict[tuple[str, ...], str] = {}
    for path in map(PurePosixPath, sorted(paths)):
        is_aside = _NOT_MODELS.search(path.name) or _DRAFT_FOLDERS.fullmatch(path.parent.name)
        if path.suffix.lower() == ".gguf" and not is_aside:
            shard = Shard.parse(path.name)
            names = shard.names() if shard else [path.name]
            found[tuple(str(path.with_name(name)) for name in names)] = shard.stem if shard else path.stem
    labels = {files: _quantization(files[0]) for files in found}
    uses = Counter(labels.values())
    return [
        Variant(label if label and uses[label] == 1 else Name.as_part(found[files]), found[files], files)
        for files, label in labels.items()
    ]


def choose(name: Name, choices: list[Variant]) -> Variant:
    """The variant that the tag names, by quantisation or file; for `latest`, the most usual one."""
    wanted = name.tag.upper().removesuffix(".GGUF")
    if name.tag.lower() == DEFAULT_TAG:
        return min(choices, key=lambda c: ("DRAFT" in c.words, _rank(c.files[0], _PREFERRED), len(c.stem)))
    exact = [
        choice
        for choice in choices
        if wanted in (choice.tag.upper(), choice.stem.upper(), PurePosixPath(choice.files[0]).stem.upper())
    ]
    near = [choice for choice in choices if wanted == _quantization(choice.files[0]).removeprefix("UD-")]
    within = [c for c in choices if re.search(rf"(^|[-./]){re.escape(wanted)}[.-]", c.files[0].upper())]
    if len(matches := exact or near or within) == 1:
        return matches[0]
    # Beside `m-Q8_0`, files like `m-noMTP-Q8_0` and `vocoder-m-Q8_0` are its variations and parts.
    if (
        not exact
        and len(
            plain := [
                one for one in matches if all(one is other or one.words < other.words for other in matches)
            ]
        )
        == 1
    ):
        return plain[0]
    tags = ", ".join(choice.tag for choice in matches or choices)
    fault = "has more than one" if matches else "has no"
    raise NotFoundError(f"{name.host}/{name.owner}/{name.model} {fault} {name.tag}.", f"Choose from: {tags}.")


def projector(paths: Collection[str], model: str = "") -> str | None:
    """One in the folder of `model`, or else the nearest above it, comes before any other."""
    folders = list(PurePosixPath(model).parents)

    def distance(path: str) -> int:
        return folders.index(folder) if (folder := PurePosixPath(path).parent) in folders else len(folders)

    found = [path for path in sorted(paths) if re.search(r"mmproj[^/]*\.gguf$", path, re.IGNORECASE)]
    return min(found, key=lambda path: (distance(path), _rank(path, _PREFERRED_PROJECTORS)), default=None)


def _quantization(path: str) -> str:
    found = _QUANTIZATION.findall(path.upper())
    return found[-1].replace("FP16", "F16").replace("FP32", "F32") if found else ""


def _rank(path: str, preferred: tuple[str, ...]) -> int:
    label = _quantization(path).removeprefix("UD-")
    return preferred.index(label) if label in preferred else len(preferred)
