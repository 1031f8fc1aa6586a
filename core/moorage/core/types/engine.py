"""What an engine plugin provides. All of it lives in child processes, never in the server."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from msgspec import Struct

from moorage.core.errors import Failed, MoorageError
from moorage.core.types.events import Finished, Heartbeat, PromptLogprobs, Result, Text, Warned
from moorage.core.types.hardware import DeviceKind, Kernel
from moorage.core.types.models import Model
from moorage.core.types.options import Options
from moorage.core.types.placement import Layout, Placement, Prediction, Shape
from moorage.core.types.prompts import ThinkingBudget, Tokenizer
from moorage.core.types.requests import Image, Request
from moorage.core.types.settings import ModelSettings

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Float32Array: TypeAlias = NDArray[np.float32]
else:  # `help(Job)` evaluates its annotations
    Float32Array = Any

Floats: TypeAlias = "Float32Array"
"""A numpy array of float32."""

LogitsProcessor: TypeAlias = Callable[[list[int], Floats], None]
"""Is given a reply's tokens so far, and changes the logits of the next token in place."""

Adapters: TypeAlias = tuple[tuple[str, float], ...]
"""Ids that `LoadedModel.load_adapter` gave, each once and in order, with its scale. Added in 0.3."""


def combine_adapters(scaled: Iterable[tuple[str, float]]) -> Adapters:
    """Add up the scales of each id, and leave out those that come to 0. Added in 0.3."""
    scales = dict[str, float]()
    for adapter, scale in scaled:
        scales[adapter] = scales.get(adapter, 0.0) + scale
    return tuple(sorted(each for each in scales.items() if each[1]))


def adapted_scope(scope: str, adapters: Adapters) -> str:
    """The `Job.scope` of a caller's jobs that have these adapters. Added in 0.3."""
    return f"\1{adapters}\0{scope}" if adapters else scope


class EngineDevice(Struct, frozen=True, kw_only=True):
    """A device as an engine shows it. Core matches it to its own by UUID, PCI id or being the CPU."""

    handle: str
    """The engine's own name for it."""
    name: str
    kind: DeviceKind
    family: str = ""
    """Prefixes the id of a device that no provider claims: `metal` gives `metal:0`."""
    uuid: str | None = None
    pci: str | None = None
    total_bytes: int = 0
    free_bytes: int = 0
    features: tuple[str, ...] | None = None
    """The instruction sets that the build uses on it, in lower case; None where unknown."""
    working_set: bool = False
    """As in `Device`."""


Binding = Mapping[str, EngineDevice]
"""The engine's devices, by the ids that a layout uses."""


class Media(Protocol):
    """An image, made ready for one loaded model."""

    @property
    def tokens(self) -> int:
        """How much of the context it takes."""
        ...

    @property
    def digest(self) -> bytes:
        """Equal for equal images, so that a cached prefix may hold one."""
        ...


class Job(Struct, frozen=True, kw_only=True):
    """One reply to generate. Core has checked that the prompt leaves room for a token."""

    prompt: Sequence[int | Media]
    tokenizer: Tokenizer
    options: Options
    emit: Callable[[PromptLogprobs | Text | Warned | Finished | Failed], None]
    """Takes whole characters, less any stop string; then `Finished`, with the reply's tokens, or `Failed`."""
    stopped: Callable[[], bool] = lambda: False
    """Ask after each `emit`, and finish with `stop` once it is true. Added in 0.3.

    Where a reply is parsed, core looks for stop strings in the answer, and leaves them out of `options`.
    """
    grammar: str | None = None
    markers: frozenset[str] = frozenset()
    """Control tokens to spell out in the reply. Others are left out."""
    logprobs: int | None = None
    prompt_logprobs: bool = False
    """Whether to emit `PromptLogprobs` first, and the log probability of a token that ends the reply too."""
    priority: int = 0
    """Lower runs sooner. See `LoadedModel.background_slots`."""
    scope: str = ""
    """Jobs share a cached prefix only within one scope."""
    cache_prompt: bool = True
    """False: compute the whole prompt, whatever is cached."""
    adapters: Adapters = ()
    """To apply to this job alone. Jobs with other adapters have another `scope`. Added in 0.3."""
    thinking_budget: ThinkingBudget | None = None
    max_context: int = 0
    """How far the context may grow for it, where the model `resizes_live`."""
    logits_processors: Mapping[str, LogitsProcessor] = {}
    """By plugin. Call each in order before every token is sampled; a `MoorageError` fails this job alone.

    A `Generation` that does so has the attribute `processes_logits = True`. Otherwise core tells the caller.
    """


