"""A loaded model: its weights, a session on them, and its generator, embedder or reranker."""

import hashlib
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import structs

from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.loading.cpu_kernels import CpuKernels, extended_to
from moorage.plugins.llama.loading.device_map import DeviceMap
from moorage.plugins.llama.loading.memory_usage import MemoryUsage
from moorage.plugins.llama.loading.session import Session, open_session, pooling_of
from moorage.plugins.llama.loading.weights import Weights
from moorage.plugins.llama.memory.placement import read_placement
from moorage.plugins.llama.settings import EngineSettings
from moorage.plugins.llama.speed.timings import Timings
from moorage.plugins.llama.tokenization.tokenizer import LlamaTokenizer
from moorage.plugins.llama.tokenization.vocabulary import listed_ends
from moorage.plugins.llama.vision.checks import projector_fault
from moorage.sdk import (
    Binding,
    Image,
    Layout,
    LoadedModel,
    Media,
    Model,
    MoorageError,
    OutOfMemoryError,
    Placement,
    Warned,
    log,
)
from moorage.sdk.backends import engine_version
from moorage.sdk.files import stamp_of

if TYPE_CHECKING:
    from moorage.plugins.llama.generation import StepCosts
    from moorage.plugins.llama.generation.prefix_files import PrefixFiles
    from moorage.plugins.llama.vision.projector import Projector
    from moorage.sdk.batcher import Batcher

_VOCABULARY_PADDING = 128
"""Models of one family pad the same vocabulary to different sizes."""
_RELEASED_SETTINGS = (
    *("prefix_cache_disk", "kv_cache_v", "load_mode", "adapters", "expert_cache", "mtp"),
    *("rope_scaling", "rope_scale", "rope_freq_base", "yarn_orig_ctx"),
)


