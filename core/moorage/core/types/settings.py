"""The tables of the config file."""

import sys
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct, ValidationError, convert

from moorage.core.errors import ConfigError
from moorage.core.types.options import Options
from moorage.core.types.units import (
    GIB,
    MIB,
    Address,
    Bytes,
    Count,
    Deadline,
    FilePath,
    Reference,
    Seconds,
    unit,
)

Policy = Literal["auto", "gpu", "cpu"]
"""Whether a model may, must or must not be on GPUs."""
Overflow = Literal["error", "truncate"]
"""What can be done with a prompt that is longer than the context."""
CacheType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"]
"""The number formats that a KV cache can have."""


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    """The base of every table, a plugin's own included: an unknown key is an error."""


_S = TypeVar("_S", bound=Settings)


class ApiKey(Settings, frozen=True, kw_only=True):
    """An API key, with what it may do."""

    key: str
    """The secret."""
    name: str = ""
    """Stands for the key in logs, metrics and `moorage ps`."""
    admin: bool = False
    """Whether it may also pull, create, remove and stop models."""
    tokens_per_day: Annotated[int, unit("count", ge=1)] | None = None
    """Prompt and reply tokens in a day, from midnight UTC."""
    requests_per_minute: Count | None = None
    """Requests to models in any 60 seconds."""
    models: tuple[str, ...] | None = None
    """The only models that it may use or see, as names or patterns."""
    priority: int = 0
    """Of its requests; lower runs sooner. Unless it is an admin's, a request can only ask for a later one."""
    scope: Literal["metrics"] | None = None
    """`metrics`: it may read `/metrics`, and nothing else."""


class ServerSettings(Settings, frozen=True, kw_only=True):
    """The config's `[server]` table."""

    listen: Address = "127.0.0.1:11434"
    """The address to listen on."""
    api_keys: tuple[str | ApiKey, ...] = ()
    """With any, every request needs one. A key given as plain text is an admin's."""
    api_keys_file: FilePath | None = None
    """More keys, one a line: `KEY`, `KEY NAME` or `KEY NAME admin`, and then any limits."""
    require_key: bool = False
    """Refuse to start unless there is a key, or a plugin that authenticates."""
    tls_certificate: FilePath | None = None
    """A PEM certificate chain. With `tls_key`, the server speaks HTTPS only."""
    tls_key: FilePath | None = None
    """The certificate's PEM private key."""
    hosts: tuple[str, ...] = ()
    """Further host names that a server on loopback answers to, as a proxy may send them."""
    trusted_proxies: tuple[str, ...] = ()
    """Addresses or networks whose `X-Forwarded-For` is believed, for the client's address in the log."""
    origins: tuple[str, ...] = ()
    """Further web origins whose pages may call the server. `*` is a wildcard."""
    pull_hosts: tuple[str, ...] = ("hf.co", "registry.ollama.ai")
    """Where an HTTP client may have the server pull from. An entry with no port allows each port."""
    pull_models: bool = True
    """Pull the models that the config names and this machine lacks, at the start and on a reload."""
    strict_requests: bool = False
    """Refuse a request that would earn a warning about its fields."""
    default_context: Count | None = None
    """The context to start with where neither the config nor the request sets one. It can still grow."""
    default_keep_alive: Seconds = 300
    """How long an idle model stays where neither the config nor a request says."""
    max_loaded_models: Count | None = None
    """The most models loaded at once. Unset, memory is the only limit."""
    max_queue: Count = 4096
    """The most requests that may wait. The next gets 503."""
    queue_timeout: Seconds = 600
    """The longest that a request may wait."""
    drain_timeout: Seconds = 30
    """How long running requests get to finish after SIGTERM."""
    stall_timeout: Deadline = 120
    """How long a model may make no progress before its process is ended."""
    spare_child: bool = True
    """Keep a process ready, so that a load starts sooner."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least level that is logged."""


class Limits(Settings, frozen=True, kw_only=True):
    """The config's `[limits]` table."""

    body: Bytes = 32 * MIB
    """The size of a request's body. Model uploads are exempt."""
    bodies: Bytes = GIB
    """The bodies of all requests under way, together."""
    nesting: Count = 64
    """How deep its JSON may nest."""
    inputs: Count = 2048
    """Texts in a request to embed or rerank."""
    images: Count = 32
    """Images in a request. A conversation with more loses its oldest."""
    stop_strings: Count = 64
    """Stop strings in a request."""
    stop_length: Count = 1024
    """Characters in a stop string."""
    slow_client: Deadline = 60
    """How long a client may take to send, or to read, before it is dropped."""


class BackendSettings(Settings, frozen=True, kw_only=True):
    """The config's `[backends]` table."""

    paths: tuple[FilePath, ...] = ()
    """Folders that hold a folder for each backend, beside those in `MOORAGE_HOME`."""
    probe_timeout: Deadline = 120 if sys.platform == "win32" else 30  # Defender scans each new library
    """How long discovery, or a backend's trial on a device, may take."""


class Prompts(Settings, frozen=True, kw_only=True):
    """What goes before a text to embed, by the request's `input_type`."""

    query: str | None = None
    """For a question. Unset, the model's own."""
    document: str | None = None
    """For a text that is to be searched. Unset, the model's own."""


