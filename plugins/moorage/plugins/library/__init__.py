"""The models on this machine."""

from pathlib import Path

from moorage.sdk import Config, Model, hookimpl


@hookimpl
def moorage_resolve_model(config: Config, reference: str, allow_paths: bool) -> Model | None:
    from moorage.sdk.gguf import describe, shards_of

    path = Path(reference).expanduser().absolute()
    if allow_paths and (reference.lower().endswith(".gguf") or path.is_file()):
        return describe(reference, shards_of(path), home=config.home)
    return None
