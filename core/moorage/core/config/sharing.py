"""Which of a model's settings belong to its load, which all its names share."""

from msgspec import structs

from moorage.core.types.settings import ModelSettings

_PER_NAME = {
    key: getattr(ModelSettings(), key)
    for key in (
        *("source", "aliases", "keep_alive", "preload", "overflow", "options", "template", "adapters"),
        "prompts",
        *("projector", "draft"),  # The files that these name are among a model's stamps.
    )
}
"""The settings in which the names of one load may differ, each with its default."""


def load_settings(settings: ModelSettings) -> ModelSettings:
    """Equal for all the names of one load."""
    return structs.replace(settings, **_PER_NAME)
