"""Whether a model's projector can be used. The engine's vision library is loaded only if there is one."""

from moorage.plugins.llama.loading.device_map import generates
from moorage.sdk import Model, MoorageError


def projector_fault(model: Model) -> MoorageError | None:
    """Why a model that is meant to see cannot."""
    if not (model.projector and model.settings.vision and generates(model)):
        return None
    from moorage.plugins.llama.vision.projector import file_fault

    return file_fault(model.projector)
