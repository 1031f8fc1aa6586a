"""The prompts that sentence-transformers puts before an embedding model's inputs."""

import json

from msgspec import Struct

from moorage.plugins.sources.convert.checkpoint import Checkpoint
from moorage.sdk.gguf import PROMPTS_KEY

_FILE = "config_sentence_transformers.json"


class _Config(Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None


def describe_prompts(checkpoint: Checkpoint) -> dict[str, str]:
    """Metadata for the GGUF, so that the prompts go wherever the file does."""
    config = checkpoint.decode(_FILE, _Config, _Config())
    prompts = {name: text or "" for name, text in (config.prompts or {}).items()}
    if default := config.default_prompt_name:
        if default not in prompts:
            raise checkpoint.damaged(_FILE, f"it has no prompt named {default!r:.80}, which is its default")
        prompts[""] = prompts[default]
    return {PROMPTS_KEY: json.dumps(prompts)} if prompts else {}
