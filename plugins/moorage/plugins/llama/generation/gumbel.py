"""Gumbel noise that can be computed for any position and token, in any order.

Taking the highest of logit / temperature + noise draws a token with its softmax probability.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.integer[Any]]

# Large odd numbers, which spread seeds and draws apart. The rest are SplitMix64's constants.
_SEED_STRIDE, _DRAW_STRIDE = 0xD1342543DE82EF95, 0xA0761D6478BD642F
_TOKEN_STRIDE = np.array(0x9E3779B97F4A7C15, np.uint64)
_ROUNDS = np.array([(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)], np.uint64)
_MIXING = [(np.array(shift), np.array(multiplier)) for shift, multiplier in _ROUNDS]
_BELOW_ONE = 2.0**-64 * (1 - 2.0**-52)


def gumbel_noise(seed: int, draw: int, tokens: Tokens) -> NDArray[np.float64]:
    bits = tokens.astype(np.uint64)
    bits *= _TOKEN_STRIDE
    bits += np.uint64((seed * _SEED_STRIDE + draw * _DRAW_STRIDE + 1) % 2**64)
    for shift, multiplier in _MIXING:
        bits ^= bits >> shift
        bits *= multiplier
    noise: NDArray[np.float64] = -np.log(-np.log(bits * _BELOW_ONE))
    return noise
