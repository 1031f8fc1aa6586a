"""The sampling fields that llama-server takes at the top level of a body, on OpenAI's routes too."""

from typing import Any

from moorage.sdk.web import Wire


class Sampling(Wire, kw_only=True):
    """The fields are checked when they are read as `Options`, which has their ranges."""

    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    typical_p: Any = None
    repeat_penalty: Any = None
    repeat_last_n: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    mirostat: Any = None
    mirostat_tau: Any = None
    mirostat_eta: Any = None
    dry_multiplier: Any = None
    dry_base: Any = None
    dry_allowed_length: Any = None
    dry_penalty_last_n: Any = None
    dry_sequence_breakers: Any = None
    xtc_probability: Any = None
    xtc_threshold: Any = None
    seed: Any = None
