"""Prompts that go through no chat template."""

import re

from moorage.sdk import BadRequestError, Completion, Control, Image, Plain, Segment, Vocabulary

_IMAGE_TAG = re.compile(r"\[img-([0-9]{1,4})\]")


def continuation(completion: Completion) -> tuple[Segment, ...]:
    """The text, with the Nth image at `[img-N]`, counting from 0. Images with no such tag come first."""
    kind = Control if completion.raw else Plain
    unplaced: dict[int, Image] = dict(enumerate(completion.images))
    segments: list[Segment] = []
    done = 0
    for tag in _IMAGE_TAG.finditer(completion.text):
        if image := unplaced.pop(int(tag[1]), None):
            segments += [kind(completion.text[done : tag.start()]), image]
            done = tag.end()
    segments = [*unplaced.values(), *segments, kind(completion.text[done:])]
    return tuple(segment for segment in segments if isinstance(segment, Image) or segment.text)


def infill(completion: Completion, vocabulary: Vocabulary) -> tuple[Segment, ...]:
    if vocabulary.infill is None:
        raise BadRequestError(
            "This model has no tokens for filling in the middle.",
            "Leave `suffix` out, or use a code model that has them.",
            field="suffix",
        )
    prefix, suffix, middle = map(Control, vocabulary.infill)
    kind = Control if completion.raw else Plain
    gap = prefix, *continuation(completion), suffix, kind(completion.suffix or ""), middle
    return *other_files(completion, vocabulary), *gap


def other_files(completion: Completion, vocabulary: Vocabulary) -> tuple[Segment, ...]:
    """As a repository whose last file has the gap, where the model has markers for that.

    The names that stand in for the repository's and that file's are llama-server's, so that answers agree.
    """
    if not completion.files:
        return ()
    if not vocabulary.file_separator:
        return tuple(Plain(f"\n\n--- snippet ---\n\n{text}") for _, text in completion.files)
    segments: list[Segment] = []
    if vocabulary.repository:
        segments += Control(vocabulary.repository), Plain("myproject\n")
    for name, text in (*completion.files, ("filename", "")):
        segments += Control(vocabulary.file_separator), Plain(f"{name}\n{text}")
    return tuple(segments)
