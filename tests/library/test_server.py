"""The routes and commands, with real clients and a real server."""

import contextlib
import json
import os
import socket
import subprocess

import httpx
import ollama
import pytest

from moorage.sdk.testing import LiveServer, run_cli, wait_until
from tests.library.samples import files_in, snapshot, write_checkpoint, write_gguf, write_shards
from tests.library.sources import Cdn, Hub, Registry, Reply, sha256

CONFIG = """
[server]
pull_hosts = ["hf.co", "registry.ollama.ai"]  # both are led to stand-ins below
[defaults]
threads = 1
context = 256
options = {{ num_predict = 6, temperature = 0 }}
[plugins.library]
ollama_stores = [{theirs}]
retries = 0
[plugins.huggingface]
endpoint = "{hub.url}"
use_cache = false
[plugins.registry]
mirror = "{registry.url}"
"""


@pytest.fixture(scope="module")
def sources():
    with contextlib.ExitStack() as stack:
        cdn = stack.enter_context(contextlib.closing(Cdn()))
        yield [stack.enter_context(contextlib.closing(kind(cdn))) for kind in (Registry, Hub)]


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return tmp_path_factory.mktemp("ollama")


@pytest.fixture(scope="module")
def server(sources, theirs, tmp_path_factory):
    config = CONFIG.format(registry=sources[0], hub=sources[1], theirs=json.dumps(str(theirs)))
    with LiveServer(config, tmp_path_factory.mktemp("home")) as live:
        yield live
        assert not any("Traceback" in str(line) for line in live.log())


@pytest.fixture
def client(server):
    return ollama.Client(server.url)


def names(server):
    return {model["name"] for model in server.http.get("/api/tags").json()["models"]}


def test_the_python_client_pulls_copies_and_deletes(server, client, sources, small):
    sources[0].publish("pulled:latest", ("model", small))
    steps = list(client.pull("pulled", stream=True))
    assert (steps[0].status, steps[-1].status) == ("pulling manifest", "success")
    assert (f"sha256:{sha256(small)}", len(small), len(small)) in {
        (s.digest, s.completed, s.total) for s in steps
    }
    assert client.pull("pulled").status == "success"
    assert client.copy("pulled", "copied").status == "success"
    assert client.delete("pulled").status == "success"
    assert names(server) & {"pulled:latest", "copied:latest"} == {"copied:latest"}


def test_the_python_client_uploads_and_creates(server, client, tmp_path):
    files = {path.name: client.create_blob(path) for path in reversed(write_shards(tmp_path))}
    client.create("made", files=files, system="Be brief.", parameters={"top_k": 3}, license=["A", "B"])
    client.create("derived", from_="made", messages=[{"role": "user", "content": "hi"}])
    card = server.http.get("/moorage/models", params={"name": "derived"}).json()
    assert [file[-64:] for file in card["files"]] == [files[name][-64:] for name in sorted(files)]
    assert (card["system"], card["options"]["top_k"], card["license"]) == ("Be brief.", 3, "A\nB")
    assert "MESSAGE user hi" in client.show("derived").modelfile

    del files["m-00002-of-00003.gguf"]
    with pytest.raises(ollama.ResponseError, match="00002-of-00003 is missing"):
        client.create("half", files=files)


def test_a_blob_is_stored_only_under_its_own_digest(server):
    path = f"/api/blobs/sha256:{sha256(b'content')}"
    assert server.http.post(path, content=b"other").status_code == 400
    assert server.http.head(path).status_code == 404
    assert [server.http.post(path, content=b"content").status_code for _ in range(2)] == [201, 200]
    assert server.http.head(path).status_code == 200
    assert server.http.post("/api/blobs/sha256:..", content=b"x").status_code == 400


def test_an_upload_may_be_larger_than_the_body_limit(server):
    data = bytes(33 * 2**20)
    assert server.http.post(f"/api/blobs/sha256:{sha256(data)}", content=data).status_code == 201


