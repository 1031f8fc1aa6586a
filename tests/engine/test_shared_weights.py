"""One copy of a model's weights serves every name for it, with each name's template and adapters."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import pytest
from gguf import GGUFReader

from moorage.sdk import GIB
from moorage.sdk.gguf import read_header
from moorage.sdk.testing import LiveServer, wait_until
from tests.core import talk
from tests.engine import tiny
from tests.engine.limited import SimulatedLimit

TUNED = [f"tuned-{number}" for number in range(8)]
PROMPT = "a prompt that is long enough to be worth caching "


def key(name):
    return {"Authorization": f"Bearer key-of-{name}-0123456789"}


def write_adapter(path, seed, **shape):
    """The same shapes as any other, with numbers of its own."""
    reader, random = (
        GGUFReader(tiny.write_adapter(path.with_suffix(".new"), **shape), "r+"),
        np.random.default_rng(seed),
    )
    for tensor in reader.tensors:
        tensor.data[:] = np.nan if seed == 404 else random.normal(0, 0.2, tensor.data.shape)
    reader.data.flush()
    path.with_suffix(".new").replace(path)


def config_with(rest=""):
    tuned = "\n".join(
        f'{name} = {{ source = "base", adapters = {{ path = "{name}.gguf" }} }}' for name in TUNED
    )
    bad = "\n".join(
        f'{name} = {{ source = "base", adapters = {{ path = "{name}.gguf" }} }}'
        for name in ("wide", "nan", "absent", "cut", "model", "retrained")
    )
    return f"""{talk.LEAN}api_keys = [
    {{ name = "admin", key = "key-of-admin-0123456789", admin = true }},
    {{ name = "guest", key = "key-of-guest-0123456789", models = ["tuned-1"] }},
]
[models]
base = {{ source = "base.gguf", threads = 1, parallel = 9, context = 2048, prefix_cache_disk = "1GiB" }}
curt = {{ source = "base", template = "Curt: {{{{ .Prompt }}}}", options.temperature = 0 }}
both = {{ source = "curt", adapters = [{{ path = "tuned-0.gguf" }}, {{ path = "tuned-1.gguf", scale = 0 }}] }}
pooled = {{ source = "base", pooling = "mean" }}
unfused = {{ source = "base", flash_attention = false, batch = 32 }}
unfused-nan = {{ source = "unfused", adapters = {{ path = "nan.gguf" }} }}
pooled-too.source = "pooled"
pooled-tuned = {{ source = "pooled", adapters = {{ path = "tuned-0.gguf" }} }}
{tuned}
{bad}
{rest}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    tiny.write_model(home / "base.gguf")
    for seed, name in enumerate((*TUNED, "retrained")):
        write_adapter(home / f"{name}.gguf", seed)
    write_adapter(home / "wide.gguf", 0, width=128)
    write_adapter(home / "nan.gguf", 404)
    tiny.write_model(home / "model.gguf")
    (home / "cut.gguf").write_bytes((home / "tuned-0.gguf").read_bytes()[:-1000])
    with LiveServer(config_with(), home) as live:
        live.http.headers.update(key("admin"))
        yield live


def complete(server, model, *, headers=None, **fields):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 1}
    return server.http.post(
        "/v1/completions", json=body | {"logit_bias": {"2": -100}} | fields, headers=headers
    )


def answer(server, model, **fields):
    """The log probabilities of the reply's tokens."""
    return (
        complete(server, model, **fields)
        .raise_for_status()
        .json()["choices"][0]["logprobs"]["token_logprobs"]
    )


def same(logprobs):
    return pytest.approx(logprobs, abs=2e-3)


def cached(server, model, **fields):
    return complete(server, model, **fields).json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def loaded(server, who="admin"):
    return {row["name"]: row for row in server.http.get("/api/ps", headers=key(who)).json()["models"]}


def stop(server, *names):
    for name in names:
        server.http.post("/moorage/unload", json={"model": name}).raise_for_status()


