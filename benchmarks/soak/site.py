"""The soak's server: its models, its simulated cards, its certificate and its config."""

import json
import shutil
from pathlib import Path

import trustme

from moorage.sdk import GIB, MIB
from moorage.sdk.testing import install_plugin
from moorage.sdk.testing.random_model import write_random
from moorage.sdk.testing.rig import Card, Rig
from tests.core.test_containment import WAYWARD
from tests.engine import tiny
from tests.engine.limited import SimulatedLimit
from tests.engine.test_ram_budget import HEAVY_CACHE
from tests.upstream.support import standin

MODELS = ("first", "second", "embedder", "seeing", "upstream", "heavy")
POISON = "zebra"


class Site:
    def __init__(self, home: Path, chat: Path, embedding: Path, limit: int) -> None:
        self._home, self._chat = home, chat.resolve()
        self.rig = Rig(home / "rig")
        self.rig.plug(Card(total=2 * GIB), Card(total=2 * GIB))
        self.rig.add_backend()
        tiny.poison(shutil.copyfile(embedding, home / "embedder.gguf"), f"▁{POISON}")
        tiny.write_model(home / "seeing.gguf", words=tiny.TILE_WORDS)
        tiny.write_projector(home / "projector.gguf", kind="idefics3")
        write_random(home / "heavy.gguf", HEAVY_CACHE)
        self.ram = SimulatedLimit(home / "limited", limit, interval=0.5)
        install_plugin(home / "plugins", "heap", Path(__file__).with_name("heap.py").read_text())
        self.environment = self.rig.environment | install_plugin(home / "plugins", "wayward", WAYWARD)
        self.renew_certificate()

    def renew_certificate(self) -> str:
        issued = trustme.CA().issue_cert("127.0.0.1")
        issued.private_key_pem.write_to_path(self._home / "server.key")
        issued.cert_chain_pems[0].write_to_path(self._home / "server.crt")
        return issued.cert_chain_pems[0].bytes().decode()

    def config(self, context: int) -> str:
        """Room for three of the six models, so that they keep evicting one another."""
        chat = json.dumps(str(self._chat))
        return f"""
[server]
max_loaded_models = 3
stall_timeout = 20
tls_certificate = "server.crt"
tls_key = "server.key"
{self.rig.config}{self.ram.config}
[defaults]
threads = 1
reserve = 0
[models]
first = {{ source = {chat}, context = {context}, devices = ["cuda:1"] }}
second = {{ source = {chat}, context = 256 }}
embedder = {{ source = "./embedder.gguf", placement = "cpu" }}
seeing = {{ source = "./seeing.gguf", projector = "projector.gguf", context = 1024 }}
heavy = {{ source = "./heavy.gguf", context = 512, placement = "cpu" }}
{standin("upstream", f"take={64 * MIB}", keys='memory = "64MiB"')}devices = ["cuda:0"]
"""