class Generation(Protocol):
    """A prepared job. Its methods are called on the decode thread."""

    def start(self) -> None: ...

    def cancel(self) -> None:
        """Free what it holds and emit nothing more. Harmless before the start or after the end."""
        ...


class Generator(Protocol):
    """The ability of a loaded model to generate text."""

    def prepare(self, job: Job) -> Generation:
        """Do the slow part, such as the grammar, off the decode thread; or raise `BadRequestError`."""
        ...

    def step(self) -> bool:
        """Advance every started job a little, on the decode thread. Return whether any is unfinished."""
        ...


class Embedder(Protocol):
    """The ability of a loaded model to make embeddings."""

    @property
    def max_tokens(self) -> int:
        """The longest input. Core passes none that is longer, and none that is empty."""
        ...

    def embed(self, inputs: Sequence[Sequence[int]]) -> Floats:
        """One pooled row for each input, not normalised. Core joins the inputs of waiting requests."""
        ...


class Reranker(Protocol):
    """The ability of a loaded model to score documents against a query."""

    @property
    def max_tokens(self) -> int: ...

    def pair(self, query: Sequence[int], document: Sequence[int]) -> list[int]:
        """Join the two, tokenized with nothing added, into the model's input. Called from any thread."""
        ...

    def score(self, pairs: Sequence[Sequence[int]]) -> Floats:
        """One score for each pair: a logit, unless the attribute `gives_probabilities` is true."""
        ...


class LoadedModel(ABC):
    """A model in memory. It sets whichever abilities it has; its process's exit frees it."""

    tokenizer: Tokenizer | None = None
    """A generator, an embedder and a reranker each need one."""
    metadata: Mapping[str, str] = MappingProxyType({})
    """The model's own scalar metadata, in which a chat format finds its template."""
    warnings: Sequence[Warned] = ()
    """What every reply must say of this load, such as that its tokenizer is in doubt."""
    generator: Generator | None = None
    embedder: Embedder | None = None
    reranker: Reranker | None = None
    request_types: Sequence[type[Request]] = ()
    """The plugin's own kinds of request that `serve` takes. Each needs a `tag` of its own."""
    resizes_live: bool = False
    """Whether `resize` may be called between any two steps, and the started jobs then go on."""
    background_slots: int = 0
    """How many jobs of `BACKGROUND_PRIORITY` it runs at once, if it pauses jobs for more urgent ones.

    It is then given an urgent job even while less urgent ones fill `parallel`. Added in 0.3.
    """
    saves_prefixes: bool = False
    """Whether `save_prefixes`, `restore_prefixes` and `limit_cache` do anything."""
    swaps_adapters: bool = False
    """Whether it applies each job's `adapters`, and no others. If not, it applies the model's to every job,
    and a name with other adapters gets a load of its own. Added in 0.3."""

    tokens_per_second: float = 0
    """Of one reply, if the load timed that. It stands in for a prediction where the plan has none."""

    @abstractmethod
    def placement(self) -> Placement:
        """Read back what is really allocated, and where."""

    def serve(self, request: Request) -> Iterator[Text | Warned | Heartbeat | Result]:
        """Answer a request of one of `request_types`. The last event is of the request's `result_type`.

        Runs on the decode thread. Requests take turns, and can be cancelled, at each `yield`, so a long one
        should yield `Heartbeat()` as it goes. An exception fails this request only.
        """
        raise NotImplementedError

    def load_adapter(self, path: str) -> str:
        """Load an adapter unless it is loaded, and give an id that changes when the file does. Added in 0.3.

        Called on the decode thread, where it `swaps_adapters`. After a failure, the model must still work.
        """
        raise NotImplementedError

    def keep_adapters(self, ids: Collection[str]) -> None:  # noqa: B027
        """Free every other adapter, which no started job uses. Called on the decode thread. Added in 0.3."""

    def resize(self, context: int) -> None:
        """Rebuild the context, keeping the weights. Called on the decode thread while no job is started.

        After an `OutOfMemoryError` the model must still work, at its old size. The abilities may be replaced.
        """
        raise MoorageError("This engine cannot resize a context.", "Set `context` in the config.")

    def wanted_context(self) -> int:
        """A larger context that the started jobs need, or 0. Asked after each step, where it `resizes_live`.

        The answer is a `resize`, or else `keep_context`. The generator may stand idle until then.
        """
        return 0

    def keep_context(self) -> None:  # noqa: B027
        """There is no memory for the context that was wanted: the started jobs must make do."""

    def save_prefixes(self, memory: str | None, folder: str) -> None:  # noqa: B027
        """Keep the cached prefixes for the model's next load. Called on the decode thread, before its end.

        `memory` is the path of an empty file in RAM, if there is room for one. `folder` is on disk, and
        is this model's alone; it may not exist yet. The file in RAM may later be cut short.
        """

    def restore_prefixes(self, memory: str | None, folder: str) -> None:  # noqa: B027
        """Take up what `save_prefixes` kept, if it suits this load. The path `memory` is valid only now."""

    def cached_bytes(self) -> int:
        """The host RAM that its cached prefixes take, outside the context. Asked after each step."""
        return 0

    def occupancy(self) -> tuple[int, int]:
        """The KV cache's cells that running jobs hold, and how many started jobs wait.

        Background jobs make way, so they count for neither. Asked between steps. Added in 0.3.
        """
        return 0, 0

    def limit_cache(self, size: int) -> None:  # noqa: B027
        """Hold those to `size` from now on, in place of `prefix_cache_ram`. Called on the decode thread."""

    def tidy(self) -> bool:
        """Do one short chore that a later request would wait for, and return whether there was any.

        Called on the decode thread, again and again, once there has been no work for a moment.
        """
        return False

    def image_tokens(self, image: Image) -> int:
        """The least context that it would take, as told without decoding it; 0 if unknown. Any thread."""
        return 0

    def prepare_image(self, image: Image) -> Media | Sequence[int | Media] | None:
        """Return None if the model cannot see; raise `BadRequestError` for a bad image. Any thread.

        An image that comes as tiles, with the tokens around them, lets other replies go on between the tiles.
        The prompt may yet be refused or found in the cache, so leave heavy work until a tile is decoded.
        """
        return None


