"""What to say about a name that does not exist."""

import difflib
from collections.abc import Collection

from moorage.core.config.document import Fault, Key, name_key
from moorage.core.config.quantities import show_value
from moorage.core.types.options import Options
from moorage.core.types.settings import BackendSettings, Limits, ModelSettings, ServerSettings

_SYNONYMS = {  # what other programs call it, where spelling alone would suggest the wrong key
    name: key
    for key, names in {
        "context": "ctx n_ctx num_ctx ctx_size",
        "gpu_layers": "ngl num_gpu n_gpu_layers",
        "kv_cache": "cache_type cache_type_k cache_type_v",
        "source": "path file model from",
        "listen": "host port bind address",
        "placement": "gpu use_gpu force_gpu",
        "num_predict": "max_tokens",
        "keep_alive": "ttl",
        "load_mode": "mlock use_mlock mmap use_mmap no_mmap",
        "projector": "mmproj",
        "cpu_experts": "n_cpu_moe cpu_moe",
        "adapters": "lora",
        "command": "cmd",
    }.items()
    for name in names.split()
}
_HOMES = {
    "[server]": ServerSettings,
    "[limits]": Limits,
    "[backends]": BackendSettings,
    "[defaults] or [models.NAME]": ModelSettings,
    "a model's options = { … }": Options,
}


def nearest(name: str, known: Collection[str]) -> str:
    """The known name that is most like `name`. `known` must not be empty."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    return by_lower_case[difflib.get_close_matches(name.lower()[:100], by_lower_case, n=1, cutoff=0)[0]]


def near_miss(name: str, known: Collection[str]) -> str | None:
    """The known name that `name` may be a slip for. A guess that is far off would only mislead."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    found = difflib.get_close_matches(name.lower()[:100], by_lower_case, n=1, cutoff=0.7)
    return by_lower_case[found[0]] if found else None


def unknown_key(key: Key, value: object, known: Collection[str]) -> Fault:
    table, name = key[:-1], str(key[-1])
    place = f"in [{name_key(table)}]" if table else "at the top of the file"
    return Fault(key, f"unknown key {show_value(name)} {place}.", _remedy(table, name, value, known))


def _remedy(table: Key, name: str, value: object, known: Collection[str]) -> str:
    if name == "include":
        return "It belongs at the top of the file, before any table."
    if not known:
        return "That table takes no keys."
    if _SYNONYMS.get(name) in known:
        return f'Did you mean "{_SYNONYMS[name]}"?'
    homes = [home for home, kind in _HOMES.items() if name in kind.__struct_fields__ and name != "extra"]
    if homes and table[:1] != ("plugins",):
        return f"It belongs in {homes[0]}."
    near = near_miss(name, known)
    guess = f'Did you mean "{near}"?' if near else f"The keys there are: {', '.join(sorted(known))}."
    if len(table) == 2 and table[0] == "models" and isinstance(value, dict):
        dotted = name_key(("models", f"{table[1]}.{name}"))
        return f"{guess} A model name with a dot needs quotes: [{dotted}]."
    return guess
