"""A softmax that is taken a block of keys at a time, in powers of two.

A query's state is a record of floats: its largest score, the sum of its weights and, from `VALUES`, the
weighted sum of its values. The last two are relative to the first.
"""

import math
from functools import reduce
from operator import add

from moorage.plugins.llama.kernels.codegen.ir import (
    CACHE_LINE,
    F32,
    I32,
    Value,
    Variable,
    clear_bytes,
    constant,
    fma,
    loop,
    maximum,
    minimum,
    reduce_lanes,
    select,
    subroutine,
    when,
)
from moorage.plugins.llama.kernels.codegen.keys import BLOCK
from moorage.plugins.llama.kernels.codegen.targets import Target
from moorage.plugins.llama.kernels.codegen.tiles import ROUNDER

VALUES = CACHE_LINE

_LOG2_E = math.log2(math.e)
_NO_SCORE = -1e30
_NEGLIGIBLE = -60
"""A weight under this power of two is 0, as a subnormal product is slow on some processors."""
_EXP2_TERMS = tuple(math.log(2) ** power / math.factorial(power) for power in range(6, -1, -1))


def exp2(power: Value) -> Value:
    """For powers up to 127. NaN stays NaN."""
    rounded = power + ROUNDER
    fraction = power - (rounded - ROUNDER)
    series = reduce(
        lambda total, term: fma(total, fraction, term), _EXP2_TERMS[1:], constant(power.type, _EXP2_TERMS[0])
    )
    return select(power < _NEGLIGIBLE, 0, series * ((rounded.view(I32) + 127) << 23).view(F32))


def alibi_slope(most_bias: Value, head: Value, heads: Value) -> Value:
    """The factor on a head's biases.

    Heads beyond the last power of two take the slopes between the others'.
    """
    slope = Variable(constant(F32, 1))
    with when(most_bias > 0):
        power = (heads.to(F32).view(I32) & 0x7F800000).view(F32)
        rank = head.to(F32)
        slope.set(exp2(-most_bias / power * select(rank < power, rank + 1, rank - power + 0.5)))
    return slope


def begin(state: Value, size: Value, sink: Value) -> None:
    """`sink` is null, or points at the score of a key that has no value."""
    clear_bytes(state, size)
    state.store(constant(F32, _NO_SCORE))
    with when(~sink.is_null):
        state.store(maximum(_NO_SCORE, sink.load(F32) * _LOG2_E))
        state.store((sink.load(F32) > _NO_SCORE).to(I32).to(F32), 1)


@subroutine
def weigh(
    target: Target, scores: Value, biases: Value, slope: Value, scale: Value, cap: Value, state: Value
) -> None:
    """Replace a block's scores with their weights, and write the first two floats of its state."""
    count = BLOCK // target.lanes
    factor = Variable(scale)
    with when(~cap.equals(0)):
        factor.set(cap)
        for part in loop(0, count):
            doubled = scores.load(target.floats, part) * (scale / cap * (2 * _LOG2_E))
            scores.store(1 - 2 / (exp2(minimum(-_NEGLIGIBLE, doubled)) + 1), part)  # This is tanh.
    powers = []
    for index in range(count):
        bias = biases.load(target.floats, index)
        score = fma(scores.load(target.floats, index), factor, bias * slope) * _LOG2_E
        powers.append(select(bias.equals(-math.inf), bias, score))
    largest = maximum(reduce_lanes(maximum, reduce(maximum, powers)), _NO_SCORE)
    weights = [exp2(power - largest) for power in powers]
    for index, weight in enumerate(weights):
        scores.store(weight, index)
    state.store(largest)
    state.store(reduce_lanes(add, reduce(add, weights)), 1)


@subroutine
def fold(target: Target, state: Value, block: Value, width: Value) -> None:
    """Take a block's state into a query's. A block that the query does not see changes no bit."""
    ours, theirs = state.load(F32), block.load(F32)
    largest = maximum(ours, theirs)
    kept, added = exp2(ours - largest), exp2(theirs - largest)
    state.store(largest)
    state.store(fma(block.load(F32, 1), added, state.load(F32, 1) * kept), 1)
    for index in loop(0, width // target.lanes):
        old, new = ((each + VALUES).load(target.floats, index) for each in (state, block))
        (state + VALUES).store(fma(new, added, old * kept), index)


def finish(target: Target, state: Value, result: Value, width: Value) -> None:
    total = state.load(F32, 1)
    inverse = select(total.equals(0), 0, 1 / total)
    for index in loop(0, width // target.lanes):
        result.store((state + VALUES).load(target.floats, index) * inverse, index)
