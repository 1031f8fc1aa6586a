"""Imports a safetensors checkpoint as GGUF. The work is done in a child: this module imports no numpy."""

from moorage.sdk.convert.architectures import Architecture, UnsupportedError, architecture_of
from moorage.sdk.convert.checkpoint import Checkpoint, is_needed
from moorage.sdk.convert.jobs import (
    VERSION,
    check_quantization,
    import_checkpoint,
    outline_checkpoint,
    quantize,
    room_for,
)

__all__ = [
    "VERSION",
    "Architecture",
    "Checkpoint",
    "UnsupportedError",
    "architecture_of",
    "check_quantization",
    "import_checkpoint",
    "is_needed",
    "outline_checkpoint",
    "quantize",
    "room_for",
]
