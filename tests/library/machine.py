"""A Moorage in the test's own process, with a home of its own."""

from functools import partial

from moorage.core.config import loading
from moorage.core.serving.host import CoreHost
from moorage.plugins.sources.library import upkeep
from moorage.plugins.sources.library.model_spec import read_modelfile
from moorage.sdk import Caller, reporting
from moorage.sdk.store import Name

LOCAL = Caller(request_id="test", local=True, admin=True)
CLIENT = Caller(request_id="test")


class Machine:
    def __init__(self, home, config=""):
        home.mkdir(parents=True, exist_ok=True)
        self.home, self.store = home, home / "models"
        self.configure(config)

    def configure(self, config):
        self.config_path = self.home / "moorage.toml"
        self.config_path.write_text(config)
        self.host = CoreHost(loading.start(str(self.config_path), {"MOORAGE_HOME": str(self.home)}))

    async def pull(self, reference, caller=LOCAL):
        return [step async for step in self.host.fetch(reference, caller)]

    async def create(self, name, modelfile, quantization=None):
        path = self.home.parent / "Modelfile"
        path.write_text(modelfile)
        spec = read_modelfile(path)
        spec.quantization = quantization
        work = partial(upkeep.create, self.host, LOCAL, Name.require(name), spec)
        return [step.status async for step in reporting(work)]

    async def copy(self, source, target):
        await upkeep.copy(self.host, LOCAL, source, Name.require(target))

    async def remove(self, reference):
        return await upkeep.remove(self.host, LOCAL, reference)

    async def find(self, reference, caller=LOCAL):
        return await self.host.resolve(reference, caller)

    async def listed(self):
        return {model.name: model for model in await self.host.models()}

    async def preview(self, reference, folder):
        folder.mkdir()
        return await self.host.plugins.call_first(
            "moorage_preview_model",
            host=self.host,
            reference=reference,
            allowed_hosts=None,
            folder=str(folder),
        )

    def blobs(self):
        return {path.name for path in self.store.glob("blobs/*")}
