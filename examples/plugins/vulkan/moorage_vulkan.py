"""A device provider: it lists Vulkan devices, and names the backends that may drive them.

Without it, Moorage learns of a Vulkan GPU only from a backend that already works. With it, `doctor` shows
the GPU before there is a backend, and says how to get one. The provider proves nothing: core does that.
"""

import ctypes
import os
import sys
from collections.abc import Sequence
from ctypes import Structure, byref, c_char, c_char_p, c_uint32, c_uint64, c_void_p

from moorage.sdk import Backend, Config, Device, DeviceKind, Discovery, Problem, hookimpl
from moorage.sdk.backends import find_backends

LOADER = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(sys.platform, "libvulkan.so.1")
VISIBLE = "GGML_VK_VISIBLE_DEVICES"
KINDS: dict[int, DeviceKind] = {1: "integrated", 4: "software"}
VERSION_1_2 = 1 << 22 | 2 << 12
NO_DRIVER = -9
DEVICE_LOCAL = 1


@hookimpl
def moorage_discover_devices() -> Discovery | None:
    """Runs in a probe, so a driver that crashes or hangs here cannot harm the server."""
    try:
        vulkan = ctypes.CDLL(LOADER)
    except OSError:
        return None  # absent hardware is not a problem
    instance = c_void_p()
    application = Application(tag=0, version=VERSION_1_2)
    request = InstanceRequest(tag=1, application=ctypes.addressof(application))
    if error := vulkan.vkCreateInstance(byref(request), None, byref(instance)):
        message = f"Vulkan could not start: error {error}."
        problem = Problem(code="driver_unusable", message=message, remedy="Reinstall the GPU's driver.")
        return None if error == NO_DRIVER else Discovery(problems=(problem,))

    handles, count = (c_void_p * 64)(), c_uint32(64)
    if vulkan.vkEnumeratePhysicalDevices(instance, byref(count), handles) < 0:
        return None  # a driver is installed, but none of its hardware
    allowed = os.environ.get(VISIBLE)
    shown = [i for i in range(count.value) if allowed is None or str(i) in allowed.replace(",", " ").split()]
    return Discovery(devices=tuple(describe(vulkan, c_void_p(handles[i]), i) for i in shown))


@hookimpl
def moorage_find_backends(config: Config, devices: Sequence[Device]) -> Sequence[Backend] | None:
    mine = [device for device in devices if device.id.startswith("vulkan:")]
    return find_backends(config, "vulkan", mine) if mine else None


def describe(vulkan: ctypes.CDLL, handle: c_void_p, index: int) -> Device:
    extensions = extensions_of(vulkan, handle)
    bus, budget = BusAddress(tag=1000212000), Budget(tag=1000237000)
    has_bus, has_budget = b"VK_EXT_pci_bus_info" in extensions, b"VK_EXT_memory_budget" in extensions
    properties = Properties(tag=1000059001, next=ctypes.addressof(bus) if has_bus else None)
    memory = Memory(tag=1000059006, next=ctypes.addressof(budget) if has_budget else None)
    vulkan.vkGetPhysicalDeviceProperties2(handle, byref(properties))
    vulkan.vkGetPhysicalDeviceMemoryProperties2(handle, byref(memory))

    heaps = [i for i in range(memory.heap_count) if memory.heaps[i].flags & DEVICE_LOCAL]
    total = sum(memory.heaps[i].size for i in heaps)
    return Device(
        id=f"vulkan:{index}",
        name=properties.name.decode(errors="replace").strip(),
        kind=KINDS.get(properties.type, "discrete"),
        total_bytes=total,
        free_bytes=sum(max(0, budget.allowed[i] - budget.used[i]) for i in heaps) if has_budget else total,
        # By this, core matches it to the engine's device, and counts a card once if two providers see it.
        pci=f"{bus.domain:04x}:{bus.bus:02x}:{bus.slot:02x}.{bus.function:x}" if has_bus else None,
        visibility={VISIBLE: str(index)},
        setup="Run `moorage backend build vulkan`.",
    )


def extensions_of(vulkan: ctypes.CDLL, handle: c_void_p) -> set[bytes]:
    found, count = (Extension * 1024)(), c_uint32(1024)
    vulkan.vkEnumerateDeviceExtensionProperties(handle, None, byref(count), found)
    return {extension.name for extension in found[: count.value]}


# The structures of vulkan_core.h. Fields that are not needed here are only given room.


class Tagged(Structure):
    _fields_ = (("tag", c_uint32), ("next", c_void_p))


class Application(Tagged):
    _fields_ = (
        ("name", c_char_p),
        ("own_version", c_uint32),
        ("engine", c_char_p),
        ("engine_version", c_uint32),
        ("version", c_uint32),
    )


class InstanceRequest(Tagged):
    _fields_ = (("flags", c_uint32), ("application", c_void_p), ("layers_and_extensions", c_void_p * 4))


class Properties(Tagged):
    _fields_ = (
        ("versions_and_ids", c_uint32 * 4),
        ("type", c_uint32),
        ("name", c_char * 256),
        ("limits", c_uint64 * 128),
    )


class BusAddress(Tagged):
    _fields_ = (("domain", c_uint32), ("bus", c_uint32), ("slot", c_uint32), ("function", c_uint32))


class Heap(Structure):
    _fields_ = (("size", c_uint64), ("flags", c_uint32))


class Memory(Tagged):
    _fields_ = (("types", c_uint32 * 65), ("heap_count", c_uint32), ("heaps", Heap * 16))


class Budget(Tagged):
    _fields_ = (("allowed", c_uint64 * 16), ("used", c_uint64 * 16))


class Extension(Structure):
    _fields_ = (("name", c_char * 256), ("version", c_uint32))
