"""Puts before each text the prompt that an embedding model was trained to see there."""

from msgspec import structs

from moorage.core.errors import BadRequestError
from moorage.core.types.events import Warned
from moorage.core.types.models import Model
from moorage.core.types.requests import EmbedRequest

_SYNONYMS = {
    "query": ("query", "search_query"),
    "document": ("document", "passage", "corpus", "search_document"),
}
"""Clients and models' makers have several names for the two sides of a search."""


def with_prompt(request: EmbedRequest, model: Model) -> EmbedRequest:
    """The config's prompt wins over the model's own. A side of a search that has none gets none."""
    own, kind = model.details.prompts, request.input_type
    if side := next((side for side, names in _SYNONYMS.items() if kind in names), None):
        candidates = (getattr(model.settings.prompts, side), *map(own.get, (kind, *_SYNONYMS[side])), "")
        prompt = next(each for each in candidates if each is not None)
    elif kind and kind not in own and _has_prompts(model):
        kinds = ", ".join(f'"{each}"' for each in dict.fromkeys([*_SYNONYMS, *own]) if each)
        cause = f'Model "{model.name}" has no prompt for the input type "{kind:.80}".'
        raise BadRequestError(cause, f"Choose from {kinds}.", field="input_type")
    else:
        prompt = own.get(kind, "")
    return structs.replace(request, inputs=tuple(prompt + text for text in request.inputs))


def missing_prompts(request: EmbedRequest, model: Model) -> tuple[Warned, ...]:
    if not request.input_type or _has_prompts(model):
        return ()
    message = f'input_type has no effect: model "{model.name}" has no prompts.'
    remedy = "If it was trained with some, set `prompts` in the config."
    return (Warned("option_overridden", f"{message} {remedy}"),)


def _has_prompts(model: Model) -> bool:
    return bool(model.details.prompts) or any(p is not None for p in structs.astuple(model.settings.prompts))
