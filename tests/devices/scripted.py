"""A plugin whose devices, backends and arithmetic follow a script, for what core does with any vendor's."""

import json
import os
import time
from pathlib import Path

from msgspec import convert

from moorage.sdk import Backend, Discovery, Engine, EngineDevice, hookimpl


def script():
    return json.loads(Path(os.environ["SCRIPT"]).read_text())


def act(step):
    """Note the step in the script's journal, then misbehave if told to."""
    with Path(os.environ["SCRIPT"]).with_suffix(".journal").open("a") as journal:
        print(step, file=journal)
    fault = script().get("faults", {}).get(step)
    if fault == "crash":
        os.write(2, b"the last words\n")
        os._exit(3)
    if fault == "complain":
        os.write(2, b"failed to initialize: the driver is too old\n")
    if fault == "raise":
        raise RuntimeError("a slip")
    if fault == "hang":
        time.sleep(600)
    return fault


class ScriptedEngine(Engine):
    def __init__(self, name):
        self.name = name
        self.weight_types = script().get("weight_types", ["f32"])

    def devices(self):
        return convert(script().get("shows", {}).get(self.name, []), list[EngineDevice])

    def multiply(self, device, weights, inputs, weight_type):
        fault = act(f"{self.name} on {device.name}") if len(inputs) == 1 else None
        product = inputs @ weights.T * (-1 if fault == "wrong" else 1)
        least, tile = script().get("partial_tile_lost", (0, 1))
        if len(inputs) >= least:
            product[len(inputs) // tile * tile :] = 0
        return product

    supports = inspect = measure = load = None


@hookimpl
def moorage_discover_devices():
    act("discover")
    return convert(script().get("discovery", {}), Discovery)


@hookimpl
def moorage_find_backends():
    act("find")
    return [Backend(engine="scripted", kind="scripted", **fields) for fields in script().get("backends", [])]


@hookimpl
def moorage_load_backend(backend):
    if backend.engine == "scripted":
        act(f"open {backend.name}")
        return ScriptedEngine(backend.name)
    return None
