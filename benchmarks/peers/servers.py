"""The servers under test. Each runs on a free loopback port, with a folder of its own."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.peers.client import CHAT, EMBEDDER, RERANKER, VISION, BenchmarkError, Client
from moorage.sdk.testing import wait_until

SLOTS = 4
_ALL_LAYERS = 999
_MODEL_FLAGS = {EMBEDDER: "--embeddings", RERANKER: "--reranking", VISION: "--mmproj"}
_SETTLE_SECONDS = 4
"""By then Moorage has started its next spare child, which must not slow another server's turn."""


@dataclass(frozen=True)
class Terms:
    """What is the same for every server."""

    model: Path
    encoders: Mapping[str, Sequence[Path]]
    """The other models by name, each with its projector if it has one."""
    threads: int
    context: int
    """In all, over the four slots."""
    gpu: bool = False
    """Whether a model that does not fit on GPUs is an error, where a server would put some on the CPU."""


class Process:
    """One program that answers HTTP."""

    def __init__(self, log: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.client = Client(free.getsockname()[1])
        self.address = f"127.0.0.1:{self.client.port}"
        self._log = log
        self._popen: subprocess.Popen[bytes] | None = None

    def start(
        self, command: Sequence[object], ready: str, variables: Mapping[str, str] | None = None
    ) -> None:
        with self._log.open("ab") as log:
            popen = subprocess.Popen(
                list(map(str, command)), env=environment(variables), stdout=log, stderr=log
            )
        self._popen = popen
        while popen.poll() is None:
            with suppress(OSError, BenchmarkError):
                self.client.call(ready)
                return
            time.sleep(0.01)
        raise BenchmarkError(f"{command[0]} exited:\n{self._log.read_text(errors='replace')[-2000:]}")

    def stop(self) -> None:
        if self._popen is not None:
            self._popen.terminate()
            self._popen.wait()
            self._popen = None

    def resident(self) -> int:
        """Bytes, summed over the process and all of its children."""
        if self._popen is None:
            return 0
        root, total = psutil.Process(self._popen.pid), 0
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total


class Server(ABC):
    flags: Sequence[str] = ()
    """Those that it has beyond its defaults."""
    serves: Sequence[str] = CHAT, EMBEDDER, RERANKER, VISION

    def __init__(self, name: str, terms: Terms, folder: Path) -> None:
        folder.mkdir(parents=True)
        self.name = name
        self.terms = terms
        self.folder = folder
        self.process = Process(folder / "server.log")
        self.client = self.process.client

    @abstractmethod
    def start(self) -> None: ...

    def stop(self) -> None:
        self.process.stop()

    def client_for(self, model: str) -> Client:
        return self.client

    def unload(self) -> None:
        """Leave no model in memory, and the server at rest."""
        for loaded in self.client.call("/api/ps")["models"]:
            self.client.call("/api/generate", {"model": loaded["name"], "keep_alive": 0})
        wait_until(lambda: not self.client.call("/api/ps")["models"])
        time.sleep(_SETTLE_SECONDS)

    def wake(self) -> None:  # noqa: B027
        """Whatever a user must do after `unload`, before asking again."""


class Moorage(Server):
    def __init__(
        self, name: str, terms: Terms, folder: Path, settings: Sequence[str] = (), flags: Sequence[str] = ()
    ) -> None:
        super().__init__(name, terms, folder)
        self._settings, self.flags = [*flags, *settings], flags

    def start(self) -> None:
        terms, config = self.terms, self.folder / "moorage.toml"
        lines = ["[server]", 'default_keep_alive = "forever"', "[defaults]", f"threads = {terms.threads}"]
        lines += ['placement = "gpu"'] if terms.gpu else []
        for name, (source, *projectors) in terms.encoders.items():
            lines += [f"[models.{name}]", f"source = {json.dumps(str(source))}"]
            lines += [f"projector = {json.dumps(str(file))}" for file in projectors]
        lines += [
            f"[models.{CHAT}]",
            f"source = {json.dumps(str(terms.model))}",
            f"context = {terms.context}",
        ]
        config.write_text("\n".join([*lines, *self._settings]), encoding="utf-8")
        command = [sys.executable, "-m", "moorage.core.cli", "serve", "--config", config]
        # The user's own home, so that the backends installed there are used.
        home = {"MOORAGE_HOME": os.environ["MOORAGE_HOME"]} if "MOORAGE_HOME" in os.environ else None
        self.process.start([*command, "--listen", self.process.address], "/api/version", home)


class LlamaServer(Server):
    """It serves one model, so each of the others takes a process, and unloading is stopping."""

    def __init__(
        self, terms: Terms, folder: Path, program: Path, flags: Sequence[str] = (), name: str = ""
    ) -> None:
        """One with a `name` is another program, which may have other defaults and lack the newest flags."""
        super().__init__(name or " ".join(["llama-server", *flags[:2]]), terms, folder)
        own = ["--parallel", SLOTS] if name else ["--offline"]
        if terms.gpu:  # it loads a module from GGML_BACKEND_PATH only if devices are named
            own += ["--device", ",".join(_gpus_of(program)), "--n-gpu-layers", _ALL_LAYERS]
        self._command = [program, "--threads", terms.threads, "--host", "127.0.0.1", *own]
        self.flags = flags
        self._others = {name: Process(folder / f"{name}.log") for name in terms.encoders}

    def start(self) -> None:
        model = ["--model", self.terms.model, "--ctx-size", self.terms.context, "--min-p", 0, *self.flags]
        self.process.start([*self._command, *model, "--port", self.client.port], "/health")

    def stop(self) -> None:
        for process in self._others.values():
            process.stop()
        super().stop()

    def client_for(self, model: str) -> Client:
        process, (source, *projectors) = self._others[model], self.terms.encoders[model]
        if not process.resident():
            flags = ["--model", source, _MODEL_FLAGS[model], *projectors, "--port", process.client.port]
            process.start([*self._command, *flags], "/health")
        return process.client

    def unload(self) -> None:
        self.stop()
        time.sleep(_SETTLE_SECONDS)

    def wake(self) -> None:
        self.start()


class Ollama(Server):
    serves = CHAT, EMBEDDER

    def __init__(self, terms: Terms, folder: Path, program: Path, template: str = "") -> None:
        """Ollama cannot read a GGUF's own template. With none given, it guesses one of its built-in ones."""
        super().__init__("Ollama", terms, folder)
        self._template = template
        self._program = program
        self._variables = {
            "HOME": str(folder),
            "OLLAMA_HOST": self.process.address,
            "OLLAMA_NUM_PARALLEL": str(SLOTS),
            "OLLAMA_KEEP_ALIVE": "-1",
            "OLLAMA_NO_CLOUD": "1",
        }

    def start(self) -> None:
        self.process.start([self._program, "serve"], "/api/version", self._variables)
        terms = self.terms
        self._create(CHAT, terms.model, self._template, num_ctx=terms.context // SLOTS, repeat_penalty=1)
        if EMBEDDER in terms.encoders:
            self._create(EMBEDDER, terms.encoders[EMBEDDER][0], "")

    def _create(self, name: str, source: Path, template: str, **parameters: int) -> None:
        parameters["num_thread"] = self.terms.threads
        parameters |= {"num_gpu": _ALL_LAYERS} if self.terms.gpu else {}
        lines = [f"FROM {source}", *(f"PARAMETER {key} {value}" for key, value in parameters.items())]
        lines += [f'TEMPLATE """{template}"""'] if template else []
        modelfile = self.folder / "Modelfile"
        modelfile.write_text("\n".join(lines), encoding="utf-8")
        command = [str(self._program), "create", name, "--file", str(modelfile)]
        done = subprocess.run(
            command, env=environment(self._variables), capture_output=True, text=True, check=False
        )
        if done.returncode:
            raise BenchmarkError(f"Ollama could not create {name}: {done.stderr[-2000:]}")


def _gpus_of(program: Path) -> list[str]:
    done = subprocess.run([program, "--list-devices"], capture_output=True, text=True, check=False)
    if names := re.findall(r"^ +(\w+): ", done.stdout, re.MULTILINE):
        return names
    raise BenchmarkError(f"{program} shows no GPU. Build it with one, or leave out --gpu.\n{done.stderr}")


def environment(variables: Mapping[str, str] | None) -> dict[str, str]:
    """The caller's, less whatever would configure one of the servers."""
    settings = ("MOORAGE_", "OLLAMA_", "LLAMA_ARG_")
    return {name: value for name, value in os.environ.items() if not name.startswith(settings)} | dict(
        variables or {}
    )