class LlamaModel(LoadedModel):
    tokenizer: LlamaTokenizer
    session: Session
    resizes_live = True

    def __init__(
        self,
        model: Model,
        layout: Layout,
        device_map: DeviceMap,
        binding: Binding,
        timings: Timings,
        cpu_kernels: CpuKernels,
    ) -> None:
        self._model, self._binding, self._timings = model, binding, timings
        self._cpu_kernels, self._kernels = cpu_kernels, device_map.kernels
        cpu_kernels.activate(self._kernels)
        self._draft: Weights | None = None
        self._projector: Projector | None = None
        self._batcher: Batcher | None = None
        # Computed now, as a file may be replaced while the model runs.
        self._identity, self._released_identity = _identities(model, layout, device_map)
        load_mode = EngineSettings.of(model.settings).load_mode
        with ExitStack() as held:
            self._weights = held.enter_context(closing(Weights(*device_map.main, load_mode=load_mode)))
            self._adapters = self._weights.adapters.load_all(model.all_adapters)
            self.swaps_adapters = pooling_of(model, self._weights) is None
            if device_map.draft is not None:
                self._draft = held.enter_context(closing(Weights(*device_map.draft, load_mode=load_mode)))
                _check_draft(self._weights, self._draft)
            fault = projector_fault(model)
            if device_map.projector is not None:
                from moorage.plugins.llama.vision import projector as vision

                try:
                    projector = vision.Projector(device_map.projector, self._weights, layout, model.settings)
                    self._projector = held.enter_context(closing(projector))
                except OutOfMemoryError:
                    raise
                except MoorageError as error:  # For example, the projector belongs to another model.
                    fault = error
            no_vision = (
                [Warned("vision_unavailable", f"The model runs as text only. {fault}")] if fault else []
            )
            self.warnings = [*self._weights.log.quality_warnings, *no_vision]
            self.metadata = self._weights.metadata
            splitter = self.metadata.get("tokenizer.ggml.pre", "")
            self.tokenizer = LlamaTokenizer(self._weights.vocab, listed_ends(model.files[0]), splitter)
            self._open(layout)
            with ExitStack() as on_failure:
                on_failure.callback(self.session.close)
                self.session.warm_up()
                self._costs = self._step_costs()
                self.tokens_per_second = 1 / self._costs.seconds[1] if self._costs else 0
                self._create_abilities()
                on_failure.pop_all()
            self._held = held.pop_all()

    def placement(self) -> Placement:
        usage = MemoryUsage(self._binding)
        if self._projector is not None:
            self._projector.count(usage)
        return read_placement(usage, self.session, self._weights.adapters.tensors, self._kernels)

    def load_adapter(self, path: str) -> str:
        adapters = self._weights.adapters
        adapter = adapters.load(path)
        self._kernels = extended_to(adapters.tensors, self._kernels, self._cpu_kernels, self._model.settings)
        self._cpu_kernels.activate(self._kernels)
        return adapter

    def keep_adapters(self, ids: Collection[str]) -> None:
        if any(adapter not in ids for adapter, _ in self.session.adapters):
            self.session.use_adapters(())
        self._weights.adapters.keep(ids)

    def resize(self, context: int) -> None:
        before = self._layout
        if self._batcher:
            self._batcher.swap_out()
        # The old context goes first: the new one was planned to fit beside the weights, not beside both. The
        # abilities stay until they are replaced, as other threads may be preparing requests with them.
        self.session.close()
        try:
            self._start(structs.replace(before, context=context))
        except MoorageError:
            self._restart(before)
            raise

    def wanted_context(self) -> int:
        return self._batcher.wanted_context if self._batcher else 0

    def keep_context(self) -> None:
        if self._batcher:
            self._batcher.keep_context()

    def save_prefixes(self, memory: str | None, folder: str) -> None:
        if self._batcher and (memory or EngineSettings.of(self._model.settings).prefix_cache_disk):
            self._prefix_files(folder).save_from(self._batcher, memory)

    def restore_prefixes(self, memory: str | None, folder: str) -> None:
        assert self._batcher
        settings = self._model.settings
        if EngineSettings.of(settings).prefix_cache_disk and not settings.prefix_cache_ram:
            log.warning(
                "prefix_cache_disk_unused", cause="Prefixes reach it through `prefix_cache_ram`, which is 0."
            )
        self._prefix_files(folder).load_into(self._batcher, memory)

    def cached_bytes(self) -> int:
        return self._batcher.cache.host_cache.size if self._batcher else 0

    def occupancy(self) -> tuple[int, int]:
        return self._batcher.occupancy() if self._batcher else (0, 0)

    def limit_cache(self, size: int) -> None:
        if self._batcher and self._model.settings.prefix_cache:
            self._batcher.cache.host_cache.resize(size)

    def tidy(self) -> bool:
        return self._batcher is not None and self._batcher.tidy()

    def image_tokens(self, image: Image) -> int:
        tiler = self._projector and self._projector.tiler
        return tiler.least_tokens(image) if tiler else 0

    def prepare_image(self, image: Image) -> Sequence[int | Media] | None:
        tiler = self._projector and self._projector.tiler
        return tiler.tokenize(image) if tiler else None

    def close(self) -> None:
        """Free everything, for a process that outlives the model."""
        self.session.close()
        self._held.close()

    def _start(self, layout: Layout) -> None:
        self._open(layout)
        self._create_abilities()

    def _open(self, layout: Layout) -> None:
        session = open_session(self._model, self._weights, self._draft, layout)
        session.projector = self._projector
        session.use_adapters(() if self.swaps_adapters else self._adapters)
        for each in filter(None, (session, session.draft, session.head)):
            self._cpu_kernels.prepare_context(each.context)
        self.session, self._layout = session, layout

    def _step_costs(self) -> "StepCosts | None":
        """The measured step costs, or None if neither speculation nor kernel trials need them."""
        model, layout, session, settings = self._model, self._layout, self.session, self._model.settings
        if session.pooling is not None or not (settings.speculation or settings.kernel_trials):
            return None
        from moorage.plugins.llama.generation import StepCosts, time_steps

        key = (
            (model.digest, self._draft and stamp_of(self._draft.files[0])),
            (structs.replace(layout, context=0), min(session.n_outputs_max, 16)),
            [device.name for device in self._binding.values()],
            (settings.kernel_trials, settings.flash_attention, EngineSettings.of(settings)),
            self._kernels,
        )
        threads = 0 if layout.gpus else layout.threads
        return self._timings.get(key, StepCosts, partial(time_steps, session, settings), threads)

    def _create_abilities(self) -> None:
        session, settings = self.session, self._model.settings
        if session.pooling is None:
            from moorage.plugins.llama.generation import create_generator

            self.generator = self._batcher = create_generator(
                session, settings, self._costs, self._batcher, self._kernels
            )
            self.saves_prefixes, self.background_slots = True, self._batcher.decoder.traits.background_slots
        elif session.pooling == llama.LLAMA_POOLING_TYPE_RANK:
            from moorage.plugins.llama.embeddings.reranking import LlamaReranker

            self.reranker = LlamaReranker(session, self.tokenizer)
        else:
            from moorage.plugins.llama.embeddings.embedding import LlamaEmbedder

            self.embedder = LlamaEmbedder(session)

    def _prefix_files(self, folder: str) -> "PrefixFiles":
        from moorage.plugins.llama.generation.prefix_files import PrefixFiles

        settings = self._model.settings
        disk_bytes = EngineSettings.of(settings).prefix_cache_disk if settings.prefix_cache else 0
        return PrefixFiles(
            self._identity, Path(folder), disk_bytes, {self._released_identity: self._adapters}
        )

    def _restart(self, layout: Layout) -> None:
        try:
            self._start(layout)
        except MoorageError as error:
            # Another process took the memory in between. With no context, the runner can only end.
            raise SystemExit(f"The context was lost in a resize. {error}") from error


