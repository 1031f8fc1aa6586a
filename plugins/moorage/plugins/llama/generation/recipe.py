"""A request's sampling options, with every gap filled."""

from collections.abc import Mapping

from msgspec import Struct, ValidationError, convert, structs

from moorage.sdk import Options, log

LEAST_DIVISOR = 1e-6
"""Of logits. Far smaller ones overflow a float, and the draw among infinities is then arbitrary."""

_METADATA_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_last_n": "penalty_last_n",
    "repeat_penalty": "penalty_repeat",
    "mirostat": "mirostat",
    "mirostat_tau": "mirostat_tau",
    "mirostat_eta": "mirostat_eta",
}


class Recipe(Struct, frozen=True, kw_only=True):
    """The fields are those of `Options`. The defaults are Ollama's, and llama.cpp's for DRY and XTC."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.9
    min_p: float = 0.0
    typical_p: float = 1.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    seed: int = -1

    @property
    def greedy(self) -> bool:
        return self.temperature < LEAST_DIVISOR or (self.top_k == 1 and not self.mirostat)

    def under(self, options: Options) -> "Recipe":
        """This recipe, wherever `options` is silent."""
        given = {name: getattr(options, name) for name in self.__struct_fields__}
        return structs.replace(self, **{name: value for name, value in given.items() if value is not None})


def recommended(metadata: Mapping[str, str]) -> Recipe:
    """What the model's makers put under `general.sampling`. A value that is out of range is left out."""
    recipe = Recipe()
    for option, suffix in _METADATA_KEYS.items():
        key = f"general.sampling.{suffix}"
        if key in metadata:
            try:
                number = float(metadata[key])
                recipe = recipe.under(
                    convert({option: int(number) if number.is_integer() else number}, Options)
                )
            except (ValueError, ValidationError):
                log.warning("model_sampling_ignored", key=key, value=metadata[key])
    return recipe
