"""A real Ollama on loopback, with a store of its own, to write models as it does."""

import os
import socket
import subprocess
from contextlib import suppress

import httpx

from moorage.sdk.testing import wait_until
from tests.library.sources import sha256


class Ollama:
    def __init__(self, program, folder):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            host = f"127.0.0.1:{free.getsockname()[1]}"
        self.store, self._program = folder / "models", program
        folder.mkdir(parents=True, exist_ok=True)
        own = {"HOME": str(folder), "OLLAMA_HOST": host, "OLLAMA_MODELS": str(self.store)}
        self._env = os.environ | own | {"OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1"}
        with (folder / "log").open("wb") as log:
            self._process = subprocess.Popen([program, "serve"], env=self._env, stdout=log, stderr=log)
        self.http = httpx.Client(base_url=f"http://{host}", timeout=120, trust_env=False)
        wait_until(self._answers)

    def _answers(self):
        with suppress(httpx.TransportError):
            return self.http.get("/")

    def create(self, name, source, *options, more=""):
        modelfile = self.store.with_name("Modelfile")
        modelfile.write_text(f"FROM {source}\n{more}")
        command = [self._program, "create", name, "-f", modelfile, *options]
        done = subprocess.run(command, env=self._env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-300:]

    def upload(self, name, files):
        """Create from a checkpoint's files, by name. The command line would leave out those in subfolders."""
        digests = {file: f"sha256:{sha256(data)}" for file, data in files.items()}
        for file, data in files.items():
            self.http.post(f"/api/blobs/{digests[file]}", content=data).raise_for_status()
        made = self.http.post("/api/create", json={"model": name, "files": digests, "stream": False})
        assert made.is_success, made.text

    def close(self):
        self.http.close()
        self._process.terminate()
        self._process.wait()
