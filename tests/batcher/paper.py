"""A model on paper: a decoder that keeps the KV cache's rules strictly, and a language with one right answer.

The next token depends on every token before it, so a prefix that is wrongly reused changes the reply.
"""

import zlib
from dataclasses import dataclass, field

import numpy as np

from moorage.sdk import (
    Failed,
    Finished,
    Job,
    ModelSettings,
    Options,
    PromptLogprobs,
    Text,
    Vocabulary,
    Warned,
)
from moorage.sdk.batcher import Batcher, Traits, check_invariants

END, MARKER, SIZE = 256, 257, 258
MEMORIES = ["full", "window", "recurrent"]


class ByteTokenizer:
    vocabulary = Vocabulary(size=SIZE, controls={"<end>": END, "<mark>": MARKER}, ends=frozenset({END}))

    def encode(self, segments, *, add_special):
        return list("".join(segment.text for segment in segments).encode())

    def decode(self, tokens):
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    def piece(self, token):
        return {END: b"<end>", MARKER: b"<mark>"}.get(token) or bytes([token])


@dataclass(frozen=True)
class Picture:
    digest: bytes
    tokens: int = 10

    def cells(self):
        return [1000 + self.digest[0]] * self.tokens


def checksum(history):
    return zlib.crc32(np.array(history, np.int32).tobytes())


def babble(history):
    """Letters that never repeat a pattern."""
    return ord("a") + checksum(history) % 26


def copycat(history):
    """Repeats what came 16 tokens ago, but for a slip now and then."""
    if len(history) < 16 or history[-16] > 255 or checksum(history) % 23 == 0:
        return babble(history)
    return history[-16]


def reciting(prompt, tokens):
    """Says `tokens`, then ends."""
    return lambda history: [*tokens, END][min(len(history) - len(prompt), len(tokens))]


def expected(language, prompt, count):
    history = [cell for item in prompt for cell in (item.cells() if isinstance(item, Picture) else [item])]
    for _ in range(count):
        history.append(language(history))
    return tuple(history[len(history) - count :])


@dataclass(eq=False)
class Cell:
    token: int


@dataclass
class Copy:
    tokens: list
    min_length: int
    size: int
    whole: bool


class PaperDecoder:
    def __init__(self, language=babble, *, slack=5, **traits):
        defaults = {"sequences": 4, "context": 1024, "batch": 128, "outputs": 36, "vocabulary": SIZE}
        self.traits = Traits(**defaults | traits)
        self.language = language
        self.slack = slack
        """How far behind its last decode a window can be cut back."""
        self.cells = [[] for _ in range(self.traits.sequences)]
        self.min_lengths = [0] * self.traits.sequences
        self.snapshots = {}
        """How far each sequence of the last decode can roll back. Spans of unequal length leave none."""
        self.steps = []
        """The tokens of each decode, by sequence."""

    @property
    def decoded(self):
        return sum(sum(step.values()) for step in self.steps)

    @property
    def used(self):
        return len({cell for cells in self.cells for cell in cells})

    def tokens(self, sequence):
        return [cell.token for cell in self.cells[sequence]]

    def decode(self, spans):
        step = {span.sequence: len(span.tokens) for span in spans}
        assert len(step) == len(spans) and min(step.values()) > 0
        assert sum(step.values()) <= self.traits.batch
        assert sum(span.outputs for span in spans) <= self.traits.outputs
        if self.used + sum(step.values()) > self.traits.context:
            return None
        self.steps.append(step)
        is_even = len(set(step.values())) == 1
        self.snapshots = {
            sequence: is_even * min(self.traits.rollback, step[sequence] - 1) for sequence in step
        }
        answers = []
        for span in spans:
            assert 0 <= min(span.tokens) <= max(span.tokens) < self.traits.vocabulary
            self._append(span.sequence, span.tokens)
            history = self.tokens(span.sequence)
            answers += [
                self.language(history[: len(history) - back]) for back in reversed(range(span.outputs))
            ]
        rows = np.zeros((len(answers), self.traits.vocabulary), np.float32)
        rows[range(len(answers)), answers] = 5
        return rows

    def decode_media(self, sequence, media):
        room = self.traits.context - self.used
        self._append(sequence, media.cells()[:room])
        return media.tokens <= room

    def _append(self, sequence, tokens):
        before = len(self.cells[sequence])
        self.cells[sequence] += map(Cell, tokens)
        self.min_lengths[sequence] = max(self.min_lengths[sequence], before - self.slack)

    def min_length(self, sequence):
        min_lengths = {
            "full": 0,
            "window": self.min_lengths[sequence],
            "recurrent": len(self.cells[sequence]),
        }
        return min_lengths[self.traits.memory]

    def rewind(self, sequence, length, checkpoint=None):
        assert length <= len(self.cells[sequence])
        if checkpoint:
            assert not checkpoint.whole and checkpoint.tokens == self.tokens(sequence)[:length]
            self.min_lengths[sequence] = length
        else:
            least = self.min_length(sequence) - self.snapshots.pop(sequence, 0)
            assert length >= least, "this would corrupt a real model's reply"
        del self.cells[sequence][length:]
        return True

    def fork(self, source, target, length, checkpoint=None):
        assert not self.cells[target]
        self.cells[target], self.min_lengths[target] = self.cells[source].copy(), self.min_lengths[source]
        return self.rewind(target, length, checkpoint)

    def clear(self, sequence):
        self.cells[sequence], self.min_lengths[sequence] = [], 0

    def save(self, sequence, limit):
        tokens = self.tokens(sequence)
        min_length = 0 if self.traits.memory == "full" else len(tokens)
        return Copy(tokens, min_length, 100 * len(tokens), whole=True) if 100 * len(tokens) <= limit else None

    def checkpoint(self, sequence, limit):
        tokens = self.tokens(sequence)
        return Copy(tokens, len(tokens), 1000, whole=False) if limit >= 1000 else None

    def restore(self, sequence, state):
        assert state.whole and not self.cells[sequence]
        if self.used + len(state.tokens) > self.traits.context:
            return False
        self.cells[sequence], self.min_lengths[sequence] = list(map(Cell, state.tokens)), state.min_length
        return True


