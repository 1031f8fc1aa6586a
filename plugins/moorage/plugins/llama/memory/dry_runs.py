"""Counting what a load would allocate, by building the model and its context without their buffers."""

import threading
from contextlib import closing
from functools import cache

from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.loading.cpu_kernels import tensors_of
from moorage.plugins.llama.loading.device_map import DeviceMap, WeightsSpec, generates
from moorage.plugins.llama.loading.memory_usage import MemoryUsage
from moorage.plugins.llama.loading.session import open_session
from moorage.plugins.llama.loading.weights import DryVocabulary, TensorSplit, Weights
from moorage.plugins.llama.memory.placement import read_placement
from moorage.plugins.llama.settings import EngineSettings
from moorage.plugins.llama.speed.prediction import Predictor
from moorage.plugins.llama.vision.checks import projector_fault
from moorage.sdk import BadRequestError, Binding, Layout, Model, Placement, Prediction, Shape
from moorage.sdk.gguf import LongArray, read_header

_KEPT_OPEN = 4
_DRAFT_BY_DEFAULT = ("qwen35", "qwen35moe", "qwen3next")


class DryRuns:
    """Keeps its latest models open, as a plan tries many contexts on one split. They hold no buffers."""

    def __init__(self) -> None:
        self._open: dict[tuple[str, WeightsSpec], Weights] = {}
        self._lock = threading.Lock()

    def inspect(self, model: Model) -> Shape:
        with self._lock:
            weights = self._weights(model, WeightsSpec.of(model, model.files, TensorSplit()))
            _check_servable(model, weights)
            return Shape(
                layers=len(weights.layer_devices),
                trained_context=_longest_context(model, weights),
                has_experts=weights.has_experts,
                has_projector=generates(model) and model.projector is not None and not projector_fault(model),
                has_kv_cache=_has_kv_cache(weights),
                has_mtp=_has_mtp(model, weights),
            )

    def measure(self, model: Model, layout: Layout, device_map: DeviceMap, binding: Binding) -> Placement:
        usage = MemoryUsage(binding)
        with self._lock:
            weights = self._weights(model, device_map.main)
            draft = self._weights(model, device_map.draft) if device_map.draft else None
            if device_map.projector is not None:
                from moorage.plugins.llama.vision.projector import count_projector

                count_projector(usage, device_map.projector, layout, model.settings)
            paths = dict.fromkeys(adapter.path for adapter in model.all_adapters)
            adapters = [tensor for path in paths for tensor in tensors_of(path)]
            with closing(open_session(model, weights, draft, layout)) as session:
                return read_placement(usage, session, adapters, device_map.kernels)

    def predict(self, model: Model, device_map: DeviceMap, predictor: Predictor) -> Prediction | None:
        with self._lock:
            return predictor.predict(self._weights(model, device_map.main)) if generates(model) else None

    def _weights(self, model: Model, part: WeightsSpec) -> Weights:
        key = (model.digest, part)
        weights = self._open.pop(key, None)
        if weights is None:
            weights = Weights(*part, dry_vocabulary=_vocabulary_of(part.files[0], model.digest))
        self._open[key] = weights
        if len(self._open) > _KEPT_OPEN:
            self._open.pop(next(iter(self._open))).close()
        return weights


@cache
def _vocabulary_of(path: str, _digest: str) -> DryVocabulary:
    """Reading the header first also keeps a damaged file from the engine."""
    header = read_header(path)
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    size = tokens.length if isinstance(tokens, LongArray) else 0
    stated = header.number(f"{header.architecture}.vocab_size")
    # Where the model states another size, that key has a meaning of its own and must be left alone.
    return DryVocabulary(header.architecture, size if stated in (0, size) else 0)


def _longest_context(model: Model, weights: Weights) -> int:
    own = EngineSettings.of(model.settings)
    if not (own.rope_scale and generates(model)):
        return weights.trained_context
    stated = int(weights.hparam("rope.scaling.original_context_length") or 0)
    return int((own.yarn_orig_ctx or stated or weights.trained_context) * own.rope_scale)


def _has_kv_cache(weights: Weights) -> bool:
    return weights.hparam("attention.causal") != "false" and not llama.llama_model_is_recurrent(weights.model)


def _has_mtp(model: Model, weights: Weights) -> bool:
    """Some files keep the count of their MTP layers, and not the layers."""
    wanted = EngineSettings.of(model.settings).mtp
    if not (weights.architecture in _DRAFT_BY_DEFAULT if wanted is None else wanted):
        return False
    head = f"blk.{llama.llama_model_n_layer(weights.model)}.nextn.eh_proj.weight"
    drafts = model.settings.speculation and generates(model) and not model.draft
    return drafts and any(tensor.name == head for file in model.files for tensor in tensors_of(file))


def _check_servable(model: Model, weights: Weights) -> None:
    in_one_pass = llama.llama_model_has_encoder(weights.model) or llama.llama_model_is_diffusion(
        weights.model
    )
    if in_one_pass and generates(model):
        raise BadRequestError(
            f'Model "{model.name}" is a {weights.architecture}, which does not write token by token.',
            "Use a decoder-only model.",
        )
