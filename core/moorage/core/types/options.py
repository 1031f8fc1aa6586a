"""Options that a request, the config or a stored model may set."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from moorage.core.types.units import Count

_INT32 = 2**31 - 1
_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-100, le=100)]
_Weight = Annotated[float, Meta(ge=0, le=100)]
_Token = Annotated[int, Meta(ge=0, le=_INT32)]
_Limit = Annotated[int, Meta(ge=-2, le=_INT32)]
Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]


class Options(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """None means unset. The request wins over the config, that over the model, that over the engine."""

    temperature: _Weight | None = None
    top_k: _Limit | None = None
    top_p: _Fraction | None = None
    min_p: _Fraction | None = None
    typical_p: _Fraction | None = None
    repeat_penalty: _Weight | None = None
    repeat_last_n: _Limit | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    mirostat: Literal[0, 1, 2] | None = None
    mirostat_tau: _Weight | None = None
    mirostat_eta: _Weight | None = None
    dry_multiplier: _Weight | None = None
    dry_base: _Weight | None = None
    dry_allowed_length: _Token | None = None
    dry_penalty_last_n: _Limit | None = None
    dry_sequence_breakers: Annotated[tuple[str, ...], Meta(max_length=32)] | None = None
    xtc_probability: _Fraction | None = None
    xtc_threshold: _Fraction | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    """-1 draws a new seed."""
    logit_bias: dict[_Token, _Penalty] | None = None
    stop: tuple[str, ...] | None = None
    num_predict: _Limit | None = None
    """The most tokens to generate. Negative: until the model stops, or the context ends."""
    think: bool | Effort | None = None
    """Whether to think, or how hard, in a chat that does not say."""

    # These shape a load, and yield to the config.
    num_ctx: Count | None = None
    num_gpu: _Limit | None = None
    num_thread: Annotated[int, Meta(ge=0, le=1024)] | None = None
    num_batch: Count | None = None

    def over(self, defaults: "Options") -> "Options":
        """These options, with whatever is unset taken from `defaults`."""
        given = {name: value for name, value in structs.asdict(self).items() if value is not None}
        return structs.replace(defaults, **given)
