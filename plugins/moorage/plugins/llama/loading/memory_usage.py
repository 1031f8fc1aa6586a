"""Adds up memory usage by device."""

import re
from collections import Counter
from collections.abc import Iterable

from moorage.plugins.llama.bindings import ggml
from moorage.plugins.llama.loading.weights import EXPERT_TENSORS, Weights
from moorage.sdk import CPU, MIB, Binding
from moorage.sdk.gguf import Tensor

_BLOCK = re.compile(r"blk\.(\d+)\.")


class MemoryUsage:
    """Bytes by core's device id. Whatever is on no device of the binding is in host memory."""

    def __init__(self, binding: Binding) -> None:
        self._ids = {device.handle: device_id for device_id, device in binding.items()}
        self.weights = Counter[str]()
        self.kv = Counter[str]()
        self.compute = Counter[str]()
        self.estimated = False

    def id_of_name(self, name: str) -> str:
        """`name` is the engine's for a device, or for one of its buffers, such as `MTL0_Mapped`."""
        return self._ids.get(name) or self._ids.get(re.split(r"[_\[]", name)[0], CPU)

    def id_of_device(self, device: int | None) -> str:
        return self.id_of_name(ggml.device_name(device).decode()) if device else CPU

    def id_of_buffer_type(self, buffer_type: int) -> str:
        # Pinned host memory belongs to a GPU's backend, but is not on the GPU.
        in_ram = ggml.buffer_type_is_host(buffer_type)
        return CPU if in_ram else self.id_of_device(ggml.buffer_type_device(buffer_type))

    def logged(self, log: str, kind: str) -> Counter[str]:
        """The buffers of one kind, such as `compute`, from the engine's log, which rounds to 0.01 MiB.

        This is only for sizes that the engine's API does not give.
        """
        sizes = Counter[str]()
        for name, mebibytes in re.findall(rf"(\S+) (?:{kind}) buffer size = +([\d.]+) MiB", log):
            sizes[self.id_of_name(name)] += round(float(mebibytes) * MIB)
        return sizes

    def add_tensors(self, tensors: Iterable[Tensor], weights: Weights) -> None:
        """Count each tensor as weights, on the device that holds its layer."""
        for tensor in tensors:
            self.weights[self.device_of_tensor(tensor.name, weights)] += tensor.size_bytes

    def device_of_tensor(self, name: str, weights: Weights) -> str:
        block = _BLOCK.match(name)
        if block is None:
            is_input = "token_embd" in name or name.startswith(("position_embd", "token_types"))
            return CPU if is_input else self.id_of_name(weights.layer_devices[-1])
        layer = int(block[1])
        if layer >= len(weights.layer_devices):
            return CPU
        if layer < weights.split.cpu_experts and re.search(EXPERT_TENSORS, name):
            return CPU
        return self.id_of_name(weights.layer_devices[layer])
