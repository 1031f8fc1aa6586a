"""A simulated card."""

import hashlib
from uuid import UUID

from msgspec import Struct
from msgspec.structs import replace

from moorage.sdk import GIB


class Card(Struct, frozen=True, kw_only=True):
    """A simulated GPU."""

    name: str = "Simulated GPU"
    architecture: str = "8.6"
    """A compute capability makes it an NVIDIA card; a target such as `gfx1100`, an AMD one."""
    total: int = 24 * GIB
    free: int | None = None
    """What other programs leave. None is all of it."""
    bandwidth: int = 900 * 10**9
    integrated: bool = False
    gtt: int = 0
    """The host memory that an AMD card may use beside its own."""
    mig: bool = False
    """A slice of an NVIDIA card, whose UUID starts with `MIG-`."""
    context: int = 0
    """What the driver takes for each process that touches it; a real one, 260 to 500 MiB. With no room, the
    engine aborts."""
    scratch: int = 0
    """What a process takes at its first attention on it, beside its buffers. With no room, it aborts."""
    uuid: str = ""
    pci: str = ""

    @property
    def amd(self) -> bool:
        return self.architecture.startswith("gfx")

    @property
    def free_bytes(self) -> int:
        return self.total if self.free is None else self.free

    def in_slot(self, index: int) -> "Card":
        """With the UUID and the PCI address that belong to the slot, unless it has its own."""
        digest = hashlib.sha256(f"slot {index}".encode()).digest()
        identity = digest[:8].hex() if self.amd else UUID(bytes=digest[:16])
        return replace(
            self,
            uuid=self.uuid or f"{'MIG' if self.mig else 'GPU'}-{identity}",
            pci=self.pci or f"0000:{0x0A + index:02x}:00.0",
        )

    def line(self) -> str:
        """As `parse_card` in machine.c reads it."""
        shared = self.gtt if self.integrated else 0
        sizes = f"{self.total + shared} {self.free_bytes + shared} {int(self.bandwidth)}"
        sizes += f" {self.context} {self.scratch}"
        return f"card {self.uuid} {self.architecture} {self.pci} {sizes} {int(self.integrated)} {self.name}"
