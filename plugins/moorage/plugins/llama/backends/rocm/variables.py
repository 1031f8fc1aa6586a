"""The environment variables that the ROCm runtime obeys. sysfs does not, so they are applied here."""

import re
from collections.abc import Mapping, Sequence

from moorage.plugins.llama.backends.rocm.topology import Node, target_name
from moorage.plugins.llama.backends.sysfs import parse_number
from moorage.sdk import Problem

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"


def filters(environment: Mapping[str, str]) -> dict[str, str]:
    """Those in force, in the order applied. HIP falls back on CUDA's variable, and ignores an empty one."""
    second = next((name for name in (HIP, CUDA) if environment.get(name)), None)
    return {name: environment[name] for name in (ROCR, second) if name and name in environment}


def visible(nodes: Sequence[Node], environment: Mapping[str, str]) -> list[Node]:
    chosen = list(nodes)
    for value in filters(environment).values():
        chosen = select(chosen, value)
    return chosen


def select(nodes: Sequence[Node], value: str) -> list[Node]:
    """The nodes listed, by index or unique UUID prefix, up to the first entry that names none."""
    chosen: list[Node] = []
    for entry in (entry.strip().lower() for entry in value.split(",")):
        if (index := parse_number(entry)) is not None:
            named = list(nodes[index : index + 1])
        else:
            named = [
                n for n in nodes if entry.startswith("gpu-") and (n.uuid or "").lower().startswith(entry)
            ]
        if len(named) != 1 or named[0] in chosen:
            break
        chosen += named
    return chosen


def effective_target(node: Node, environment: Mapping[str, str]) -> str | Problem:
    """The target that the runtime will take the node for."""
    name = next((name for name in (f"{OVERRIDE}_{node.number}", OVERRIDE) if environment.get(name)), None)
    if name is None:
        return node.target
    if found := re.fullmatch(r"([0-9]{1,2})\.([0-9]{1,3})\.([0-9]{1,3})", environment[name].strip()):
        return target_name(*map(int, found.groups()))
    return Problem(
        code="driver_unusable",
        message=f'{name}="{environment[name]}" is not a version, so the ROCm runtime will not start.',
        remedy="Unset it, or give three numbers: 10.3.0 stands for gfx1030.",
    )