class Engine(ABC):
    """One backend, opened in this process."""

    weight_types: Sequence[str] = ("f32",)
    """The forms of weights that `multiply` takes."""
    precise_weight_types: Sequence[str] = ("f32", "f16")
    """Those of eight bits or more. Core allows the others more error."""

    @abstractmethod
    def devices(self) -> Sequence[EngineDevice]:
        """Every device that this backend shows, the CPU included.

        Where describing a GPU takes memory on it, do that only when its item is read, and put the CPU first.
        """

    @abstractmethod
    def multiply(self, device: EngineDevice, weights: Floats, inputs: Floats, weight_type: str) -> Floats:
        """Compute `inputs @ weights.T` on `device` and nowhere else. Rows are a multiple of 256 long."""

    def kernels(self, settings: ModelSettings) -> Sequence[Kernel]:
        """Prove whichever CPU kernels it has a choice of, and say which a model with `settings` would use."""
        return ()

    @abstractmethod
    def supports(self, model: Model) -> bool:
        """Only for a model that it supports are `inspect`, `measure` and `load` called."""

    def inspect(self, model: Model) -> Shape:
        """Raise `MoorageError` for a model that is damaged, or of an unknown architecture."""
        raise NotImplementedError

    def measure(self, model: Model, layout: Layout, devices: Binding) -> Placement:
        """Count what `load` would allocate, without allocating it."""
        raise NotImplementedError

    def predict(self, model: Model, layout: Layout, devices: Binding, *, may_time: bool) -> Prediction | None:
        """How fast `layout` would run, if that can be told. Only with `may_time` may it use the devices."""
        return None

    def load(self, model: Model, layout: Layout, devices: Binding) -> LoadedModel:
        """Raise `OutOfMemoryError` if an allocation fails."""
        raise NotImplementedError

    def quantize(self, source: str, target: str, quantization: str) -> bool:
        """Write `source` again as `target`. Return False if this engine cannot."""
        return False

    def share(self, devices: Sequence[EngineDevice], endpoint: str, cache: str | None, threads: int) -> None:
        """Let other machines compute on `devices`, until the process ends. `cache` is for their weights."""
        raise MoorageError("This engine cannot share its devices.", "Use another backend.")
