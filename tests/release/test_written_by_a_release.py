"""A home that the release of commit 1199e00 writes, by running that release's own code, opens whole today."""

import json
import time

import pytest

from moorage.sdk.testing import LiveServer
from tests.auth.test_limits import key
from tests.auth.test_usage import rows
from tests.core import talk
from tests.engine import tiny
from tests.library.ollama_files import put_in_store
from tests.library.test_translation import gemma3
from tests.release import history

KEYS = """api_keys = [
  { key = "spent", name = "spent", tokens_per_day = 50 },
  { key = "thrifty", name = "thrifty", tokens_per_day = 5000 },
]
"""


def complete(server, name, model="m"):
    body = {"model": model, "prompt": "a prompt that is worth caching " * 3, "max_tokens": 1}
    return server.http.post("/v1/completions", json=body, headers=key(name))


def test_the_counts_in_usage_json_are_taken_over_once(toy, tmp_path):
    usage = {"version": 1, "day": int(time.time() // 86400), "tokens": {"spent": 50, "thrifty": 7}}
    for _ in range(2):  # as if a server of the release had written it again
        (tmp_path / "usage.json").write_text(json.dumps(usage))
        with LiveServer(talk.LEAN + KEYS + talk.TOY_ONLY + toy.model("m"), tmp_path, toy.env) as server:
            assert [complete(server, name).status_code for name in ("spent", "thrifty")] == [429, 200]
    assert rows(tmp_path) == [("spent", "", 0, 50, 0), ("thrifty", "", 0, 7, 0), ("thrifty", "m", 2, 186, 2)]
    assert not (tmp_path / "usage.json").exists()


@pytest.mark.slow
def test_its_quotas_prefixes_translations_and_models_open_whole(tmp_path_factory, tmp_path):
    release = history.install(tmp_path_factory.mktemp("release"))
    home, weights = tmp_path / "home", tiny.write_model(tmp_path / "m.gguf")
    put_in_store(home / "ollama", "gemma", gemma3(tmp_path))
    (tmp_path / "Modelfile").write_text(f"FROM {weights}\nSYSTEM Say arr.")
    config = f"{talk.LEAN}{KEYS}[models.m]\nprefix_cache_disk = '1GiB'\n"
    config += f"[models.tuned]\nsource = '{weights}'\nprefix_cache_disk = '1GiB'\nparallel = 2\n"
    config += f"adapters = [{{ path = '{tiny.write_adapter(tmp_path / 'lora.gguf')}', scale = 2 }}]"
    with LiveServer(config, home, release) as old:
        assert old.cli("create", "m", "-f", tmp_path / "Modelfile").returncode == 0
        assert [complete(old, name).status_code for name in ("spent", "spent", "thrifty")] == [200, 429, 200]
        assert [complete(old, "thrifty", model).status_code for model in ("gemma", "tuned")] == [200, 200]
    assert (home / "usage.json").exists(), "it was the release that ran"
    blobs = {path: path.stat().st_mtime_ns for path in home.glob("models/blobs/*")}

    with LiveServer(config, home) as server:
        assert complete(server, "spent").status_code == 429
        for model in ("m", "tuned"):
            usage = complete(server, "thrifty", model).json()["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] > 80
        assert complete(server, "thrifty", "gemma").status_code == 200
        assert (
            server.http.post("/api/show", json={"model": "m"}, headers=key("thrifty")).json()["system"]
            == "Say arr."
        )
    assert {path: path.stat().st_mtime_ns for path in home.glob("models/blobs/*")} == blobs
