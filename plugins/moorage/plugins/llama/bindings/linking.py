"""What a shared library's file says of its size, and of the libraries that it needs."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path


def needs(library: Path) -> list[str]:
    """The names that it asks the system's loader for. Raises `ValueError` for a file that is no library."""
    if library.suffix.lower() not in (".dll", ".exe"):
        return [name for name, _ in _elf_needs(library)]
    import pefile  # type: ignore[import-untyped]

    try:
        with pefile.PE(library, fast_load=True) as image:
            image.parse_data_directories([pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_IMPORT"]])
            return [entry.dll.decode() for entry in getattr(image, "DIRECTORY_ENTRY_IMPORT", ())]
    except pefile.PEFormatError as error:
        raise ValueError(f"{library.name} is no library: {error}") from error


def load_order(library: Path, find: Callable[[str], Path | None]) -> list[Path]:
    """All that it needs and that `find` has, each after what it needs in turn."""
    order: list[Path] = []
    seen = {library.name}

    def visit(path: Path) -> None:
        for name in needs(path):
            if name not in seen and (found := find(name)):
                seen.add(name)
                visit(found)
                order.append(found)

    visit(library)
    return order


def rename_need(library: Path, old: str, new: str) -> None:
    """Rewrite one name in an ELF file, in place, so `new` may be no longer than `old`."""
    offset = dict(_elf_needs(library))[old]
    assert len(new) <= len(old)
    with library.open("r+b") as file:
        file.seek(offset)
        file.write(new.encode() + b"\0")


def declared_size(library: Path) -> int:
    """Where an ELF file says that it ends; 0 for any other file, which is left to the loader."""
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    end = 0
    with library.open("rb") as file, suppress(ELFError):
        elf = ELFFile(file)
        end = max(
            elf[f"e_{table}off"] + elf[f"e_{table}num"] * elf[f"e_{table}entsize"] for table in ("ph", "sh")
        )
        if end <= library.stat().st_size:
            end = max([end, *(part["p_offset"] + part["p_filesz"] for part in elf.iter_segments())])
    return end


def _elf_needs(library: Path) -> Iterator[tuple[str, int]]:
    """Each name, and where in the file it is spelt."""
    from elftools.common.exceptions import ELFError
    from elftools.elf.dynamic import DynamicSegment
    from elftools.elf.elffile import ELFFile

    try:
        with library.open("rb") as file:
            for segment in ELFFile(file).iter_segments():
                if isinstance(segment, DynamicSegment):
                    strings = segment.get_table_offset("DT_STRTAB")[1] or 0
                    for tag in segment.iter_tags("DT_NEEDED"):
                        yield tag.needed, strings + tag["d_val"]  # type: ignore[attr-defined]
    except ELFError as error:
        raise ValueError(f"{library.name} is no library: {error}") from error