def _identities(model: Model, layout: Layout, device_map: DeviceMap) -> tuple[str, str]:
    """A hash of all that the bytes of a cached sequence depend on, but its scope; and 0.2's, for its files.

    That one was of one name, with its adapters. A missing file is left for the load to explain.
    """

    def stamps(*adapters: str) -> list[object]:
        files = filter(None, (*model.files, *adapters, *head, model.projector))
        return list(filter(None, map(stamp_of, files)))

    def hashed(*facts: object) -> str:
        return hashlib.sha256(msgspec.json.encode([engine_version(), *facts])).hexdigest()

    head = device_map.draft.files if device_map.draft and device_map.draft.split.mtp else ()
    own = structs.replace(
        EngineSettings.of(model.settings), prefix_cache_disk=0, load_mode="auto", expert_cache=0
    )
    given = structs.asdict(own) | {"adapters": model.settings.adapters}
    released = {key: given[key] for key in _RELEASED_SETTINGS}
    adapters = (adapter.path for adapter in model.all_adapters)
    return (
        hashed(stamps(), layout.kv_cache, layout.mtp, own),
        hashed(model.digest, stamps(*adapters), layout.kv_cache, layout.mtp, released),
    )


def _check_draft(target: Weights, draft: Weights) -> None:
    fewer, more = sorted((target, draft), key=lambda weights: weights.n_vocab)
    shared = range(fewer.n_vocab - _VOCABULARY_PADDING)
    surplus = range(fewer.n_vocab + _VOCABULARY_PADDING, more.n_vocab)
    text = llama.llama_vocab_get_text
    if (
        not all(text(more.vocab, token).startswith(b"[PAD") for token in surplus)
        or llama.llama_vocab_type(target.vocab) != llama.llama_vocab_type(draft.vocab)
        or any(text(target.vocab, token) != text(draft.vocab, token) for token in shared[::16])
    ):
        raise MoorageError(
            f"The draft model {Path(draft.files[0]).name} has another vocabulary than the main model.",
            "Use a smaller model of the same family, or remove `draft`.",
        )
