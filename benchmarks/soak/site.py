"""The soak's server: its models, its simulated cards, its certificate and its config."""

import json
import shutil
from pathlib import Path

import trustme

from moorage.sdk import GIB, MIB
from moorage.sdk.testing.rig import Card, Rig
from tests.engine import tiny
from tests.upstream.support import standin

MODELS = ("first", "second", "embedder", "seeing", "upstream")
POISON = "zebra"


class Site:
    def __init__(self, home: Path, chat: Path, embedding: Path) -> None:
        self._home, self._chat = home, chat.resolve()
        self.rig = Rig(home / "rig")
        self.rig.plug(Card(total=2 * GIB), Card(total=2 * GIB))
        self.rig.add_backend()
        tiny.poison(shutil.copyfile(embedding, home / "embedder.gguf"), f"▁{POISON}")
        tiny.write_model(home / "seeing.gguf", words=tiny.TILE_WORDS)
        tiny.write_projector(home / "projector.gguf", kind="idefics3")
        self.renew_certificate()

    def renew_certificate(self) -> str:
        issued = trustme.CA().issue_cert("127.0.0.1")
        issued.private_key_pem.write_to_path(self._home / "server.key")
        issued.cert_chain_pems[0].write_to_path(self._home / "server.crt")
        return issued.cert_chain_pems[0].bytes().decode()

    def config(self, context: int) -> str:
        """Room for three of the five models, so that they keep evicting one another."""
        chat = json.dumps(str(self._chat))
        return f"""
[server]
max_loaded_models = 3
tls_certificate = "server.crt"
tls_key = "server.key"
{self.rig.config}
[defaults]
threads = 1
reserve = 0
[models]
first = {{ source = {chat}, context = {context}, devices = ["cuda:1"] }}
second = {{ source = {chat}, context = 256 }}
embedder = {{ source = "./embedder.gguf", placement = "cpu" }}
seeing = {{ source = "./seeing.gguf", projector = "projector.gguf", context = 1024 }}
{standin("upstream", f"take={64 * MIB}", keys='memory = "64MiB"')}devices = ["cuda:0"]
"""
