"""Ollama's environment variables, as config keys. Core checks the values, as it does the file's."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from moorage.sdk import DefaultSettings, ModelSettings, Problem

_PORTS = {"http": "80", "https": "443"}
_SWITCH = {"1": True, "t": True, "true": True, "0": False, "f": False, "false": False}


def _address(text: str) -> str:
    """A host, a port, both, or a URL. As in Ollama, a scheme brings its own port, and a path is kept."""
    scheme, _, rest = text.rpartition("://")
    place, _, path = rest.rstrip("/").partition("/")
    if place.count(":") > 1 and not place.startswith("["):  # a bare IPv6 address
        place = f"[{place}]"
    host, colon, port = place.rpartition(":")
    if not colon or place.endswith("]"):
        host, port = place or "127.0.0.1", ""
    address = f"{host or '0.0.0.0'}:{port or _PORTS.get(scheme, '11434')}"
    return f"{scheme or 'http'}://{address}/{path}" if path or scheme == "https" else address


def _count(text: str) -> int | str | None:
    """0 leaves the choice to the server."""
    return (int(text) or None) if text.isdecimal() and len(text) < 20 else text


def _switch(text: str) -> bool | str:
    return _SWITCH.get(text.lower(), text)


def _origins(text: str) -> list[str]:
    return [origin.strip() for origin in text.split(",") if origin.strip()]


def _log_level(text: str) -> str | None:
    return "debug" if _switch(text) else None


def _reserve(text: str) -> int | str:
    """Ollama adds it to a margin of its own."""
    return ModelSettings().reserve + int(text) if text.isdecimal() and len(text) < 19 else text


def _timeout(text: str) -> str:
    return "forever" if re.fullmatch(r"0+[a-z]*", text) else text


def _backend(text: str) -> str:
    """Ollama's libraries have a version or an instruction set in their names: `cuda_v12`, `cpu_avx2`."""
    return text.lower().partition("_")[0]


VARIABLES: dict[str, tuple[str, str, Callable[[str], object]]] = {
    "OLLAMA_HOST": ("server", "listen", _address),
    "OLLAMA_ORIGINS": ("server", "origins", _origins),
    "OLLAMA_KEEP_ALIVE": ("server", "default_keep_alive", str),
    "OLLAMA_CONTEXT_LENGTH": ("server", "default_context", _count),
    "OLLAMA_MAX_LOADED_MODELS": ("server", "max_loaded_models", _count),
    "OLLAMA_MAX_QUEUE": ("server", "max_queue", _count),
    "OLLAMA_DEBUG": ("server", "log_level", _log_level),
    "OLLAMA_LOAD_TIMEOUT": ("server", "stall_timeout", _timeout),
    "OLLAMA_GPU_OVERHEAD": ("defaults", "reserve", _reserve),
    "OLLAMA_LLM_LIBRARY": ("defaults", "backend", _backend),
    "OLLAMA_SCHED_SPREAD": ("defaults", "spread", _switch),
    "OLLAMA_NUM_PARALLEL": ("defaults", "parallel", _count),
    "OLLAMA_KV_CACHE_TYPE": ("defaults", "kv_cache", str.lower),
    "OLLAMA_FLASH_ATTENTION": ("defaults", "flash_attention", _switch),
}
"""For each variable: the table and key that it sets, and how it is read. None sets nothing."""

ELSEWHERE = ("OLLAMA_MODELS", "OLLAMA_EDITOR", "OLLAMA_NOHISTORY", "OLLAMA_NO_CLOUD", "OLLAMA_API_KEY")
"""The model store and `moorage run` read the first three. The next always holds; the last is the cloud's."""

NO_EQUIVALENT = {
    "OLLAMA_AUTH": "Nothing is signed. To ask clients for a key, set `api_keys` under [server].",
    "OLLAMA_DEBUG_LOG_REQUESTS": "Prompts are never logged. A request plugin can record them.",
    "OLLAMA_GO_TEMPLATE": "To choose a model's template, set `template` in its table.",
    "OLLAMA_IGPU_ENABLE": "An integrated GPU is used where there is no other, or where `devices` names it.",
    "OLLAMA_LIBRARY_PATH": "To say where backends are, set `paths` under [backends].",
    "OLLAMA_MAX_TRANSFER_STREAMS": "To limit a pull, set `connections` under [plugins.library].",
    "OLLAMA_MAX_VRAM": "To leave memory free on each card, set `reserve` under [defaults].",
    "OLLAMA_MULTIUSER_CACHE": "The prefix cache always serves several conversations.",
    "OLLAMA_NEW_ENGINE": "llama.cpp runs every GGUF model.",
    "OLLAMA_NOPRUNE": "Ollama's store is never written, and so never pruned.",
    "OLLAMA_REMOTES": "To serve a model from another machine, set `url` in its table.",
    "OLLAMA_VULKAN": "Vulkan is used once it has a backend: run `moorage backend build vulkan`.",
}
"""Ollama's other variables, each with what holds here instead."""


def settings_from(environment: Mapping[str, str]) -> DefaultSettings:
    values: dict[str, dict[str, Any]] = {}
    for variable, (table, key, read) in VARIABLES.items():
        # Quotes survive in a Compose file or in Windows' `set`, and Ollama strips them too.
        text = environment.get(variable, "").strip().strip("\"'")
        if text and (value := read(text)) is not None:
            values[variable] = {table: {key: value}}
    problems = tuple(
        Problem(
            code="unknown_setting",
            message=f"The environment variable {variable} is set, and has no effect on Moorage.",
            remedy=instead,
            severity="notice",
        )
        for variable, instead in NO_EQUIVALENT.items()
        if variable in environment
    )
    known = (*VARIABLES, *ELSEWHERE, *NO_EQUIVALENT)
    return DefaultSettings(values=values, variables=known, prefixes=("OLLAMA_",), problems=problems)