class Greedy:
    complete = repeatable = False
    gumbel = None

    def __init__(self, job):
        pass

    def sample(self, logits):
        return int(logits.argmax())

    def fast_forward(self, limit):
        return []


@dataclass
class Call:
    """One job, and all that it has emitted."""

    prompt: list
    events: list = field(default_factory=list)
    generation: object = None

    @property
    def text(self):
        return "".join(event.text for event in self.events if isinstance(event, Text))

    @property
    def warnings(self):
        return [event.code for event in self.events if isinstance(event, Warned)]

    @property
    def finished(self):
        assert [isinstance(event, Finished | Failed) for event in self.events].count(True) == 1
        assert isinstance(self.events[-1], Finished), self.events[-1]
        return self.events[-1]

    @property
    def cached(self):
        return self.finished.usage.cached_tokens


class Driver:
    """Drives a batcher as a runner does, and checks its invariants after every step."""

    def __init__(self, batcher, tokenizer):
        self.batcher = batcher
        self.tokenizer = tokenizer

    def start(self, prompt, count=8, *, options=None, **job):
        call = Call(list(prompt))
        options = Options(num_predict=count, **options or {})
        job = Job(
            prompt=call.prompt, tokenizer=self.tokenizer, options=options, emit=call.events.append, **job
        )
        call.generation = self.batcher.prepare(job)
        call.generation.start()
        return call

    def step(self):
        busy = self.batcher.step()
        check_invariants(self.batcher)
        return busy

    def drain(self):
        """Return the number of steps."""
        for steps in range(1, 20_000):
            if not self.step():
                return steps
        raise AssertionError("The batcher makes no progress.")

    def run(self, prompt, count=8, **job):
        call = self.start(prompt, count, **job)
        self.drain()
        return call


class PaperDriver(Driver):
    def __init__(self, decoder=None, *, draft=None, sampler=Greedy, clock=lambda: 0.0, **settings):
        self.decoder = decoder or PaperDecoder()
        batcher = Batcher(self.decoder, sampler, ModelSettings(**settings), draft=draft, clock=clock)
        super().__init__(batcher, ByteTokenizer())

    def step(self):
        busy = super().step()
        cache = self.batcher.cache
        assert cache.free_cells() == self.decoder.traits.context - self.decoder.used
        for slot in cache.slots:
            held = self.decoder.tokens(slot.seq_id)
            assert [max(token, -1) for token in slot.tokens] == [-1 if t >= 1000 else t for t in held]
        return busy

    def is_right(self, call):
        tokens = call.finished.tokens
        return bool(tokens) and tokens == expected(self.decoder.language, call.prompt, len(tokens))

    def is_scored_right(self, call):
        (scores,) = (event.logprobs for event in call.events if isinstance(event, PromptLogprobs))
        likeliest = [self.decoder.language(call.prompt[:at]) for at in range(1, len(call.prompt))]
        return [(one.token, one.top[0].token, one.logprob > -1.1) for one in scores[1:]] == [
            (token, best, token == best) for token, best in zip(call.prompt[1:], likeliest, strict=True)
        ]


def words(seed, count):
    """Tokens that share no start with those of another seed."""
    return [seed, *np.random.default_rng(seed).integers(32, 127, count - 1).tolist()]
