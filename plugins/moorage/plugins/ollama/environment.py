"""Ollama's environment variables, as config keys. Core checks the values, as it does the file's."""

from collections.abc import Callable, Mapping
from typing import Any

from moorage.sdk import DefaultSettings

_PORTS = {"http": "80", "https": "443"}
_SWITCH = {"1": True, "t": True, "true": True, "0": False, "f": False, "false": False}


def _address(text: str) -> str:
    """A host, a port, both, or a URL. As in Ollama, a scheme brings its own port."""
    scheme, _, rest = text.rpartition("://")
    place = rest.partition("/")[0]
    if place.count(":") > 1 and not place.startswith("["):  # a bare IPv6 address
        place = f"[{place}]"
    host, colon, port = place.rpartition(":")
    if not colon or place.endswith("]"):
        host, port = place or "127.0.0.1", ""
    return f"{host or '0.0.0.0'}:{port or _PORTS.get(scheme, '11434')}"


def _count(text: str) -> int | str | None:
    """0 leaves the choice to the server."""
    return (int(text) or None) if text.isdecimal() and len(text) < 20 else text


def _switch(text: str) -> bool | str:
    return _SWITCH.get(text.lower(), text)


def _origins(text: str) -> list[str]:
    return [origin.strip() for origin in text.split(",") if origin.strip()]


def _log_level(text: str) -> str | None:
    return "debug" if _switch(text) else None


VARIABLES: dict[str, tuple[str, str, Callable[[str], object]]] = {
    "OLLAMA_HOST": ("server", "listen", _address),
    "OLLAMA_ORIGINS": ("server", "origins", _origins),
    "OLLAMA_KEEP_ALIVE": ("server", "default_keep_alive", str),
    "OLLAMA_CONTEXT_LENGTH": ("server", "default_context", _count),
    "OLLAMA_MAX_LOADED_MODELS": ("server", "max_loaded_models", _count),
    "OLLAMA_MAX_QUEUE": ("server", "max_queue", _count),
    "OLLAMA_DEBUG": ("server", "log_level", _log_level),
    "OLLAMA_NUM_PARALLEL": ("defaults", "parallel", _count),
    "OLLAMA_KV_CACHE_TYPE": ("defaults", "kv_cache", str.lower),
    "OLLAMA_FLASH_ATTENTION": ("defaults", "flash_attention", _switch),
}
"""For each variable: the table and key that it sets, and how it is read. None sets nothing."""

ELSEWHERE = ("OLLAMA_MODELS", "OLLAMA_NO_CLOUD", "OLLAMA_API_KEY", "OLLAMA_EDITOR", "OLLAMA_NOHISTORY")
"""The model store reads the first, the second always holds, and the rest are for Ollama's own clients."""


def settings_from(environment: Mapping[str, str]) -> DefaultSettings:
    values: dict[str, dict[str, Any]] = {}
    for variable, (table, key, read) in VARIABLES.items():
        # Quotes survive in a Compose file or in Windows' `set`, and Ollama strips them too.
        text = environment.get(variable, "").strip().strip("\"'")
        if text and (value := read(text)) is not None:
            values[variable] = {table: {key: value}}
    return DefaultSettings(values=values, variables=(*VARIABLES, *ELSEWHERE), prefixes=("OLLAMA_",))