@pytest.mark.parametrize(
    ("route", "body", "status", "complaint"),
    [
        ("POST /api/push", {"model": "m"}, 501, "not supported"),
        ("POST /api/pull", {}, 400, "required"),
        ("POST /api/pull", {"model": "{registry}/library/m"}, 403, "pull_hosts"),
        ("POST /api/pull", {"model": "absent", "stream": False}, 404, "no model"),
        ("POST /api/create", {"model": "m"}, 400, "`from` and `files`"),
        ("POST /api/create", {"model": "../m", "from": "x"}, 400, "not a valid model name"),
        ("POST /api/create", {"model": "m", "modelfile": "FROM x"}, 400, "not supported"),
        ("POST /api/create", {"model": "m", "files": {"m.gguf": "sha256:../../x"}}, 400, "not a digest"),
        (
            "POST /api/create",
            {"model": "m", "files": {"m.gguf": f"sha256:{'0' * 64}"}},
            400,
            "not been uploaded",
        ),
        ("POST /api/create", {"model": "m", "from": "x", "parameters": {"top_kk": 1}}, 400, '"top_k"'),
        ("POST /api/create", {"model": "m", "from": "x", "quantize": "q9"}, 400, "Q4_K_M"),
        ("POST /api/copy", {"source": "absent", "destination": "m"}, 404, "not found"),
        ("DELETE /api/delete", {"name": "absent"}, 404, "not found"),
    ],
)
def test_a_bad_request_gets_its_status_and_cause(server, sources, route, body, status, complaint):
    reply = server.http.request(
        *route.split(), content=json.dumps(body).replace("{registry}", sources[0].host)
    )
    assert (reply.status_code, complaint in reply.json()["error"]) == (status, True), reply.text


def test_a_client_cannot_make_a_model_of_a_path(server, tmp_path):
    path = str(write_gguf(tmp_path / "private.gguf"))
    assert server.http.post("/api/create", json={"model": "stolen", "from": path}).status_code == 404
    assert server.http.post("/api/copy", json={"source": path, "destination": "stolen"}).status_code == 404
    assert server.http.get("/moorage/models", params={"name": path}).status_code == 404


def test_a_pull_that_fails_midway_ends_with_an_error(server, sources, small):
    sources[0].publish("failing:latest", ("model", small), ("system", b"unreachable"))
    sources[0].fault = lambda seen, reply: Reply(500) if "/failing/blobs/" in seen.path else reply
    lines = server.http.post("/api/pull", json={"name": "failing"}).text.splitlines()
    assert "500" in json.loads(lines[-1])["error"]
    assert "failing:latest" not in names(server)


def test_what_create_does_not_honour_is_said(server, client, tmp_path):
    files = {"m.gguf": client.create_blob(write_gguf(tmp_path / "m.gguf"))}
    body = {"model": "warned", "files": files, "renderer": "qwen3", "parameters": {"num_keep": 4}}
    reply = server.http.post("/api/create", json=body)
    last = json.loads(reply.text.splitlines()[-1])
    assert (last["status"], len(last["warnings"])) == ("success", 2)
    assert "num_keep" in reply.headers["X-Moorage-Warning"]


@pytest.mark.parametrize("template", ["{{ if .Prompt }}", "{% for m in messages %}"])
def test_a_template_that_does_not_parse_is_not_stored(server, client, tmp_path, template):
    files = {"m.gguf": client.create_blob(write_gguf(tmp_path / "m.gguf"))}
    with pytest.raises(ollama.ResponseError, match=r"chat template.*line 1"):
        client.create("unparsed", files=files, template=template)
    assert "unparsed:latest" not in names(server)


def test_a_model_is_planned_before_it_is_downloaded(server, client, sources, tmp_path):
    reference = sources[1].publish("o/planned", files_in(write_checkpoint(tmp_path / "m")))
    before = server.http.post("/moorage/plan", json={"model": reference}).json()
    assert (before["fits"], f"{reference}:latest" in names(server)) == (True, False)
    client.pull(reference)
    assert server.http.post("/moorage/plan", json={"model": reference}).json()["devices"] == before["devices"]


def test_commands_work_with_no_server(server, sources, small, tmp_path):
    def moorage(*args):
        return run_cli(*args, home=tmp_path, config=server.config_path)

    sources[0].publish("base:latest", ("model", small))
    (tmp_path / "Modelfile").write_text("FROM base\nSYSTEM Be \x1b[31mbrief.\nRENDERER x")
    created = moorage("create", "mine", "-f", tmp_path / "Modelfile")
    assert (created.stdout, "RENDERER, on line 3" in created.stderr) == ("Created mine:latest\n", True)
    assert "Be \ufffd[31mbrief." in moorage("show", "mine").stdout
    removed = moorage("rm", "absent", "base")
    assert (removed.returncode, removed.stdout) == (1, "Removed base\n")
    assert "mine:latest" in [
        model["name"] for model in json.loads(moorage("list", "--json").stdout)["models"]
    ]


