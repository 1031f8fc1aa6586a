"""The tables of the config file."""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct, convert

from moorage.core.types.options import Options
from moorage.core.types.units import GIB, MIB, Address, Bytes, Count, FilePath, Reference, Seconds

Policy = Literal["auto", "gpu", "cpu"]
Overflow = Literal["error", "truncate"]
CacheType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"]


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    """The base of every table, a plugin's own included: an unknown key is an error."""


_S = TypeVar("_S", bound=Settings)


class ApiKey(Settings, kw_only=True):
    key: str
    name: str = ""
    admin: bool = False


class ServerSettings(Settings, kw_only=True):
    listen: Address = "127.0.0.1:11434"
    api_keys: tuple[str | ApiKey, ...] = ()
    api_keys_file: FilePath | None = None
    tls_certificate: FilePath | None = None
    tls_key: FilePath | None = None
    hosts: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    pull_hosts: tuple[str, ...] = ("hf.co", "registry.ollama.ai")
    strict_requests: bool = False
    default_context: Count | None = None
    default_keep_alive: Seconds = 300
    max_loaded_models: Count | None = None
    max_queue: Count = 512
    queue_timeout: Seconds = 600
    drain_timeout: Seconds = 30
    stall_timeout: Seconds = 120
    spare_child: bool = True
    log_level: Literal["debug", "info", "warning", "error"] = "info"


class Limits(Settings, kw_only=True):
    body: Bytes = 32 * MIB
    nesting: Count = 64
    inputs: Count = 2048
    images: Count = 32
    stop_strings: Count = 64
    stop_length: Count = 1024
    slow_client: Seconds = 60


class BackendSettings(Settings, kw_only=True):
    paths: tuple[FilePath, ...] = ()
    probe_timeout: Seconds = 30


class ModelSettings(Settings, kw_only=True):
    """A `[models.NAME]` table, laid over `[defaults]`. None leaves the choice to Moorage or the request."""

    source: Reference | None = None
    aliases: tuple[str, ...] = ()
    placement: Policy = "auto"
    devices: tuple[str, ...] = ()
    backend: str | None = None
    context: Count | None = None
    parallel: Annotated[int, Meta(ge=1, le=64)] = 4
    kv_cache: CacheType = "f16"
    reserve: Bytes = GIB
    vision: bool = True
    keep_alive: Seconds | None = None
    preload: bool = False
    overflow: Overflow | None = None
    options: Options = Options()
    template: str | None = None
    gpu_layers: Annotated[int, Meta(ge=0)] | None = None
    cpu_experts: Annotated[int, Meta(ge=0)] | None = None
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    batch: Count | None = None
    projector: FilePath | None = None
    draft: Reference | None = None
    flash_attention: bool | None = None
    prefix_cache: bool = True
    prefix_cache_ram: Bytes = 2 * GIB
    speculation: bool = True
    fast_forward: bool = True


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
    plugins: dict[str, dict[str, Any]] = {}
    """Each `[plugins.NAME]` table, checked against the plugin's manifest, with its units resolved."""

    def plugin_settings(self, name: str, kind: type[_S]) -> _S:
        """The `[plugins.NAME]` table, as the type that the plugin's manifest declares."""
        return convert(self.plugins.get(name, {}), kind)
