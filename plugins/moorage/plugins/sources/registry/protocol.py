"""The registry protocol: Docker's, with Ollama's layers."""

import contextlib
import re
from collections.abc import AsyncIterator

import httpx
import msgspec

from moorage.sdk import Config, ForbiddenError, NotFoundError
from moorage.sdk.config import StoreSettings
from moorage.sdk.download import Client, RefusedError, Remote, SourceError
from moorage.sdk.gguf import DamagedError
from moorage.sdk.store import MAX_TEXT_BYTES, Layer, Manifest, Name, blob_name, digest_of

_OLLAMA_LIST = "application/vnd.ollama.manifest.list.v2+json"
_DOCKER_LIST = "application/vnd.docker.distribution.manifest.list.v2+json"


class _Grant(msgspec.Struct):
    token: str = ""
    access_token: str = ""


class Registry:
    """One model's corner of a registry."""

    def __init__(self, client: Client, name: Name) -> None:
        self.client, self._name = client, name
        self._base = f"{client.origin}/v2/{name.owner}/{name.model}"
        client.authenticate = self._anonymous_token

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, config: Config, origin: str, name: Name) -> AsyncIterator["Registry"]:
        async with Client(origin, StoreSettings.of(config)) as client:
            yield cls(client, name)

    async def manifest(self) -> tuple[Manifest, bytes]:
        try:
            data = await self._chosen(await self._read(f"manifests/{self._name.tag}"))
        except RefusedError as error:
            raise self._explain(error) from error
        manifest = Manifest.parse(data, self._name)
        if any(layer.path is not None for layer in manifest.everything()):
            cause = (
                f"The manifest of {self._name} names a file on this machine, which only Moorage's own may."
            )
            raise DamagedError(cause, "Do not trust this model.")
        manifest.check_servable(self._name)
        return manifest, data

    def remote(self, layer: Layer) -> Remote:
        stores = self.client.settings.foreign_stores()
        return Remote(
            url=f"{self._base}/blobs/{layer.digest}",
            digest=layer.digest,
            size=layer.size,
            label=layer.digest.removeprefix("sha256:")[:12],
            copies=tuple(store / "blobs" / blob_name(layer.digest) for store in stores),
        )

    async def _read(self, path: str) -> bytes:
        accepted = {"Accept": ", ".join((Manifest.MEDIA_TYPE, _OLLAMA_LIST, _DOCKER_LIST))}
        return (await self.client.read(f"{self._base}/{path}", MAX_TEXT_BYTES, accepted))[0]

    async def _chosen(self, data: bytes) -> bytes:
        """From a list of manifests, the one for llama.cpp. Anything else is given back as it is."""
        best = Manifest.choices(data, self._name)[0]
        if isinstance(best, bytes):
            return best
        try:
            data = await self._read(f"blobs/{best}")  # where Ollama keeps it
        except RefusedError:
            data = await self._read(f"manifests/{best}")  # where Docker does
        if digest_of(data) != best:
            raise SourceError(
                f"The manifest of {self._name} arrived damaged: its hash is wrong.", "Pull again."
            )
        return data

    def _explain(self, error: RefusedError) -> Exception:
        match error.details["status"]:
            case 404:
                return NotFoundError(
                    f'There is no model "{self._name}", here or at {self._name.host}.',
                    "`moorage list` shows the models here; name one on Hugging Face as hf.co/OWNER/REPO.",
                )
            case 401 | 403:
                return ForbiddenError(
                    f"{self._name} is private, or does not exist.",
                    "Moorage pulls public models only. Pull it with Ollama, and it is served from there.",
                )
            case 412:  # its way of saying that the model is newer than the client
                return SourceError(error.cause, "Upgrade Moorage, or get a GGUF of it from Hugging Face.")
        return error

    async def _anonymous_token(self, challenge: str) -> str:
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        realm = fields.pop("realm", "")
        # Following a realm elsewhere would let a registry aim this server at any address.
        if not realm.startswith(f"{self.client.origin}/") or not realm.isprintable():
            raise RefusedError(
                f"{self._name.host} asks for a login.", "Only public models can be pulled.", status=401
            )
        async with Client(self.client.origin, self.client.settings) as plain:
            data, _ = await plain.read(str(httpx.URL(realm).copy_merge_params(fields)), 64 * 1024)
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            grant = msgspec.json.decode(data, type=_Grant)
            if re.fullmatch(r"[!-~]+", token := grant.token or grant.access_token):
                return token
        raise SourceError(f"{self._name.host} gave no token when asked for one.", "Try again later.")