class Adapter(Settings, frozen=True, kw_only=True):
    """A LoRA adapter of a model. Added in 0.3."""

    path: FilePath
    scale: Annotated[float, Meta(ge=-100, le=100)] = 1


class ModelSettings(Settings, frozen=True, kw_only=True):
    """A `[models.NAME]` table, laid over `[defaults]`. None leaves the choice to Moorage or the request."""

    source: Reference | None = None
    """A file, a stored model, or a table whose keys it inherits. Unset, the stored model of its own name."""
    aliases: tuple[str, ...] = ()
    """Other names for it. One may be a pattern, such as `claude-*`."""
    placement: Policy = "auto"
    """`gpu`: wholly on GPUs, or refuse. `auto`: the best there is, and say so. `cpu`: no GPU."""
    devices: tuple[str, ...] = ()
    """The only GPUs that it may use, by id, PCI address or the start of a UUID."""
    backend: str | None = None
    """The only backend that it may use."""
    context: Count | None = None
    """Tokens that its requests share. Set, it is pinned; unset, it grows as prompts and replies need."""
    parallel: Annotated[int, Meta(ge=1, le=64)] = 4
    """How many requests it serves at once."""
    kv_cache: CacheType = "f16"
    """The type of the KV cache. `q8_0` takes about half the memory of `f16`."""
    reserve: Bytes = GIB
    """Left free on each card, for what the engine does not count."""
    spread: bool = False
    """Split it over every card that it may use, even where fewer would hold it."""
    vision: bool = True
    """False leaves the vision projector out, and frees its memory."""
    pooling: Literal["mean", "cls", "last", "rank"] | None = None
    """Makes it embed by pooling its tokens in this way, or with `rank` rerank. Unset, the file decides."""
    prompts: Prompts = Prompts()
    """What goes before a `query` or a `document` to embed. Unset, the model's own."""
    keep_alive: Seconds | None = None
    """How long it stays when idle. Set, it is pinned; `"forever"` is never evicted."""
    preload: bool = False
    """Load it when the server starts."""
    overflow: Overflow | None = None
    """What becomes of a prompt that is too long. Unset, what each API's clients expect."""
    options: Options = Options()
    """Defaults for its requests' options, such as `temperature`."""
    template: str | None = None
    """The text of a chat template, in place of the model's own."""
    adapters: tuple[Adapter, ...] = ()
    """LoRA adapters beside the model's own, each with a `path` and a `scale`."""
    gpu_layers: Annotated[int, Meta(ge=0)] | None = None
    """The most layers to put on GPUs, counting the output layer."""
    cpu_experts: Annotated[int, Meta(ge=0)] | None = None
    """How many layers keep their experts in RAM. Unset, as few as fit."""
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    """CPU threads. Unset, the physical cores that this process may use."""
    batch: Count | None = None
    """Prompt tokens computed at once. Fewer need less memory, and take longer."""
    projector: FilePath | None = None
    """The vision projector's file, where it is not found with the model."""
    draft: Reference | None = None
    """A smaller model with the same vocabulary, which proposes tokens for this one."""
    flash_attention: bool | None = None
    """Unset, the engine uses it wherever the device can."""
    prefix_cache: bool = True
    """Reuse what earlier prompts had in common with a new one."""
    prefix_cache_ram: Bytes = 2 * GIB
    """Host RAM for cached prefixes that have left the context, or whose model is unloaded."""
    speculation: bool = True
    """Speculative decoding: draft tokens ahead, and verify them in one step. It changes no reply."""
    fast_forward: bool = True
    """Skip sampling where a grammar leaves no choice."""
    kernel_trials: bool = True
    """Time the kernels that the CPU has a choice of, and use the quicker."""

    extra: dict[str, Any] = {}
    """The keys that plugins have declared, checked and with their units resolved."""

    def plugin_settings(self, kind: type[_S]) -> _S:
        """A plugin's own keys, as the `model_settings` of its manifest."""
        return convert(
            {key: self.extra[key] for key in self.extra.keys() & kind.__struct_encode_fields__}, kind
        )


class Config(Struct, frozen=True, kw_only=True):
    """The settings in force: the file, over what the environment gave."""

    home: str
    """The folder that holds the store, installed backends and remembered verdicts."""
    path: str | None = None
    server: ServerSettings = ServerSettings()
    limits: Limits = Limits()
    backends: BackendSettings = BackendSettings()
    defaults: ModelSettings = ModelSettings()
    models: dict[str, ModelSettings] = {}
    disabled_plugins: tuple[str, ...] = ()
    required_plugins: tuple[str, ...] = ()
    plugins: dict[str, dict[str, Any]] = {}
    """Each `[plugins.NAME]` table, checked against the plugin's manifest, with its units resolved."""

    def plugin_settings(self, name: str, kind: type[_S]) -> _S:
        """The `[plugins.NAME]` table, as the type that the plugin's manifest declares."""
        try:
            return convert(self.plugins.get(name, {}), kind)
        except ValidationError as error:  # an absent table is not checked with the rest of the config
            cause = f"[plugins.{name}]: {str(error).removesuffix('.')}."
            raise ConfigError(cause, "Set it in the config file, or disable the plugin.") from error
