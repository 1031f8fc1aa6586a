"""An engine that is not llama.cpp: sentence embeddings on ONNX Runtime, on the CPU.

    [models.minilm]
    source = "/models/all-MiniLM-L6-v2/onnx/model.onnx"

The folder is a download of `Xenova/all-MiniLM-L6-v2` or the like, with `tokenizer.json` and `config.json`
above `onnx/`. The engine has one layer and no KV cache, and fakes neither.
"""

import hashlib
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from moorage import sdk

manifest = sdk.Manifest(requires=">=0.1")

_FORMAT = "onnx"
_PROVIDERS = ["CPUExecutionProvider"]
_BATCH = 32


@sdk.hookimpl
def moorage_resolve_model(reference: str, allow_paths: bool) -> sdk.Model | None:
    path = Path(reference)
    if not (allow_paths and path.suffix == ".onnx" and path.is_file()):
        return None
    status = path.stat()
    return sdk.Model(
        name=reference,
        files=(str(path.absolute()),),
        digest=hashlib.sha256(
            f"{path.absolute()} {status.st_size} {status.st_mtime_ns}".encode()
        ).hexdigest(),
        size_bytes=status.st_size,
        modified=datetime.fromtimestamp(status.st_mtime, UTC),
        details=sdk.ModelDetails(format=_FORMAT, capabilities=("embedding",)),
    )


@sdk.hookimpl
def moorage_find_backends() -> list[sdk.Backend]:
    return [sdk.Backend(name="onnx", engine="onnx", kind="cpu", devices=(sdk.CPU,))]


@sdk.hookimpl
def moorage_load_backend(backend: sdk.Backend) -> sdk.Engine | None:
    return Engine() if backend.engine == "onnx" else None


class Engine(sdk.Engine):
    def devices(self) -> list[sdk.EngineDevice]:
        return [sdk.EngineDevice(handle=_PROVIDERS[0], name="CPU", kind="cpu")]

    def multiply(
        self, device: sdk.EngineDevice, weights: sdk.Floats, inputs: sdk.Floats, weight_type: str
    ) -> sdk.Floats:
        import onnx.parser
        import onnxruntime

        graph = onnx.parser.parse_model("""
            <ir_version: 8, opset_import: ["": 17]>
            product (float[M,K] inputs, float[N,K] weights) => (float[M,N] out) {
                out = Gemm<transB=1>(inputs, weights)
            }""")
        session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=[device.handle])
        return session.run(None, {"inputs": inputs, "weights": weights})[0]

    def supports(self, model: sdk.Model) -> bool:
        return model.details.format == _FORMAT

    def inspect(self, model: sdk.Model) -> sdk.Shape:
        return sdk.Shape(layers=1, trained_context=_longest_input(model), has_kv_cache=False)

    def measure(self, model: sdk.Model, layout: sdk.Layout, devices: sdk.Binding) -> sdk.Placement:
        return _placement(model)

    def load(self, model: sdk.Model, layout: sdk.Layout, devices: sdk.Binding) -> sdk.LoadedModel:
        return Encoder(model, layout.threads)


class Encoder(sdk.LoadedModel):
    def __init__(self, model: sdk.Model, threads: int) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(model.files[0], options, providers=_PROVIDERS)
        self._model = model
        self.max_tokens = _longest_input(model)
        self.tokenizer = Tokenizer(_beside(model, "tokenizer.json"))
        self.embedder = self

    def placement(self) -> sdk.Placement:
        return _placement(self._model)

    def embed(self, inputs: Sequence[Sequence[int]]) -> sdk.Floats:
        import numpy as np

        return np.concatenate([self._pool(inputs[at : at + _BATCH]) for at in range(0, len(inputs), _BATCH)])

    def _pool(self, inputs: Sequence[Sequence[int]]) -> sdk.Floats:
        """The mean over each input's own tokens."""
        import numpy as np

        lengths = np.array([len(tokens) for tokens in inputs])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(inputs)
        feeds = {
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": np.zeros_like(ids),
        }
        states = self._session.run(
            None, {each.name: feeds[each.name] for each in self._session.get_inputs()}
        )[0]
        return states.mean(axis=1, where=mask[:, :, None])


class Tokenizer:
    def __init__(self, path: Path) -> None:
        import tokenizers

        source = tokenizers.Tokenizer.from_file(str(path))
        source.padding = source.truncation = None  # Moorage cuts an input only where it may, and says so
        self._inner = source.compile()
        self.vocabulary = sdk.Vocabulary(size=self._inner.get_vocab_size())

    def encode(self, segments: Sequence[sdk.Plain | sdk.Control], *, add_special: bool) -> list[int]:
        text = "".join(segment.text for segment in segments)
        return self._inner.encode(text, add_special_tokens=add_special, encode_special_tokens=True).ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self._inner.decode(list(tokens))

    def piece(self, token: int) -> bytes:
        return self._inner.id_to_token(token).encode()


def _placement(model: sdk.Model) -> sdk.Placement:
    """ONNX Runtime does not count its memory, so this is the file's size, and says that it is an estimate."""
    use = sdk.DeviceUse(id=sdk.CPU, layers=1, weights_bytes=model.size_bytes)
    return sdk.Placement(
        layers=1, gpu_layers=0, context=_longest_input(model), devices=(use,), estimated=True
    )


def _longest_input(model: sdk.Model) -> int:
    return json.loads(_beside(model, "config.json").read_text(encoding="utf-8"))["max_position_embeddings"]


def _beside(model: sdk.Model, name: str) -> Path:
    for folder in Path(model.files[0]).parents[:2]:
        if (folder / name).is_file():
            return folder / name
    raise sdk.BadRequestError(
        f'Model "{model.name}" has no {name}.', "Download it from the model's repository."
    )
