"""What the layers of a `Model` hold."""

from pathlib import Path

import msgspec

from moorage.sdk import Model
from moorage.sdk.store._manifest import DIGEST


def blob_digest(path: Path) -> str | None:
    """Ollama's store and Hugging Face's cache both name a file by its hash, in a folder `blobs`."""
    digest = f"sha256:{path.name.removeprefix('sha256-')}"
    return digest if path.parent.name == "blobs" and DIGEST.fullmatch(digest) else None


def text_layers(model: Model) -> dict[str, bytes]:
    turns = [{"role": message.role, "content": message.text} for message in model.messages]
    parameters = msgspec.to_builtins(model.options)
    return {
        "template": (model.template or "").encode(),
        "system": model.system.encode(),
        "license": model.license.encode(),
        "params": msgspec.json.encode(parameters) if parameters else b"",
        "messages": msgspec.json.encode(turns) if turns else b"",
    }


def config_layer(model: Model) -> bytes:
    """Moorage reads these facts from the weights; other readers of the layout look for them here."""
    details = model.details
    return msgspec.json.encode(
        {
            "model_format": details.format,
            "model_family": details.family,
            "model_families": [details.family],
            "file_type": details.quantization,
        }
    )
