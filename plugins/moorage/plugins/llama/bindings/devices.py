"""ggml's devices, as core wants them described."""

import ctypes
import re
from collections.abc import Iterator
from itertools import count

from moorage.plugins.llama.bindings import ggml
from moorage.sdk import DeviceKind, EngineDevice

_KINDS: dict[int, DeviceKind] = {
    ggml.DeviceType.CPU: "cpu",
    ggml.DeviceType.GPU: "discrete",
    ggml.DeviceType.INTEGRATED: "integrated",
}
_FAMILIES = {"mtl": "metal"}
_SOFTWARE = re.compile(r"llvmpipe|lavapipe|swiftshader", re.IGNORECASE)
_PCI = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


class _Feature(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("value", ctypes.c_char_p))


def family_of(registry: int) -> str:
    name = ggml.registry_name(registry).decode().lower()
    return _FAMILIES.get(name, name)


def registries() -> list[int]:
    """Every registered backend. The first call starts those that are linked in, and so their drivers."""
    return [ggml.registry_at(index) for index in range(ggml.registry_count())]


def devices_in(registry: int) -> Iterator[int]:
    """Those that can hold layers, which leaves out accelerators such as BLAS."""
    for index in range(ggml.registry_device_count(registry)):
        device = ggml.registry_device(registry, index)
        if ggml.device_type(device) in _KINDS:
            yield device


def describe(device: int) -> EngineDevice:
    """Asking costs memory on a GPU, for as long as the process lives."""
    properties = ggml.DeviceProperties()
    ggml.device_properties(device, properties)
    registry = ggml.device_registry(device)
    name = (properties.description or properties.name).decode(errors="replace").strip()
    address = (properties.device_id or b"").decode(errors="replace").lower()
    kind = _KINDS[properties.type]
    family = family_of(registry)
    if _SOFTWARE.search(name):  # ggml calls these GPUs.
        kind = "software"
    elif family == "metal" and name.startswith("Apple"):  # And these discrete, though they share host RAM.
        kind = "integrated"
    return EngineDevice(
        handle=ggml.device_name(device).decode(),
        name=name,
        kind=kind,
        family=family,
        pci=address if _PCI.fullmatch(address) else None,
        total_bytes=properties.memory_total,
        free_bytes=properties.memory_free,
        features=_features(registry) if kind == "cpu" else None,
        working_set=family == "metal" and kind == "integrated",
    )


def _features(registry: int) -> tuple[str, ...] | None:
    getter = ggml.registry_function(
        registry, "ggml_backend_get_features", ctypes.POINTER(_Feature), ctypes.c_void_p
    )
    if getter is None:
        return None
    features = getter(registry)
    end = next(index for index in count() if features[index].name is None)
    return tuple(feature.name.decode().lower() for feature in features[:end] if feature.value != b"0")
