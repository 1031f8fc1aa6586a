"""Runs Moorage as a user does, in a process of its own."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from platformdirs import user_cache_path

if TYPE_CHECKING:
    import httpx

_T = TypeVar("_T")
_MOORAGE = (sys.executable, "-P", "-m", "moorage.core.cli")
_PATIENCE_SECONDS = 300


def wait_until(condition: Callable[[], _T | None], seconds: float = 120) -> _T:
    """Poll until `condition` gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"The condition did not come true within {seconds:g} s.")
        time.sleep(0.03)
    return result


def install_plugin(folder: Path, name: str, source: str) -> dict[str, str]:
    """Install `source` as a plugin, with a real entry point, for processes given the returned variables."""
    module = f"{name.replace('-', '_')}_plugin"
    metadata = folder / f"{module}-0.dist-info"
    metadata.mkdir(parents=True, exist_ok=True)
    (folder / f"{module}.py").write_text(source, encoding="utf-8")
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[moorage]\n{name} = {module}\n")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def run_cli(
    *args: str | Path,
    home: Path,
    config: str | Path = "",
    env: Mapping[str, str] | None = None,
    stdin: str = "",
    seconds: float = _PATIENCE_SECONDS,
) -> subprocess.CompletedProcess[str]:
    """Run a command with no server to be found. `config` is a file, or the text of one."""
    path = config if isinstance(config, Path) else _write_config(home, config, "cli.toml")
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        nowhere = {"MOORAGE_HOST": f"127.0.0.1:{unanswered.getsockname()[1]}"}
        return subprocess.run(
            [*_MOORAGE, *args],
            env=_environment(home, path, {**nowhere, **(env or {})}),
            input=stdin,
            capture_output=True,
            text=True,
            timeout=seconds,
            check=False,
        )


class LiveServer:
    """A real `moorage serve` on a free loopback port, for the length of a `with` block."""

    url: str
    http: "httpx.Client"
    process: subprocess.Popen[bytes]

    def __init__(self, config: str, home: Path, env: Mapping[str, str] | None = None, **popen: Any) -> None:
        """`popen` is for the server's process, as in `user="nobody"`."""
        self.home = home
        self.config_path = _write_config(home, config, "moorage.toml")
        self._log_path = home / "server.log"
        self._env = dict(env or {})
        self._popen = popen

    def __enter__(self) -> "LiveServer":
        import httpx

        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*_MOORAGE, "serve", "--listen", "127.0.0.1:0"],
                env=_environment(self.home, self.config_path, self._env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **self._popen,
            )
        try:
            self.url = self.wait_for("listening")["url"]
        except BaseException:
            self.stop()
            raise
        self.http = httpx.Client(base_url=self.url, timeout=_PATIENCE_SECONDS, trust_env=False, verify=False)
        return self

    def __exit__(self, *_: object) -> None:
        self.http.close()
        self.stop()

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def log(self, event: str | None = None) -> list[dict[str, Any]]:
        """The log so far, or its lines of one event. A line that is not JSON is the event `output`."""
        lines = [_parse(line) for line in self._log_path.read_text(errors="replace").split("\n")[:-1]]
        return [line for line in lines if event in (None, line["event"])]

    def wait_for(self, event: str, count: int = 1) -> dict[str, Any]:
        """Wait until the log has `count` lines of `event`, and return the last of those."""

        def logged() -> list[dict[str, Any]]:
            ended = self.process.poll() is not None
            lines = self.log(event)[count - 1 :]
            if ended and not lines:
                raise RuntimeError(f"The server exited:\n{self._log_path.read_text(errors='replace')}")
            return lines

        return wait_until(logged)[0]

    def cli(self, *args: str | Path, stdin: str = "") -> subprocess.CompletedProcess[str]:
        """Run a command with this server's home and config, pointed at this server."""
        env = self._env | {"MOORAGE_HOST": self.url}
        return run_cli(*args, home=self.home, config=self.config_path, env=env, stdin=stdin)


def _parse(line: str) -> dict[str, Any]:
    try:
        parsed: dict[str, Any] = json.loads(line)
    except ValueError:
        return {"event": "output", "text": line}
    return parsed


def _write_config(home: Path, text: str, name: str) -> Path:
    home.mkdir(parents=True, exist_ok=True)
    (home / name).write_text(text, encoding="utf-8")
    return home / name


def _share_caches(home: Path) -> None:
    """Compiling kernels and timing a model take seconds, so all homes that have no such cache share one."""
    for name in ("kernels", "timings"):
        shared = user_cache_path("moorage-tests") / "cache" / name
        with suppress(OSError):
            shared.mkdir(parents=True, exist_ok=True)
            (home / "cache").mkdir(exist_ok=True)
            (home / "cache" / name).symlink_to(shared, target_is_directory=True)


def _environment(home: Path, config: Path, extra: Mapping[str, str]) -> dict[str, str]:
    """The caller's, less the settings and models of whoever runs the tests."""
    _share_caches(home)
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("MOORAGE_", "OLLAMA_"))
    }
    elsewhere = {"OLLAMA_MODELS": str(home / "ollama"), "HF_HUB_CACHE": str(home / "huggingface")}
    return {**inherited, **elsewhere, "MOORAGE_HOME": str(home), "MOORAGE_CONFIG": str(config), **extra}
