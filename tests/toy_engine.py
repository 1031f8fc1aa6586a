"""A whole engine as a plugin: one token for each byte, and replies that follow orders in the prompt.

Its models are JSON files named `*.toy`: `{"bytes": weights, "bytes_per_token": kv, "load": fault}`.
A prompt's last message may be `count N` (N numbers), `endless`, `flood`, `crash`, `hang` or `unrenderable`;
any other is echoed.
"""

import hashlib
import json
import os
import time
from datetime import UTC, datetime
from pathlib import Path

from moorage import sdk

END = 256


class ByteTokenizer:
    vocabulary = sdk.Vocabulary(size=257, controls={"<end>": END}, ends=frozenset({END}))

    def encode(self, segments, *, add_special):
        return [byte for segment in segments for byte in segment.text.encode()]

    def decode(self, tokens):
        return bytes(token for token in tokens if token != END).decode(errors="replace")

    def piece(self, token):
        return b"<end>" if token == END else bytes([token])


class LineFormat:
    def render(self, source, reply_format):
        text = "\n".join(m.text for m in source.messages) if isinstance(source, sdk.Chat) else source.text
        if text == "unrenderable":
            time.sleep(3600)
        return sdk.Rendered(segments=(sdk.Plain(text),))


class Recital:
    def __init__(self, job, running):
        self.job, self.running, self.said = job, running, 0
        self.words = self._words(job.tokenizer.decode(job.prompt))

    def start(self):
        self.running.append(self)

    def cancel(self):
        if self in self.running:
            self.running.remove(self)

    def advance(self):
        word = next(self.words, None)
        if word is None or self.said == self.job.options.num_predict:
            usage = sdk.Usage(prompt_tokens=len(self.job.prompt), completion_tokens=self.said)
            self.cancel()
            self.job.emit(sdk.Finished(reason="length" if word else "stop", usage=usage))
        else:
            self.said += 1
            self.job.emit(sdk.Text(word))

    @staticmethod
    def _words(prompt):
        match prompt.rpartition("\n")[2].split():
            case ["count", number]:
                yield from (f"{n} " for n in range(int(number)))
            case ["endless"]:
                while True:
                    time.sleep(0.01)
                    yield "on "
            case ["flood"]:
                yield from ("x" * 65536 for _ in range(512))
            case ["crash"]:
                yield from ("one ", "two ", "three ")
                os.abort()
            case ["hang"]:
                yield "one "
                time.sleep(3600)
            case _:
                yield prompt


class ToyModel(sdk.LoadedModel):
    def __init__(self, spec, layout):
        self.spec, self.context, self.running = spec, layout.context, []
        self.tokenizer, self.generator, self.embedder = ByteTokenizer(), self, self
        self.max_tokens = 16
        self.warnings = [sdk.Warned("toy_in_doubt", text) for text in spec.get("doubts", ())]

    def placement(self):
        return placement(self.spec, self.context)

    def resize(self, context):
        self.context = context

    def tidy(self):
        chore = next(Path(self.spec["chores"]).iterdir(), None) if "chores" in self.spec else None
        return chore is not None and chore.unlink() is None

    def prepare(self, job):
        return Recital(job, self.running)

    def step(self):
        for recital in list(self.running):
            recital.advance()
        return bool(self.running)

    def embed(self, inputs):
        import numpy as np

        rows = [[len(t), t[0], t[-1], np.nan if bytes(t) == b"nan" else 1] for t in inputs]
        return np.array(rows, dtype=np.float32)


class ToyEngine(sdk.Engine):
    def devices(self):
        return [sdk.EngineDevice(handle="toy", name="toy", kind="cpu")]

    def multiply(self, device, weights, inputs, weight_type):
        return inputs @ weights.T

    def supports(self, model):
        return model.details.format == "toy"

    def inspect(self, model):
        return sdk.Shape(layers=1, trained_context=read(model).get("trained_context", 65536))

    def measure(self, model, layout, devices):
        return placement(read(model), layout.context)

    def load(self, model, layout, devices):
        spec = read(model)
        if spec.get("load") == "crash":
            os.write(2, b"toy: the weights are cursed\n")
            os.abort()
        while "gate" in spec and not Path(spec["gate"]).exists():
            time.sleep(0.01)
        return ToyModel(spec, layout)


def read(model):
    return json.loads(Path(model.files[0]).read_text())


def placement(spec, context):
    kv = spec.get("bytes_per_token", 0) * context
    use = sdk.DeviceUse(id="cpu", layers=1, weights_bytes=spec.get("bytes", 1), kv_bytes=kv)
    return sdk.Placement(layers=1, gpu_layers=0, context=context, devices=(use,))


@sdk.hookimpl
def moorage_find_backends():
    return [sdk.Backend(name="toy", engine="toy", kind="cpu", devices=("cpu",))]


@sdk.hookimpl
def moorage_load_backend(backend):
    return ToyEngine() if backend.engine == "toy" else None


@sdk.hookimpl
def moorage_load_chat_format(model):
    return LineFormat() if model.details.format == "toy" else None


@sdk.hookimpl
def moorage_resolve_model(reference, allow_paths):
    path = Path(reference)
    if not (allow_paths and path.suffix == ".toy" and path.exists()):
        return None
    return sdk.Model(
        name=path.stem,
        files=(reference,),
        digest=hashlib.sha256(path.read_bytes()).hexdigest(),
        size_bytes=path.stat().st_size,
        modified=datetime.fromtimestamp(path.stat().st_mtime, UTC),
        details=sdk.ModelDetails(format="toy", capabilities=("completion", "embedding")),
    )
