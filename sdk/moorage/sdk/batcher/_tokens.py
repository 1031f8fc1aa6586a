"""Prompts as plain lists of integers, which are quick to compare."""

from collections.abc import Sequence

from moorage.sdk import BadRequestError, Media


def flatten(prompt: Sequence[int | Media], vocabulary: int) -> tuple[list[int], dict[int, Media]]:
    """Return the tokens, and the images by where they start; or raise `BadRequestError`.

    An image fills its share of the list with a negative number made of its whole digest. So two prompts
    agree on all of an image or none of it, and no common prefix ends inside one.
    """
    tokens: list[int] = []
    images: dict[int, Media] = {}
    for item in prompt:
        if not isinstance(item, int):
            images[len(tokens)] = item
            tokens += [-int.from_bytes(b"\x01" + item.digest)] * item.tokens
        elif 0 <= item < vocabulary:
            tokens.append(item)
        else:  # The engine would refuse the whole batch, and other jobs with it.
            raise BadRequestError(f"This model has no token {item}.", f"Use 0 to {vocabulary - 1}.")
    if not tokens or tokens[-1] < 0:
        raise BadRequestError("The prompt is empty, or ends with an image.", "End it with some text.")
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
