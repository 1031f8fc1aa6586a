"""What the driver's errors mean, and what to do about each."""

from moorage.sdk import Problem, Symptom

NO_DEVICE = 100
OUT_OF_MEMORY = 2

CONTAINER = (
    "In a container, check its device access: start it with `--gpus all` and the NVIDIA Container Toolkit"
)
_NEWER_DRIVER = "Install a newer NVIDIA driver, or build the backend with an older CUDA toolkit."
_UPDATE = "Install NVIDIA driver 525 or newer."

EXPLANATIONS = {
    3: (
        "the driver could not start",
        "Check that `nvidia-smi` works and that /dev/nvidia-uvm exists (`sudo nvidia-modprobe -u -c 0`).",
    ),
    34: (
        "the CUDA toolkit's stub was loaded in place of the driver's library",
        "Take the toolkit's stubs/ folder off LD_LIBRARY_PATH.",
    ),
    35: ("the driver is too old", _UPDATE),
    36: ("the driver is too old for this call", _UPDATE),
    46: (
        "the card is busy in exclusive mode, or closed to computing",
        "End the process that holds it, or run `sudo nvidia-smi -c DEFAULT`.",
    ),
    NO_DEVICE: (
        "the driver finds no card",
        f"Check that `nvidia-smi` lists it, and that this user can open /dev/nvidia*. {CONTAINER}.",
    ),
    101: ("the driver no longer knows the card", "Look for Xid errors in `dmesg`, then reboot."),
    214: ("the card's memory has an uncorrectable ECC error", "Reboot; if it comes back, replace the card."),
    304: (
        "a system call failed inside the driver",
        "Let the service's sandbox open /dev/nvidia* (PrivateDevices, DeviceAllow, seccomp).",
    ),
    800: (
        "this process is not permitted to use the card",
        f"{CONTAINER}. A running container can lose access when the host's systemd reloads: restart it.",
    ),
    802: (
        "a service that the driver needs is not running",
        "Start it: on hosts with NVSwitch, `sudo systemctl start nvidia-fabricmanager`.",
    ),
    803: (
        "there is a version mismatch between the driver's library and its kernel module",
        "Reboot if the driver was upgraded. Otherwise remove the stray copy of libcuda.",
    ),
    804: (
        "a forward-compatibility library was loaded, which this card does not support",
        "Reboot if the driver was upgraded. Otherwise remove the cuda-compat package.",
    ),
    999: (
        "the driver is in a bad state, as it can be after the machine sleeps",
        "Run `sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm`, or reboot.",
    ),
}
_UNEXPLAINED = (
    "the driver failed",
    "Check that `nvidia-smi` works, read `dmesg`, and reboot or reinstall the driver.",
)


def _symptoms(*texts: str, code: str, meaning: str, remedy: str = "") -> list[Symptom]:
    return [Symptom(text=text, code=code, meaning=meaning, remedy=remedy) for text in texts]


def _as_error(text: str, error: int) -> Symptom:
    meaning, remedy = EXPLANATIONS[error]
    return Symptom(text=text, code="driver_unusable", meaning=meaning, remedy=remedy)


# As the CUDA runtime and cuBLAS word them, just before the engine aborts or shows no cards.
SYMPTOMS = (
    *_symptoms(
        "no kernel image is available",
        "has no device code compatible",
        "architectural feature absent",
        code="architecture_unsupported",
        meaning="it was built for other cards",
    ),
    *_symptoms(
        "compiled with an unsupported toolchain",
        code="driver_unusable",
        meaning="it has only PTX for this card, and the driver is too old to compile that",
        remedy="Install a newer NVIDIA driver, or run `moorage backend build cuda`, which needs no PTX.",
    ),
    *_symptoms(
        "driver version is insufficient",
        "device kernel image is invalid",
        code="driver_unusable",
        meaning="it was built with a CUDA toolkit that is too new for the driver",
        remedy=_NEWER_DRIVER,
    ),
    *_symptoms(
        "out of memory",
        "resource allocation failed",
        code="device_full",
        meaning="the card has no room left even for the test",
        remedy="Free some of its memory; `nvidia-smi` lists what holds it. It is then tried again.",
    ),
    # With NVML, discovery opens no context, so these first show in validation.
    _as_error("busy or unavailable", 46),
    _as_error("uncorrectable ECC error", 214),
    _as_error("error: unknown error", 999),
)


def prohibited(subject: str) -> Problem:
    return Problem(
        code="driver_unusable",
        message=f"{subject} cannot be used: its compute mode is PROHIBITED.",
        remedy="Run `sudo nvidia-smi -c DEFAULT`.",
    )


class DriverError(Exception):
    def __init__(self, function: str, code: int | None, name: str) -> None:
        super().__init__(f"{function} gave error {code}, {name}" if code else f"{function}: {name}")
        self.code = code

    def problem(self, subject: str, facts: str = "") -> Problem:
        meaning, remedy = EXPLANATIONS.get(self.code or 36, _UNEXPLAINED)
        message = f"{subject} cannot be used: {meaning} ({self}). {facts}"
        return Problem(code="driver_unusable", message=message.strip(), remedy=remedy)
