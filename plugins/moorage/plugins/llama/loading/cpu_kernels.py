"""Chooses the kernels for a model's work on the CPU. The `kernels` plugin offers Moorage's own."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from moorage.plugins.llama.settings import EngineSettings
from moorage.sdk import CPU, Kernel, Layout, Model, ModelSettings, Problem
from moorage.sdk.gguf import TENSOR_TYPES, Tensor, read_header, shards_of

_NOT_MULTIPLIED = re.compile(
    r"token_embd|position_embd|patch_embd|token_types|conv(1d)?\.|norm\.|\.bias$|ssm_[ad]$"
)
_WIDTH_STEP = 16

ENCODER, ROW_WISE = "F16 encoder", "row operations"
"""Work for an embedder, a reranker or a projector: products that always have many tokens, and what lies
between them."""
ENCODER_WIDTH_STEP = 128


class CpuKernels:
    """Leaves all work to the engine."""

    def __init__(
        self, why: str = "the `kernels` plugin is not running", problem: Problem | None = None
    ) -> None:
        self._why, self._problem = why, problem

    def choose(self, work: Collection[str], settings: ModelSettings) -> tuple[Kernel, ...]:
        """Whose kernel is to do each kind of work. The first time, that may take seconds."""
        return tuple(Kernel(work=each, detail=self._why, problem=self._problem) for each in work)

    def survey(self, settings: ModelSettings) -> tuple[Kernel, ...]:
        """Like `choose`, for every kind of work that has a kernel. A kernel that failed is tried again."""
        return self.choose(["all work"], settings)

    def activate(self, kernels: Sequence[Kernel]) -> None:
        """From now on, compute with those of these that are Moorage's, throughout the process."""

    def prepare_context(self, context: int) -> None:
        """Called with each new context that is to compute."""


class KernelChoice(NamedTuple):
    kernels: tuple[Kernel, ...] = ()
    repacks: bool = True
    """Whether the engine may copy weights into a layout of its own. Moorage's kernels read the file's."""


def choose_kernels(offered: CpuKernels, model: Model, layout: Layout) -> KernelChoice:
    blocks, head_widths = _dimensions(model.files[0], model.digest)
    has_layers = sum(share.layers for share in layout.gpus) <= blocks
    encoders = list(matrices_in([model.projector])) if model.projector and layout.projector == CPU else []
    decoders: list[Tensor] = []
    if has_layers or layout.cpu_experts:
        pools = {"embedding", "rerank"} & set(model.details.capabilities)
        # A generator's adapters come and go, and must not change the kernels of a reply that has none.
        for files in (model.files, *([adapter.path] for adapter in model.all_adapters if pools)):
            (encoders if pools else decoders).extend(matrices_in(files))
    if model.draft and model.settings.speculation and not layout.gpus:
        decoders += matrices_in(list(map(str, shards_of(Path(model.draft)))))
    products, repacks = _products(offered, encoders, decoders, model.settings)
    attention = _attention(offered, model, layout, head_widths) if has_layers and head_widths else ()
    row_wise = offered.choose([ROW_WISE], model.settings) if encoders else ()
    return KernelChoice((*products, *attention, *row_wise), repacks)


def extended_to(
    adapters: Iterable[Tensor], chosen: tuple[Kernel, ...], offered: CpuKernels, settings: ModelSettings
) -> tuple[Kernel, ...]:
    """With Moorage's kernels for the adapters' types too, unless one could then take over other work."""
    work = {kernel.work for kernel in chosen}
    if not chosen or ENCODER in work or any(kernel.by != "moorage" for kernel in chosen):
        return chosen
    more = offered.choose(sorted({tensor.type for tensor in adapters} - work), settings)
    return *chosen, *(kernel for kernel in more if kernel.by == "moorage")


def attention_over(cache_type: str) -> str:
    """The name of that kind of work."""
    return f"{cache_type.upper()} attention"


def matrices_in(files: Sequence[str]) -> Iterator[Tensor]:
    """The tensors of one model that are multiplied.

    With no output layer of its own, a model's embeddings serve as that.
    """
    tensors = {tensor.name: tensor for path in files for tensor in tensors_of(path)}
    for name, tensor in tensors.items():
        tied = name == "token_embd.weight" and "output.weight" not in tensors
        if (
            len(tensor.shape) > 1
            and tensor.type_id in TENSOR_TYPES
            and (tied or not _NOT_MULTIPLIED.search(name))
        ):
            yield tensor


@cache
def tensors_of(path: str) -> Sequence[Tensor]:
    """Remembered, as a plan asks again for each layout that it tries."""
    return read_header(path).tensors


def _products(
    offered: CpuKernels, encoders: Sequence[Tensor], decoders: Sequence[Tensor], settings: ModelSettings
) -> KernelChoice:
    """Choose the matmul kernels. The engine repacks all types or none, so the main type decides for all."""
    sizes, odd = Counter[str](), dict[str, Kernel]()
    # A kernel serves the whole process, and the encoder's would slow a reply's single tokens.
    shared = any(TENSOR_TYPES[matrix.type_id].name == "F16" for matrix in decoders)
    for matrix in (*encoders, *decoders):
        name = TENSOR_TYPES[matrix.type_id].name
        if name == "F16" and not shared and matrix.shape[0] % ENCODER_WIDTH_STEP == 0:
            name = ENCODER
        if matrix.shape[0] % _WIDTH_STEP:
            odd[name] = Kernel(
                work=f"some {name}", detail=f"the rows' length is not a multiple of {_WIDTH_STEP}"
            )
        else:
            sizes[name] += math.prod(matrix.shape)
    kernels = offered.choose([name for name, _ in sizes.most_common()], settings)
    if repacks := not kernels or kernels[0].by == "engine":
        kernels = tuple(
            each
            if each.by == "engine"
            else Kernel(work=each.work, detail=f"it has the main type, {kernels[0].work}")
            for each in kernels
        )
    return KernelChoice((*kernels, *odd.values()), repacks)


def _attention(
    offered: CpuKernels, model: Model, layout: Layout, widths: Sequence[int]
) -> tuple[Kernel, ...]:
    work = attention_over(layout.kv_cache)
    if model.settings.flash_attention is False:
        return (Kernel(work=work, detail="flash_attention = false"),)
    if EngineSettings.of(model.settings).kv_cache_v not in (None, layout.kv_cache):
        return (Kernel(work=work, detail="its keys and values have different types"),)
    if any(width % _WIDTH_STEP for width in widths):
        return (Kernel(work=work, detail=f"the heads' width is not a multiple of {_WIDTH_STEP}"),)
    return offered.choose([work], model.settings)


@cache
def _dimensions(path: str, _digest: str) -> tuple[int, tuple[int, ...]]:
    """The number of blocks, and the widths of a head's keys and values, if the model has attention."""
    header = read_header(path)

    def number(key: str) -> int:
        return header.number(f"{header.architecture}.{key}")

    heads = header.metadata.get(f"{header.architecture}.attention.head_count")  # It may be a list, by layer.
    usual = number("embedding_length") // heads if heads and isinstance(heads, int) else 0
    widths = (number(f"attention.{part}_length") or usual for part in (("key", "value") if heads else ()))
    return number("block_count") - number("nextn_predict_layers"), tuple(widths)
