"""Speech to text on OpenAI's POST /v1/audio/transcriptions, with Whisper on the CPU.

    hf download openai/whisper-tiny --local-dir whisper-tiny --include "*.json" --include "*.safetensors"

    [models.whisper]
    source = "/path/to/whisper-tiny/model.safetensors"

Only the probe and the runner import torch. Long audio is cut every 30 seconds, which may split a word.
The plugin takes this route for itself, so requests to it no longer pass through to an upstream.
"""

import hashlib
import io
import json
from datetime import UTC, datetime
from pathlib import Path

from moorage import sdk

manifest = sdk.Manifest(requires=">=0.3")

SAMPLE_RATE, WINDOW_SECONDS = 16_000, 30
WORKING_BYTES = 512 * sdk.MIB  # an estimate for torch itself and one window's activations


class Transcript(sdk.Result, frozen=True, kw_only=True):
    text: str


class Transcribe(sdk.Request, frozen=True, kw_only=True, tag="transcribe"):
    audio: bytes
    language: str | None = None
    result_type = Transcript


def placement_of(weights_bytes):
    use = sdk.DeviceUse(
        id=sdk.CPU, backend="whisper", layers=1, weights_bytes=weights_bytes, compute_bytes=WORKING_BYTES
    )
    return sdk.Placement(layers=1, gpu_layers=0, context=0, devices=(use,), estimated=True)


def windows_of(audio):
    """Decodes one window at a time, so that a small compressed file cannot fill the memory."""
    import soundfile
    import soxr

    try:
        with soundfile.SoundFile(io.BytesIO(audio)) as file:
            for window in file.blocks(WINDOW_SECONDS * file.samplerate, dtype="float32", always_2d=True):
                yield soxr.resample(window.mean(axis=1), file.samplerate, SAMPLE_RATE)
    except soundfile.LibsndfileError as error:
        raise sdk.BadRequestError("The audio cannot be decoded.", "Send WAV, FLAC, Ogg or MP3.") from error


class Whisper(sdk.LoadedModel):
    request_types = (Transcribe,)

    def __init__(self, folder, threads):
        import torch
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        torch.set_num_threads(threads)
        self.processor = WhisperProcessor.from_pretrained(folder)
        self.network = WhisperForConditionalGeneration.from_pretrained(folder)

    def placement(self):
        return placement_of(self.network.get_memory_footprint())

    def serve(self, request):
        languages = getattr(self.network.generation_config, "lang_to_id", {})
        if request.language and f"<|{request.language}|>" not in languages:
            raise sdk.BadRequestError(
                "The model cannot be set to that language.", 'Give a code, such as "en".'
            )
        tokens = []
        for window in windows_of(request.audio):
            inputs = self.processor(window, sampling_rate=SAMPLE_RATE, return_tensors="pt")
            features = inputs.input_features.to(self.network.dtype)
            tokens += self.network.generate(features, language=request.language)[0].tolist()
            yield sdk.Heartbeat()
        text = self.processor.decode(tokens, skip_special_tokens=True).strip()
        yield Transcript(text=text, usage=sdk.Usage(completion_tokens=len(tokens)))


class WhisperEngine(sdk.Engine):
    def devices(self):
        return [sdk.EngineDevice(handle="cpu", name="CPU", kind="cpu")]

    def multiply(self, device, weights, inputs, weight_type):
        import torch

        return (torch.tensor(inputs) @ torch.tensor(weights).T).numpy()

    def supports(self, model):
        return model.details.format == "whisper"

    def inspect(self, model):
        return sdk.Shape(layers=1, has_kv_cache=False)

    def measure(self, model, layout, devices):
        return placement_of(model.size_bytes)

    def load(self, model, layout, devices):
        return Whisper(Path(model.files[0]).parent, layout.threads)


@sdk.hookimpl
def moorage_resolve_model(reference, allow_paths):
    weights = Path(reference)
    if not (allow_paths and weights.name == "model.safetensors"):
        return None
    try:
        stat, config = weights.stat(), json.loads(weights.with_name("config.json").read_bytes())
    except (OSError, ValueError):
        return None
    if config.get("model_type") != "whisper":
        return None
    return sdk.Model(
        name=reference,
        files=(reference,),
        digest=hashlib.sha256(f"{reference} {stat.st_size} {stat.st_mtime_ns}".encode()).hexdigest(),
        size_bytes=stat.st_size,
        modified=datetime.fromtimestamp(stat.st_mtime, UTC),
        details=sdk.ModelDetails(format="whisper", family="whisper"),
    )


@sdk.hookimpl
def moorage_find_backends():
    return [sdk.Backend(name="whisper", engine="whisper", kind="cpu", devices=(sdk.CPU,))]


@sdk.hookimpl
def moorage_load_backend(backend):
    return WhisperEngine() if backend.engine == "whisper" else None


@sdk.hookimpl
def moorage_register_routes(host):
    from starlette.datastructures import UploadFile

    from moorage.sdk.web import caller_of, json_response, while_connected

    async def transcribe(request):
        async with request.form() as form:
            file, model, language = form.get("file"), form.get("model"), form.get("language") or ""
            if not (isinstance(file, UploadFile) and isinstance(model, str) and isinstance(language, str)):
                raise sdk.BadRequestError(
                    "The form is incomplete.", "Send a `file` and the name of a `model`."
                )
            if form.get("response_format", "json") != "json":
                raise sdk.BadRequestError("That `response_format` is not supported.", 'Ask for "json".')
            work = Transcribe(model=model, audio=await file.read(), language=language or None)
        transcript = await while_connected(request.receive, host.ask(work, caller_of(request)))
        return json_response({"text": transcript.text if transcript else ""})

    def openai_error(error):
        return json_response({"error": {"message": str(error), "code": error.code}}, status=error.status)

    path = "/v1/audio/transcriptions"
    return [sdk.Route(path=path, handler=transcribe, methods=("POST",), on_error=openai_error)]