@contextmanager
def stopped(pid):
    """Holds a runner's requests where they are."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def weights_bytes(server):
    return sum(use["weights_bytes"] for use in loaded(server)["base"]["placement"]["devices"])


def test_eight_adapters_answer_at_once_from_one_copy_of_the_weights_each_as_it_would_alone(server):
    names, long = ["base", *TUNED], {"max_tokens": 100, "cache_prompt": False}
    alone = [answer(server, name, **long) for name in names]
    with ThreadPoolExecutor(len(names)) as threads:
        together = list(threads.map(lambda name: answer(server, name, **long), names))
    assert together == list(map(same, alone))
    assert len({round(each[0], 3) for each in alone}) == len(names)
    assert len({loaded(server)[name]["pid"] for name in names}) == 1


def test_a_table_inherits_from_its_source_and_keeps_a_template_of_its_own(server):
    def prompt(model):
        body = {"model": model, "prompt": "hi", "stream": False, "options": {"num_predict": 1}}
        tokens = server.http.post("/api/generate", json=body).json()["context"]
        return server.http.post("/detokenize", json={"model": model, "tokens": tokens}).json()["content"]

    assert ["Curt: hi" in prompt(name) for name in ("curt", "base", "both")] == [True, False, True]
    rows = loaded(server)
    assert rows["curt"]["pid"] == rows["base"]["pid"] and rows["both"]["context_length"] == 2048


def test_a_copy_shares_the_weights_only_where_it_would_be_loaded_alike(server):
    for name in ("copy", "twin"):
        server.http.post("/api/copy", json={"source": "base", "destination": name}).raise_for_status()
        assert answer(server, name) == same(answer(server, "base"))
    rows = loaded(server)
    assert rows["copy:latest"]["pid"] == rows["twin:latest"]["pid"] != rows["base"]["pid"]
    stop(server, "copy", "twin")


def test_an_embedder_has_a_load_for_each_set_of_adapters(server):
    def embed(model):
        return server.http.post("/api/embed", json={"model": model, "input": "a"}).json()["embeddings"][0]

    names = ("pooled-tuned", "pooled", "pooled-too")
    with ThreadPoolExecutor(3) as threads:
        tuned, plain, again = threads.map(embed, names)
    assert tuned != same(plain) == again
    assert len({loaded(server)[name]["pid"] for name in names}) == 2
    stop(server, *names)


def test_new_weights_are_loaded_once_for_all_their_names(server):
    names = ("base", "curt", "tuned-0")
    before = [answer(server, name) for name in names]
    loads = len(server.log("model_loaded"))
    tiny.write_model(server.home / "new.gguf", seed=1).replace(server.home / "base.gguf")
    with ThreadPoolExecutor(3) as threads:
        after = list(threads.map(lambda name: answer(server, name), names))
    assert all(old != same(new) for old, new in zip(before, after, strict=True))
    assert len(server.log("model_loaded")) == loads + 1


def test_lora_chooses_among_the_adapters_of_the_name(server):
    def with_lora(*scales):
        return answer(server, "both", lora=[{"id": at, "scale": scale} for at, scale in scales])

    listed = server.http.get("/lora-adapters?model=both").json()
    assert [(each["id"], each["scale"]) for each in listed] == [(0, 1), (1, 0)]
    assert with_lora() == same(answer(server, "tuned-0"))
    assert with_lora((1, 1)) == same(answer(server, "tuned-1"))
    assert with_lora((0, 0)) == same(answer(server, "base"))
    assert with_lora((0, 0.5)) != same(with_lora()) != with_lora((0, 1), (1, 1))
    refused = complete(server, "tuned-0", lora=[{"id": 1, "scale": 1}])
    assert refused.status_code == 400 and "has no adapter 1. Use an id from 0 to 0." in refused.text
    assert server.http.post("/lora-adapters", json=listed).status_code == 400


@pytest.mark.parametrize(
    "path",
    ["/completion", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat", "/moorage/chat"],
)
def test_every_route_that_generates_passes_lora_on(server, path):
    texts = {"/completion": {"prompt": "hi"}, "/v1/responses": {"input": "hi"}}
    body = {"model": "both"} | texts.get(path, {"messages": [{"role": "user", "content": "hi"}]})
    reply = server.http.post(path, json=body | {"max_tokens": 1, "lora": [{"id": 7, "scale": 1}]})
    assert "has no adapter 7" in reply.text


def test_a_prefix_serves_every_name_with_the_same_adapters_and_no_other_even_after_an_unload(server):
    def counts(*names):
        return [cached(server, name, prompt="kept apart " * 9) > 90 for name in names]

    assert counts("base", "tuned-0", "curt", "both") == [False, False, True, True]
    stop(server, *loaded(server))
    assert counts("both", "tuned-2", "base") == [True, False, True]


def test_an_adapter_is_counted_while_a_name_has_it(server):
    answer(server, "base")
    stop(server, *loaded(server).keys() - {"base"})
    bare = sum(tensor.size_bytes for tensor in read_header(server.home / "base.gguf").tensors)
    wait_until(lambda: weights_bytes(server) < bare + 1000)
    before, size = (
        weights_bytes(server),
        sum(t.size_bytes for t in read_header(server.home / "tuned-0.gguf").tensors),
    )
    for name in ("tuned-0", "both"):
        answer(server, name)
    assert weights_bytes(server) == before + 2 * size
    lines = server.http.get("/metrics").text.splitlines()
    assert sum(line.startswith("moorage_model_memory_bytes") and '"weights"' in line for line in lines) == 1


def test_each_name_has_its_own_keep_alive_and_the_weights_go_with_the_last(server):
    answer(server, "base")
    stop(server, *loaded(server).keys() - {"base"})
    pid = loaded(server)["base"]["pid"]
    for name, seconds in (("curt", 60), ("tuned-3", 0.05)):
        server.http.post("/moorage/load", json={"model": name, "keep_alive": seconds}).raise_for_status()
    wait_until(lambda: list(loaded(server)) == ["base", "curt"])
    assert loaded(server)["curt"]["shared_with"] == ["base"]
    stop(server, "base")
    assert [(row["pid"], row["shared_with"]) for row in loaded(server).values()] == [(pid, [])]
    stop(server, "curt")
    assert not loaded(server) and server.log("model_unloaded")[-1]["model"] == "curt"


def test_a_retrained_adapter_changes_the_answers_and_reloads_no_weights(server):
    answer(server, "base")
    before, pid, size = answer(server, "retrained"), loaded(server)["base"]["pid"], weights_bytes(server)
    write_adapter(server.home / "retrained.gguf", seed=5)
    assert "adapters were reloaded" in complete(server, "retrained").headers["x-moorage-warning"]
    assert before != same(answer(server, "retrained")) == answer(server, "tuned-5")
    stop(server, "tuned-5")
    wait_until(lambda: weights_bytes(server) <= size)
    assert loaded(server)["retrained"]["pid"] == pid


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("wide", "incorrect shape"),
        ("absent", "absent.gguf"),
        ("cut", "cut short"),
        ("nan", "number"),
        ("model", "not an adapter"),
    ],
)
def test_a_bad_adapter_fails_only_its_own_requests(server, name, cause):
    alone, pid = answer(server, "tuned-0"), loaded(server)["tuned-0"]["pid"]
    with ThreadPoolExecutor(2) as threads:
        beside, failed = threads.submit(answer, server, "tuned-0"), complete(server, name)
    assert failed.is_error and cause in failed.text
    assert beside.result() == same(alone) and loaded(server)["tuned-0"]["pid"] == pid
    assert name == "nan" or name not in loaded(server)


def test_an_adapter_that_overflows_leaves_nothing_in_the_cache_that_spoils_other_replies(server):
    """Without flash attention, as on a GPU, masked cells are multiplied too."""
    ask = partial(answer, server, "unfused", max_tokens=300, cache_prompt=False)
    alone = ask()
    with ThreadPoolExecutor(1) as threads:
        beside, failed = threads.submit(ask), complete(server, "unfused-nan", prompt=PROMPT * 4)
    assert "numbers overflow" in failed.text
    assert beside.result() == same(alone)
    assert complete(server, "unfused-nan").is_error
    assert complete(server, "unfused", prompt="a").is_success  # It is too short to overwrite those cells.
    stop(server, "unfused", "unfused-nan")


def test_a_reload_of_the_config_touches_only_the_names_that_it_changes(server):
    def reconfigure(rest):
        count = len(server.log("config_reloaded"))
        server.config_path.write_text(config_with(rest))
        server.process.send_signal(signal.SIGHUP)
        server.wait_for("config_reloaded", count + 1)

    answer(server, "base")
    pid = loaded(server)["base"]["pid"]
    for scale, like in ((1, "tuned-4"), (0, "base")):
        reconfigure(f'extra = {{ source = "base", adapters = {{ path = "tuned-4.gguf", scale = {scale} }} }}')
        assert answer(server, "extra") == same(answer(server, like))
    reconfigure("")
    wait_until(lambda: "extra" not in loaded(server))
    assert loaded(server)["base"]["pid"] == pid


def test_a_key_for_one_name_learns_nothing_of_the_others(server):
    stop(server, *loaded(server))
    answer(server, "curt")
    guest = key("guest")
    answer(server, "tuned-1", headers=guest)
    assert list(loaded(server, "guest")) == ["tuned-1"]
    seen = [server.http.get(path, headers=guest).text for path in ("/moorage/status", "/metrics", "/api/ps")]
    seen.append(server.http.post("/moorage/plan", json={"model": "tuned-1"}, headers=guest).text)
    assert server.http.get("/lora-adapters", headers=guest).json() == [
        {"id": 0, "path": "tuned-1.gguf", "scale": 1}
    ]

    body = {"model": "tuned-1", "prompt": "hi", "max_tokens": 2000, "stream": True, "logit_bias": {"2": -100}}
    with server.http.stream("POST", "/v1/completions", json=body, headers=guest) as reply:
        lines = reply.iter_lines()
        next(line for line in lines if line.startswith("data:"))
        os.kill(loaded(server)["curt"]["pid"], signal.SIGKILL)
        (error,) = (json.loads(line[5:]) for line in lines if "crashed" in line)
    assert 'model "tuned-1" crashed' in error["error"]["message"]
    assert "curt" not in " ".join([*seen, str(error)])


@pytest.mark.slow
def test_prefixes_leave_the_disk_whichever_of_their_names_loads_without_the_setting(tmp_path):
    tables = f"[models]\na.source = '{tiny.write_model(tmp_path / 'm.gguf')}'\nb.source = 'a'"
    counts = []
    for size, names in (("1GiB", "ab"), ("0", "b")):
        config = f"{talk.LEAN}[defaults]\nthreads = 1\nprefix_cache_disk = '{size}'\n{tables}"
        with LiveServer(config, tmp_path / "home") as server:
            for name in names:
                answer(server, name)
        counts.append(len(list(server.home.glob("cache/prefixes/*/*"))))
    assert counts[0] and not counts[1]


@pytest.mark.slow
def test_preloaded_names_all_come_back_after_a_crash(serve, tmp_path):
    tables = f"[models]\na.source = '{tiny.write_model(tmp_path / 'm.gguf')}'\nb.source = 'a'"
    server = serve(f"{talk.LEAN}[defaults]\nthreads = 1\npreload = true\n{tables}")
    os.kill(server.wait_for("model_shared")["pid"], signal.SIGKILL)
    server.wait_for("model_shared", 2)
    wait_until(lambda: not server.http.get("/moorage/status").json()["problems"])
    assert talk.loaded(server).keys() == {"a", "b"} and len(server.log("model_loaded")) == 2


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_adapters_make_room_and_one_that_fits_nowhere_leaves_the_model_loaded(serve, tmp_path):
    limit, model = SimulatedLimit(tmp_path / "root", GIB * 3 // 4), tiny.write_model(tmp_path / "m.gguf")
    config = (
        f"{talk.LEAN}[defaults]\nthreads = 1\nbatch = 8\n{limit.config}[models]\nbase.source = '{model}'\n"
    )
    for name, rank in {"a": 2**17, "b": 2**17, "c": 2**17, "huge": 2**19}.items():  # 256 MiB, and 1 GiB
        adapter = tiny.write_adapter(tmp_path / f"{name}.gguf", rank=rank)
        config += f"{name} = {{ source = 'base', adapters = {{ path = '{adapter}' }} }}\n"
    server = serve(config)
    with closing(limit.follow(server)):
        statuses = [
            complete(server, name, prompt="a", max_tokens=1).status_code for name in ("base", *"abca", "huge")
        ]
    assert statuses == [200] * 5 + [503] and len(server.log("model_loaded")) == 1
    assert limit.peak < GIB * 3 // 4


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_adapter_that_fits_only_in_a_new_plan_costs_one_reload_even_with_others_waiting(serve, tmp_path):
    limit, model = SimulatedLimit(tmp_path / "root", GIB), tiny.write_model(tmp_path / "m.gguf")
    adapter = tiny.write_adapter(tmp_path / "large.gguf", rank=2**18)  # 512 MiB
    defaults = "[defaults]\nthreads = 1\nbatch = 8\nparallel = 1\nprefix_cache_ram = 0"
    server = serve(f"""{talk.LEAN}{defaults}{limit.config}[models]
        base.source = '{model}'
        kept.source = 'base'
        dropped.source = 'base'
        tuned = {{ source = 'base', adapters = {{ path = '{adapter}' }} }}
        other = {{ source = 'tuned', parallel = 2 }}""")
    ask = partial(complete, server, prompt="a", max_tokens=1)
    assert all(ask(name).is_success for name in ("other", "base", "kept", "dropped"))
    used, rows, replies = tmp_path / "root/sys/fs/cgroup/memory.current", talk.loaded(server), []
    used.write_text(str(GIB * 3 // 4))
    with ThreadPoolExecutor(3) as threads, stopped(rows["other"]["pid"]):
        with stopped(rows["base"]["pid"]):
            for name in ("base", "tuned", "base"):
                replies.append(threads.submit(ask, name))
                talk.wait_for_requests(server, len(replies))
        server.wait_for("model_evicting")
        stop(server, "dropped")
        used.write_text("0")
    _, tuned, _ = (reply.result().raise_for_status() for reply in replies)
    assert "adapters did not fit" in tuned.headers["x-moorage-warning"]
    assert [line["model"] for line in server.log("model_loaded")] == ["other", "base", "tuned"]
    assert talk.loaded(server).keys() == {"base", "kept", "tuned"}
