"""Each kernel's code, with what its proof and its trial found. They are kept in `cache/kernels`."""

import hashlib
import signal
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
import psutil
from msgspec import Struct

from moorage.sdk import log
from moorage.sdk.files import write_atomically

_VERSION = 1
_MOST_PROBES = 4
_FAULTS = (signal.SIGILL, signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT)


class Verdict(Struct, frozen=True, kw_only=True):
    work: str
    code: bytes = b""
    """An object file, which gave right answers."""
    failure: str = ""
    """Otherwise why there is none, as the end of a sentence."""
    speedup: float | None = None
    """Over the engine's kernel, if they were timed."""
    lasting: bool = True
    """False for a failure that may have been no fault of the kernel."""


class _File(Struct):
    version: int
    digest: str
    verdict: bytes


class Verdicts:
    def __init__(self, home: str, instructions: str, machine: object, probe_seconds: float) -> None:
        """`machine` is all else that a verdict depends on, beside the source of this package."""
        key = hashlib.sha256(msgspec.json.encode([instructions, machine]))
        for source in sorted(Path(__file__).parent.rglob("*.py")):
            key.update(source.read_bytes())
        self._folder = Path(home, "cache", "kernels", key.hexdigest()[:32]) if home else None
        self._instructions, self._probe_seconds = instructions, probe_seconds
        self._known: dict[str, Verdict | None] = {}

    def get(self, work: Collection[str], *, timed: bool, retry: bool = False) -> dict[str, Verdict]:
        """Have a probe find those that are missing. `retry` counts a failure as missing."""

        def settled(verdict: Verdict | None) -> bool:
            if verdict and verdict.failure:
                return not retry
            return verdict is not None and not (timed and verdict.speedup is None)

        self._known |= {each: self._read(each) for each in work if each not in self._known}
        missing = [each for each in work if not settled(self._known[each])]
        if probes := min(len(missing), psutil.cpu_count(logical=False) or 1, _MOST_PROBES):
            with ThreadPoolExecutor(probes) as pool:
                list(
                    pool.map(partial(self._settle, timed=timed), (missing[n::probes] for n in range(probes)))
                )
        return {each: known for each in work if (known := self._known[each])}

    def _settle(self, work: list[str], *, timed: bool) -> None:
        while work:  # A probe that a kernel brings down leaves the rest to the next.
            for verdict in self._probe(list(work), timed):
                work.remove(verdict.work)
                self._known[verdict.work] = verdict
                self._write(verdict)

    def _probe(self, work: Sequence[str], timed: bool) -> Iterator[Verdict]:
        order = msgspec.json.encode([self._instructions, work, timed])
        command, seconds = (
            [sys.executable, "-P", "-m", f"{__package__}.probe"],
            self._probe_seconds * len(work),
        )
        try:
            done = subprocess.run(command, input=order, capture_output=True, timeout=seconds, check=False)
            output, failure, lasting = done.stdout, _how_it_ended(done), -done.returncode in _FAULTS
        except subprocess.TimeoutExpired as error:
            output, failure, lasting = error.stdout or b"", f"gave no answer in {seconds:g} s", False
        verdicts = [msgspec.json.decode(line, type=Verdict) for line in output.split(b"\n")[:-1]]
        log.info(
            "kernels_tried",
            work=[each.work for each in verdicts],
            instructions=self._instructions,
            timed=timed,
        )
        yield from verdicts
        if len(verdicts) < len(work):
            yield Verdict(work=work[len(verdicts)], failure=failure, lasting=lasting)

    def _read(self, work: str) -> Verdict | None:
        """Damaged code must never run, so a file that fails its digest is made again."""
        if self._folder:
            with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
                file = msgspec.msgpack.decode(self._path(work).read_bytes(), type=_File)
                if (file.version, file.digest) == (_VERSION, hashlib.sha256(file.verdict).hexdigest()):
                    return msgspec.msgpack.decode(file.verdict, type=Verdict)
        return None

    def _write(self, verdict: Verdict) -> None:
        if self._folder and verdict.lasting:
            content = msgspec.msgpack.encode(verdict)
            file = _File(_VERSION, hashlib.sha256(content).hexdigest(), content)
            try:
                write_atomically(self._path(verdict.work), msgspec.msgpack.encode(file), durable=False)
            except OSError as error:
                log.warning("kernel_not_saved", error=str(error), effect="each load compiles it again")

    def _path(self, work: str) -> Path:
        return Path(self._folder or "", work.lower().replace(" ", "-"))


def _how_it_ended(probe: subprocess.CompletedProcess[bytes]) -> str:
    if probe.returncode < 0:
        return f"ended its probe ({signal.strsignal(-probe.returncode)})"
    last_words = probe.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return f"ended its probe ({last_words or f'status {probe.returncode}'})"
