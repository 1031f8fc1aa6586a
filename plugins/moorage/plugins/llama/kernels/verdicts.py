"""Each kernel's code, with what its proof and its trial found. They are kept in `cache/kernels`."""

import hashlib
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator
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
_FAULTS = (signal.SIGILL, signal.SIGSEGV, signal.SIGFPE)
_OUTDATED_SECONDS = 90 * 86400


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
        self._hung = threading.Event()

    def get(self, work: Collection[str], *, timed: bool, retry: bool = False) -> dict[str, Verdict]:
        """Have a probe find those that are missing. `retry` counts a failure as missing."""

        def settled(verdict: Verdict | None) -> bool:
            if verdict and verdict.failure:
                return not retry
            return verdict is not None and not (timed and verdict.speedup is None)

        self._known |= {each: self._read(each) for each in work if each not in self._known}
        missing = [each for each in work if not settled(self._known[each])]
        if probes := min(len(missing), psutil.cpu_count(logical=False) or 1, _MOST_PROBES):
            self._drop_outdated()
            with ThreadPoolExecutor(probes) as pool:
                list(
                    pool.map(partial(self._settle, timed=timed), (missing[n::probes] for n in range(probes)))
                )
        return {each: known for each in work if (known := self._known[each])}

    def _settle(self, work: list[str], *, timed: bool) -> None:
        """A probe that a kernel brings down leaves the rest to the next, unless it hung."""
        while work:
            untried = Verdict(work=work[0], failure="was not tried, as another's probe hung", lasting=False)
            for verdict in [untried] if self._hung.is_set() else self._probe(list(work), timed):
                work.remove(verdict.work)
                self._known[verdict.work] = verdict
                self._write(verdict)

    def _probe(self, work: list[str], timed: bool) -> Iterator[Verdict]:
        """The verdicts of one probe. If it ends early, the last is that of the kernel that it was at."""
        log.info("kernels_tried", work=work, instructions=self._instructions, timed=timed)
        command = [
            sys.executable,
            "-P",
            "-m",
            f"{__package__}.probe",
            self._instructions,
            str(int(timed)),
            *work,
        ]
        try:
            probe = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
        except OSError as error:
            yield Verdict(work=work[0], failure=f"got no probe ({error.strerror})", lasting=False)
            return
        hung, last_words = threading.Event(), ""
        with probe:
            while work and (line := self._next_line(probe, hung)):
                try:
                    verdict = msgspec.json.decode(line, type=Verdict)
                except (msgspec.DecodeError, UnicodeDecodeError):
                    last_words = line.decode(errors="replace").strip()
                else:
                    del work[0]
                    yield verdict
            if not work:
                probe.kill()
                return
        if hung.is_set():
            self._hung.set()
            yield Verdict(work=work[0], failure=f"gave no answer in {self._probe_seconds:g} s", lasting=False)
        else:
            cause = signal.strsignal(-probe.returncode) if probe.returncode < 0 else last_words
            yield Verdict(
                work=work[0], failure=f"ended its probe ({cause})", lasting=-probe.returncode in _FAULTS
            )

    def _next_line(self, probe: subprocess.Popen[bytes], hung: threading.Event) -> bytes:
        def give_up() -> None:
            hung.set()
            probe.kill()

        assert probe.stdout
        deadline = threading.Timer(self._probe_seconds, give_up)
        deadline.start()
        line: bytes = probe.stdout.readline()
        deadline.cancel()
        return line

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

    def _drop_outdated(self) -> None:
        """The folders of earlier versions. Another machine that shares this home makes its own again."""
        for folder in self._folder.parent.glob("*") if self._folder else ():
            with suppress(OSError):
                if folder != self._folder and folder.stat().st_mtime < time.time() - _OUTDATED_SECONDS:
                    shutil.rmtree(folder)
