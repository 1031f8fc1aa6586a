"""A request's sampling parameters, with a default for each one that it leaves out."""

from collections.abc import Mapping

from msgspec import Struct, ValidationError, convert, structs

from moorage.sdk import Options, log

LEAST_DIVISOR = 1e-6
"""The smallest divisor of logits. A far smaller one overflows a float, which makes the draw arbitrary."""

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


class SamplingParams(Struct, frozen=True, kw_only=True):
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

    def overridden_by(self, options: Options) -> "SamplingParams":
        """These parameters, with each one replaced that `options` sets."""
        given = {name: getattr(options, name) for name in self.__struct_fields__}
        return structs.replace(self, **{name: value for name, value in given.items() if value is not None})


def model_defaults(metadata: Mapping[str, str]) -> SamplingParams:
    """The parameters under `general.sampling` in the GGUF. A value that is out of range is left out."""
    params = SamplingParams()
    for option, suffix in _METADATA_KEYS.items():
        key = f"general.sampling.{suffix}"
        if key in metadata:
            try:
                number = float(metadata[key])
                params = params.overridden_by(
                    convert({option: int(number) if number.is_integer() else number}, Options)
                )
            except (ValueError, ValidationError):
                log.warning("model_sampling_ignored", key=key, value=metadata[key])
    return params
