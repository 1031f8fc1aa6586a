"""Imports a safetensors checkpoint as GGUF. The work is done in a child: this module imports no numpy."""

from moorage.plugins.sources.convert.architectures import Architecture, UnsupportedError, architecture_of
from moorage.plugins.sources.convert.checkpoint import Checkpoint, is_needed
from moorage.plugins.sources.convert.jobs import (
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
