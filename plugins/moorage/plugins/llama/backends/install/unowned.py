"""Backends that no device provider looks for."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from moorage.sdk import Backend, Config, Device, Problem
from moorage.sdk.backends import ENGINE, UNKNOWN_KIND, all_backends, kind_of_module

_OWNED = frozenset({"cuda", "rocm", "rpc"})


def find_unowned(config: Config, devices: Sequence[Device]) -> list[Backend]:
    """A sound one claims nothing: core takes the GPUs that the engine shows it to have.

    A folder of unknown kind may have been meant for any GPU, so it claims them all, and each can then say
    why it is not in use.
    """
    gpus = [device for device in devices if device.kind in ("discrete", "integrated")]
    found = [backend for backend in all_backends(config) if backend.kind not in _OWNED]
    found += _misconfigured(config, gpus)
    return [backend.claiming(gpus) if backend.kind == UNKNOWN_KIND else backend for backend in found]


def _misconfigured(config: Config, gpus: Sequence[Device]) -> Iterator[Backend]:
    for path in config.backends.paths:
        if problem := _check_root(Path(path), gpus):
            yield Backend(name=path, engine=ENGINE, kind=UNKNOWN_KIND, path=path, problems=(problem,))


def _check_root(root: Path, gpus: Sequence[Device]) -> Problem | None:
    try:
        module = next((file.name for file in root.iterdir() if kind_of_module(file.name)), None)
    except FileNotFoundError:
        # One config may serve a whole fleet, and a machine with no GPU needs no backends.
        message = f"{root}, in [backends] paths, does not exist."
        remedy = "Restore the folder, or take it out of the config."
        return Problem(code="backend_missing", message=message, remedy=remedy) if gpus else None
    except OSError:
        return None  # the search for backends has reported it
    if module is None:
        return None
    return Problem(
        code="backend_missing",
        message=f"{module} lies directly in {root}, where only folders are searched.",
        remedy=f"Move it into a folder of its own, or name {root.parent} in [backends] paths.",
    )
