"""llama.cpp, with one backend open."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from msgspec import structs

from moorage.plugins.llama.backends.combining import kinds_of, modules_of
from moorage.plugins.llama.bindings import devices, ggml, remote
from moorage.plugins.llama.bindings.modules import open_module
from moorage.plugins.llama.bindings.native import llama
from moorage.plugins.llama.bindings.quantize import quantize
from moorage.plugins.llama.loading.cpu_kernels import CpuKernels, choose_kernels
from moorage.plugins.llama.loading.device_map import DeviceMap, map_devices
from moorage.plugins.llama.memory.dry_runs import DryRuns
from moorage.plugins.llama.model import LlamaModel
from moorage.plugins.llama.speed.prediction import Predictor
from moorage.plugins.llama.speed.timings import Timings
from moorage.sdk import (
    Backend,
    BackendError,
    Binding,
    Engine,
    EngineDevice,
    Floats,
    Kernel,
    Layout,
    Model,
    ModelSettings,
    MoorageError,
    OutOfMemoryError,
    Placement,
    Prediction,
    Shape,
)


class LlamaEngine(Engine):
    # Between them these take the three kinds of kernel that models use: floats, plain blocks and K-quants.
    weight_types = ("f32", "f16", "q8_0", "q4_K")
    precise_weight_types = ("f32", "f16", "q8_0")

    def __init__(self, backend: Backend, home: str | None = None) -> None:
        # With nothing registered, `llama_backend_init` would load whatever lies in the working directory.
        if ggml.device_of_type(ggml.DeviceType.CPU) is None:
            raise BackendError(
                "The installed llama-cpp-python has no CPU backend linked in.",
                "Reinstall it without GGML_BACKEND_DL.",
                problem="backend_incomplete",
            )
        llama.llama_backend_init()
        kinds = {"cpu", *kinds_of(backend)}
        linked = [registry for registry in devices.registries() if devices.family_of(registry) in kinds]
        opened = [open_module(path) for path in modules_of(backend)]
        # A module takes the place of a linked-in build of its family, whose devices have the same names.
        self._registries = {devices.family_of(registry): registry for registry in (*linked, *opened)}
        self._dry_runs = DryRuns()
        self._timings = Timings(backend, home)
        self.cpu_kernels = CpuKernels()

    def devices(self) -> Sequence[EngineDevice]:
        return _Descriptions(list(self._devices.values()))

    def multiply(self, device: EngineDevice, weights: Floats, inputs: Floats, weight_type: str) -> Floats:
        from moorage.plugins.llama.bindings.multiply import multiply

        return multiply(self._find(device), weights, inputs, weight_type)

    def kernels(self, settings: ModelSettings) -> Sequence[Kernel]:
        return self.cpu_kernels.survey(settings)

    def supports(self, model: Model) -> bool:
        return model.details.format == "gguf"

    def inspect(self, model: Model) -> Shape:
        return self._dry_runs.inspect(model)

    def measure(self, model: Model, layout: Layout, devices: Binding) -> Placement:
        return self._dry_runs.measure(model, layout, self._map_devices(model, layout, devices), devices)

    def predict(self, model: Model, layout: Layout, devices: Binding, *, may_time: bool) -> Prediction | None:
        predictor = Predictor(
            self._timings, self.cpu_kernels, model.settings, layout, devices, self._find, may_time=may_time
        )
        with suppress(OutOfMemoryError):  # A full card cannot be timed.
            return self._dry_runs.predict(model, self._map_devices(model, layout, devices), predictor)
        return None

    def load(self, model: Model, layout: Layout, devices: Binding) -> LlamaModel:
        return LlamaModel(
            model, layout, self._map_devices(model, layout, devices), devices, self._timings, self.cpu_kernels
        )

    def quantize(self, source: str, target: str, quantization: str) -> bool:
        quantize(source, target, quantization)
        return True

    def share(self, devices: Sequence[EngineDevice], endpoint: str, cache: str | None, threads: int) -> None:
        if "rpc" not in self._registries:
            raise MoorageError("This backend has no RPC module.", "Run `moorage backend build rpc`.")
        remote.serve(self._registries["rpc"], list(map(self._find, devices)), endpoint, cache, threads)

    @cached_property
    def _devices(self) -> dict[str, tuple[int, str | None]]:
        """Each ggml device by its handle, with its UUID if it is remote."""
        return {ggml.device_name(device).decode(): (device, uuid) for device, uuid in self._find_all()}

    def _map_devices(self, model: Model, layout: Layout, devices: Binding) -> DeviceMap:
        return map_devices(
            model, layout, devices, self._find, choose_kernels(self.cpu_kernels, model, layout)
        )

    def _find_all(self) -> Iterator[tuple[int, str | None]]:
        for family, registry in sorted(self._registries.items(), key=lambda each: each[0] != "cpu"):
            if family == "rpc":
                yield from remote.reach_workers(registry)
            else:
                yield from ((device, None) for device in devices.devices_in(registry))

    def _find(self, device: EngineDevice) -> int:
        return self._devices[device.handle][0]


class _Descriptions(Sequence[EngineDevice]):
    """Describes a device only when it is read: that opens a context on a GPU, and aborts on a full one."""

    def __init__(self, found: Sequence[tuple[int, str | None]]) -> None:
        self._found = found

    def __len__(self) -> int:
        return len(self._found)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _Descriptions(self._found[index])
        return _describe(*self._found[index])


def _describe(device: int, remote_uuid: str | None) -> EngineDevice:
    described = devices.describe(device)
    if remote_uuid is None:
        return described
    return structs.replace(described, kind="remote", family="rpc", uuid=remote_uuid, pci=None)