def test_commands_use_a_server_whose_store_is_another(server, tmp_path):
    def moorage(*args):
        return run_cli(*args, home=tmp_path, env={"MOORAGE_HOST": server.url})

    write_gguf(tmp_path / "m.gguf", architecture="deepseekocr")
    write_gguf(tmp_path / "fine.gguf", seed=7)
    (tmp_path / "Modelfile").write_text("FROM ./m.gguf")
    assert "layout of Ollama's own" in moorage("create", "far", "-f", tmp_path / "Modelfile").stderr
    (tmp_path / "Modelfile").write_text("FROM ./fine.gguf\nPARAMETER seed 5")
    assert moorage("create", "far", "-f", tmp_path / "Modelfile").returncode == 0
    assert "far:latest" in names(server)
    assert ["seed", "5"] in [
        line.split() for line in moorage("show", "far", "--parameters").stdout.splitlines()
    ]
    assert not (tmp_path / "models").exists()


def test_list_marks_what_cannot_load(tmp_path):
    write_gguf(tmp_path / "folder" / "theirs.gguf", architecture="deepseekocr")
    listing = run_cli(
        "list", "theirs", home=tmp_path, config='[plugins.library]\nfolders = ["folder"]'
    ).stdout
    assert "cannot load (layout_unsupported)" in listing
    assert "moorage pull hf.co/" in listing


@pytest.fixture
def ollama_cli(tools, tmp_path):
    """Runs the real program against the server at a URL, and gives what it printed."""
    program = tools("ollama")

    def run(url, *args):
        environment = {"HOME": str(tmp_path), "PATH": os.defpath, "OLLAMA_HOST": url}
        done = subprocess.run(
            [program, *args],
            env=environment,
            input="",
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_ollamas_command_line_manages_and_runs_models(server, ollama_cli, chat_model, tmp_path):
    (tmp_path / "Modelfile").write_text(f"FROM {chat_model}\nSYSTEM Answer briefly.\nPARAMETER top_k 5")
    ollama_cli(server.url, "create", "smol", "-f", tmp_path / "Modelfile")
    ollama_cli(server.url, "cp", "smol", "twin")
    assert {"smol:latest", "twin:latest"} <= set(ollama_cli(server.url, "list").split())
    assert {"llama", "Q8_0", "top_k", "briefly."} <= set(ollama_cli(server.url, "show", "twin").split())
    assert "capital of France" in ollama_cli(server.url, "run", "twin", "What is the capital of France?")
    assert "twin:latest" in ollama_cli(server.url, "ps")
    ollama_cli(server.url, "stop", "twin")
    assert "twin" not in ollama_cli(server.url, "ps")
    ollama_cli(server.url, "rm", "smol", "twin")
    assert not names(server) & {"smol:latest", "twin:latest"}


@contextlib.contextmanager
def real_ollama(program, store, home):
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{free.getsockname()[1]}"
    environment = {"HOME": str(home), "OLLAMA_HOST": url, "OLLAMA_MODELS": str(store), "OLLAMA_NO_CLOUD": "1"}
    environment["HTTPS_PROXY"] = url  # whatever it might ask of its makers goes no further than itself

    def answers():
        with contextlib.suppress(httpx.TransportError):
            return httpx.head(url, trust_env=False).is_success

    with subprocess.Popen([program, "serve"], env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(answers)
            yield url
        finally:
            process.terminate()


def test_a_store_that_ollama_wrote_is_served_and_left_as_it_was(
    server, client, tools, ollama_cli, theirs, chat_model, tmp_path
):
    turns = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    template = turns + "<|im_start|>assistant\n"
    (tmp_path / "Modelfile").write_text(
        f'FROM {chat_model}\nTEMPLATE """{template}"""\nPARAMETER stop France'
    )
    with real_ollama(tools("ollama"), theirs, tmp_path) as url:
        ollama_cli(url, "create", "theirs", "-f", tmp_path / "Modelfile")
        (original,) = ollama.Client(url).list().models
    before = snapshot(theirs)

    served = next(model for model in client.list().models if model.model == "theirs:latest")
    assert (served.digest, served.size) == (original.digest, original.size)
    reply = client.chat(
        "theirs", [{"role": "user", "content": "What is the capital of France?"}], keep_alive=0
    )
    assert reply.message.content == "The capital of "
    with pytest.raises(ollama.ResponseError, match="in place"):
        client.delete("theirs")
    client.copy("theirs", "ours")
    client.delete("ours")
    assert snapshot(theirs) == before
