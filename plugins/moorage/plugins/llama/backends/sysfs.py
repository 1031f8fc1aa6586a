"""Reads what Linux says of the hardware. A file that is absent or unreadable reads as empty."""

from pathlib import Path

from moorage.sdk.files import check_not_exhausted

_GRAPHICS_CLASSES = ("0x03", "0x12")  # display controllers, and accelerators with no display


def read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError as error:
        check_not_exhausted(error)
        return ""


def read_number(path: Path) -> int | None:
    """None for anything but a whole number that is not negative, such as `max` or `-1`."""
    return parse_number(read(path))


def read_table(path: Path) -> dict[str, int]:
    return parse_table(read(path))


def parse_number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 20 else None


def parse_table(text: str) -> dict[str, int]:
    """Lines of a name and a number, as in `MemTotal: 4096 kB`. Other lines are passed over."""
    rows = (row for line in text.splitlines() if len(row := line.split()) >= 2)
    return {row[0].rstrip(":"): number for row in rows if (number := parse_number(row[1])) is not None}


def graphics_cards(root: Path, vendor: int) -> list[str]:
    """The PCI addresses of a vendor's cards, whether or not a driver has them."""
    return sorted(
        path.parent.name
        for path in root.glob("sys/bus/pci/devices/*/vendor")
        if read(path) == f"{vendor:#06x}" and read(path.parent / "class").startswith(_GRAPHICS_CLASSES)
    )
