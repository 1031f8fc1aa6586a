"""A pool on loopback, with a real Valkey and HAProxy under the configs of `examples/pool`."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from platformdirs import user_cache_path

from moorage.sdk.testing import LiveServer, install_plugin, wait_until
from moorage.sdk.testing._live import _environment

EXAMPLE = Path(__file__).parents[2] / "examples/pool"
CACHE = user_cache_path("moorage-tests")
PATH = os.pathsep.join(
    map(str, [CACHE / "pool/bin", CACHE / "haproxy/usr/sbin", os.environ["PATH"], "/usr/sbin"])
)
SECRET = "a secret that is long enough"
ADMIN = {"x-api-key": "admin-key"}


def program(name):
    return shutil.which(name, path=PATH) or pytest.skip(f"needs {name}; .ci/run installs it")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def accepts(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


def parrots(folder, names):
    source = Path(__file__).with_name("parrot.py").read_text()
    return install_plugin(folder / "parrot", "parrot", source) | {"PARROTS": names}


class Program:
    """It can be killed, and started again on the same port."""

    def __init__(self, port, command, env=None):
        self.port, self._command, self._env = port, command, os.environ | (env or {})

    def start(self):
        self.process = subprocess.Popen(self._command, env=self._env, stdout=subprocess.DEVNULL)
        wait_until(lambda: accepts(self.port), 20)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Member(LiveServer):
    """A server that keeps its port over a restart."""

    def __init__(self, config, home, env):
        super().__init__(config, home, env)
        self.name = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.name}"
        self.http = httpx.Client(base_url=self.url, headers=ADMIN, timeout=60, trust_env=False, verify=False)

    def start(self):
        with self._log_path.open("wb") as log:
            command = [sys.executable, "-P", "-m", "moorage.core.cli", "serve", "--listen", self.name]
            env = _environment(self.home, self.config_path, self._env)
            self.process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stderr=log)

    def wait(self, *, ready=False):
        self.wait_for("listening")
        if ready:
            wait_until(lambda: self.http.get("/ready").is_success)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def states(self):
        return {each["name"]: each["state"] for each in self.http.get("/moorage/pool").json()["members"]}

    def problems(self):
        return [problem["code"] for problem in self.http.get("/health").json()["problems"]]

    @contextmanager
    def holding(self, part):
        (file := self.home / f"hold-{part}").touch()
        try:
            yield
        finally:
            file.unlink()


class Cluster(ExitStack):
    def __init__(self, folder, config, envs, *, pooled=True, balanced=False):
        """`envs` has the variables of each member. Unless `pooled`, they know nothing of each other."""
        super().__init__()
        self._pooled, self._balanced = pooled, balanced
        port = free_port()
        self.valkey = Program(port, [program("valkey-server"), EXAMPLE / "valkey.conf", "--port", str(port)])
        self.table = f'\n[plugins.pool]\nvalkey = "redis://127.0.0.1:{port}"\nsecret = "{SECRET}"\n'
        config += self.table * pooled
        self.members = [Member(config, folder / f"member-{at}", env) for at, env in enumerate(envs, 1)]

    def __enter__(self):
        with ExitStack() as stack:
            self.valkey.start()
            stack.callback(self.valkey.kill)
            for member in self.members:
                member.start()
                stack.push(member)
            for member in self.members:
                member.wait(ready=self._balanced)
            if self._pooled:
                self.settle()
            if self._balanced:
                port = free_port()
                env = {f"MEMBER_{at}": member.name for at, member in enumerate(self.members, 1)}
                command = [program("haproxy"), "-db", "-q", "-f", EXAMPLE / "haproxy.cfg"]
                haproxy = Program(port, command, env | {"LISTEN": f"127.0.0.1:{port}"})
                haproxy.start()
                stack.callback(haproxy.kill)
                self.url = f"http://127.0.0.1:{port}"
            self.push(stack.pop_all())
        return self

    def settle(self):
        """Wait until every member can reach Valkey, and knows every other."""
        names = {member.name for member in self.members}
        for member in self.members:
            wait_until(
                lambda m=member: names <= {n for n, s in m.states().items() if s in ("up", "unreachable")}
            )

    def usage(self, key, member=None):
        """The key's requests, prompt tokens and reply tokens."""
        rows = (member or self.members[0]).http.get("/moorage/usage").json()["usage"]
        fields = ("requests", "prompt_tokens", "completion_tokens")
        return tuple(sum(row[field] for row in rows if row["key"] == key) for field in fields)
