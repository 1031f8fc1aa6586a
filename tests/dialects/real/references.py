"""What the embedder and the cross-encoder should answer, computed without the engine or the importer."""

import json
import math
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer


def _token_ids(repository, texts):
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.padding = tokenizer.truncation = None
    return [encoding.ids for encoding in tokenizer.compile().encode_batch(texts)]


def embeddings(texts):
    """all-MiniLM-L6-v2 on ONNX Runtime: the mean over tokens, not scaled."""
    import onnxruntime

    repository = "Xenova/all-MiniLM-L6-v2"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(hf_hub_download(repository, "onnx/model.onnx"), options)
    rows = []
    for tokens in _token_ids(repository, texts):
        ids = np.array([tokens])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        rows.append(session.run(None, inputs)[0][0].mean(axis=0))
    return np.array(rows)


def relevance(query, documents):
    """ms-marco-MiniLM-L6-v2 in numpy, from its own weights."""
    repository = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model = _Bert(Path(hf_hub_download(repository, "model.safetensors")))
    first, *others = _token_ids(repository, [query, *documents])
    return [model.score(first, second[1:]) for second in others]  # a pair has one [CLS]


class _Bert:
    LAYERS, HEADS = 6, 12

    def __init__(self, path):
        data = path.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        self.weights = {
            name.removeprefix("bert."): np.frombuffer(
                data, "<f4", math.prod(entry["shape"]), start + entry["data_offsets"][0]
            ).reshape(entry["shape"])
            for name, entry in json.loads(data[8:start]).items()
            if entry.get("dtype") == "F32"
        }

    def score(self, first, second):
        x = (
            self.weights["embeddings.word_embeddings.weight"][first + second]
            + self.weights["embeddings.position_embeddings.weight"][: len(first + second)]
            + self.weights["embeddings.token_type_embeddings.weight"][[0] * len(first) + [1] * len(second)]
        )
        x = self._norm(x, "embeddings.LayerNorm")
        for layer in range(self.LAYERS):
            x = self._layer(x, f"encoder.layer.{layer}")
        return self._linear(np.tanh(self._linear(x[0], "pooler.dense")), "classifier").item()

    def _layer(self, x, name):
        q, k, v = (
            self._linear(x, f"{name}.attention.self.{part}").reshape(len(x), self.HEADS, -1).swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        scores = q @ k.swapaxes(1, 2) / math.sqrt(q.shape[-1])
        attention = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = (attention / attention.sum(axis=-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
        x = self._norm(
            x + self._linear(mixed, f"{name}.attention.output.dense"), f"{name}.attention.output.LayerNorm"
        )
        wide = self._linear(x, f"{name}.intermediate.dense")
        wide *= (1 + np.vectorize(math.erf, otypes="f")(wide / math.sqrt(2))) / 2
        return self._norm(x + self._linear(wide, f"{name}.output.dense"), f"{name}.output.LayerNorm")

    def _linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def _norm(self, x, name):
        scaled = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-12)
        return scaled * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]
