"""Prompts as plain lists of integers, which are quick to compare."""

from collections.abc import Sequence

from moorage.sdk import Media


def flatten(prompt: Sequence[int | Media]) -> tuple[list[int], dict[int, Media]]:
    """Return the tokens, and the images by where they start.

    An image fills its share of the list with a negative number made of its whole digest. So two prompts
    agree on all of an image or none of it, and no common prefix ends inside one.
    """
    tokens: list[int] = []
    images: dict[int, Media] = {}
    for item in prompt:
        if isinstance(item, int):
            tokens.append(item)
        else:
            images[len(tokens)] = item
            tokens += [-int.from_bytes(b"\x01" + item.digest)] * item.tokens
    return tokens, images


def common_prefix(first: list[int], second: list[int]) -> int:
    """How many tokens the two begin with alike. Slices keep the comparing out of the interpreter."""
    length, stride, most = 0, 256, min(len(first), len(second))
    while stride:
        end = length + stride
        if end <= most and first[length:end] == second[length:end]:
            length = end
        else:
            stride //= 4
    return length
