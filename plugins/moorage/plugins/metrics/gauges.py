"""Gauges, read from the server's status at each scrape. No scrape starts a probe."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TypeVar

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moorage.sdk import BACKGROUND_PRIORITY, Host, Placement, Status

_Labels = TypeVar("_Labels", bound=tuple[str, ...])


class Gauges(Collector):
    def __init__(self, host: Host) -> None:
        self._host = host

    def collect(self) -> Iterator[Metric]:
        status = self._host.status()
        placements = {model.name: model.placement for model in status.models}
        holders = {model.name: model.placement for model in status.models if not model.shared_with}
        running = sum(request.running for request in status.requests)
        yield _gauge("requests_running", "Requests that have their model and a slot.", {(): running})
        yield _gauge("queue_depth", "Requests that wait for either.", {(): len(status.requests) - running})
        yield _gauge(
            "problems",
            "Present problems, as /health lists them.",
            Counter((problem.code, problem.severity) for problem in status.problems),
            "code",
            "severity",
        )
        meaning = "Lines that the log could not take."
        yield CounterMetricFamily("moorage_log_lines_dropped", meaning, status.log_lines_dropped)
        sizes = {(device.id,): device.total_bytes for device in status.devices}
        yield _gauge("device_total_bytes", "A device's memory.", sizes, "device")
        usable = {(device.id,): device.usable for device in status.devices}
        yield _gauge("device_usable", "1 if a backend has computed a right answer on it.", usable, "device")
        yield _gauge(
            "model_memory_bytes",
            "Memory that a model holds, as read back from the engine.",
            {
                (name, use.id, part): size
                for name, placement in holders.items()
                for use in placement.devices
                for part, size in (
                    ("weights", use.weights_bytes),
                    ("kv", use.kv_bytes),
                    ("compute", use.compute_bytes),
                    ("other", use.other_bytes),
                )
                if (part == "other") == any(each.other_bytes for each in placement.devices)
            },
            "model",
            "device",
            "part",
        )
        contexts = {(name,): each.context for name, each in placements.items() if each.context}
        yield _gauge("model_context_tokens", "A loaded model's context.", contexts, "model")
        partial = {
            (name,): _is_partly_on_cpu(placement)
            for name, placement in placements.items()
            if not placement.unmeasured
        }
        yield _gauge("model_not_wholly_on_gpus", "1 if a layer or an expert is on the CPU.", partial, "model")
        held = {(each.name,): each.kv_cache_tokens for each in status.models if (each.name,) in partial}
        yield _gauge("model_kv_cache_tokens", "The context that running replies hold.", held, "model")
        yield from _for_routers(status)


def _for_routers(status: Status) -> Iterator[Metric]:
    """Under vLLM's names, which routers read by default. They take one series of each, so none has labels.

    Background work makes way for whatever a router sends, so it is no load.
    """
    admitted = [request.running for request in status.requests if request.priority < BACKGROUND_PRIORITY]
    paused = sum(model.paused for model in status.models if not model.shared_with)
    running = max(sum(admitted) - paused, 0)
    shares = (model.kv_cache_tokens / (model.placement.context or 1) for model in status.models)
    yield GaugeMetricFamily("vllm:num_requests_running", "Requests that are being computed.", running)
    yield GaugeMetricFamily("vllm:num_requests_waiting", "Requests that wait.", len(admitted) - running)
    meaning = "The share of the KV cache that running replies hold, from 0 to 1, in the fullest model."
    yield GaugeMetricFamily("vllm:kv_cache_usage_perc", meaning, max(shares, default=0))


def _is_partly_on_cpu(placement: Placement) -> bool:
    return placement.gpu_layers < placement.layers or placement.cpu_experts > 0


def _gauge(name: str, meaning: str, values: Mapping[_Labels, float], *labels: str) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"moorage_{name}", meaning, labels=labels)
    for labelled, value in values.items():
        family.add_metric(labelled, value)
    return family
