"""The `[plugins.llama]` table, and the keys that the engine adds to a model's table."""

from typing import Annotated, Literal

from msgspec import Meta

from moorage.sdk import Bytes, CacheType, Count, ModelSettings, Settings

LoadMode = Literal["auto", "mmap", "mlock", "mmap+mlock", "dio", "none"]


class LlamaSettings(Settings, frozen=True, kw_only=True):
    wheel_index: str = "https://abetlen.github.io/llama-cpp-python/whl"
    """Where `moorage backend install` finds the engine's prebuilt wheels."""


class EngineSettings(Settings, frozen=True, kw_only=True):
    prefix_cache_disk: Bytes = 0
    """Disk for cached prefixes, which then survive a restart. The files reveal the prompts."""
    kv_cache_v: CacheType | None = None
    """The type of the cache's values, where it is to differ from `kv_cache`, which is then the keys'."""
    load_mode: LoadMode = "auto"
    """How weights are read: `mmap`, `mlock` (never swapped), `mmap+mlock`, `dio` (direct I/O) or `none`."""
    expert_cache: Bytes = 0
    """GPU memory in which the most used of the experts that live in RAM are kept."""
    mtp: bool | None = None
    """Draft with the model's own MTP head. Unset, where it has one of a kind that Moorage knows."""
    image_min_tokens: Annotated[int, Meta(ge=1, le=65536)] | None = None
    """Scales a smaller image up to this, if the projector can. Unset, 1,024 for Qwen-VL."""
    rope_scaling: Literal["none", "linear", "yarn"] | None = None
    """How positions are stretched. Unset, as the model's file says."""
    rope_scale: Annotated[float, Meta(ge=1, le=1024)] | None = None
    """By how much. The context may then be this many times the length that the model was trained on."""
    rope_freq_base: Annotated[float, Meta(ge=1, le=1e12)] | None = None
    """RoPE's base frequency. Unset, the model's own."""
    yarn_orig_ctx: Count | None = None
    """The length that the model was trained on before any stretching. Unset, as its file says."""

    def __post_init__(self) -> None:
        if bool(self.rope_scale) != (self.rope_scaling in ("linear", "yarn")):
            raise ValueError('`rope_scale` goes with rope_scaling = "yarn" or "linear". Set both, or neither')

    @classmethod
    def of(cls, settings: ModelSettings) -> "EngineSettings":
        return settings.plugin_settings(cls)
