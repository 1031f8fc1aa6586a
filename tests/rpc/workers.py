"""A real `moorage worker` on loopback."""

import os
import re
import socket
import struct
import subprocess
import sys

import httpx
import psutil

from moorage.sdk.testing import wait_until

HELLO = struct.pack("<BQ24x", 14, 24)


class Worker:
    def __init__(self, home, config, args, env):
        self.home = home
        self.log = home / "worker.log"
        self.endpoint = "127.0.0.1:0"
        (home / "worker.toml").write_text(config)
        self._command = [
            sys.executable,
            "-m",
            "moorage.core.cli",
            "worker",
            "--config",
            home / "worker.toml",
            *args,
        ]
        self._env = os.environ | env | {"MOORAGE_HOME": str(home)}
        self.start()

    def start(self):
        """Start it, or start it again at the same address."""
        with self.log.open("w") as log:
            command = [*self._command, "--listen", self.endpoint]
            self.process = subprocess.Popen(command, env=self._env, stdout=log, stderr=log)

        def listening():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"Listening on (\S+)\.", self.log.read_text())

        self.endpoint = wait_until(listening)[1]

    def close(self):
        self.process.kill()
        self.process.wait()

    def status(self):
        return httpx.get(f"http://{self.endpoint}/status", timeout=120, trust_env=False).json()

    def children(self):
        return psutil.Process(self.process.pid).children()

    def connect(self):
        host, port = self.endpoint.split(":")
        return socket.create_connection((host, int(port)), timeout=120)

    def greet(self):
        """A connection on which the RPC handshake has been answered."""
        connection = self.connect()
        connection.sendall(HELLO)
        (length,) = struct.unpack("<Q", connection.recv(8, socket.MSG_WAITALL))
        connection.recv(length, socket.MSG_WAITALL)
        return connection
