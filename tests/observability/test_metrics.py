import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from moorage.sdk.testing import wait_until
from tests.core import talk


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return lambda name, **labels: sum(
        s.value for s in samples if s.name == f"moorage_{name}" and labels.items() <= s.labels.items()
    )


def test_metrics_follow_what_the_server_did(serve, toy):
    models = toy.model("a", bytes=1000) + toy.model("b", "parallel = 1", bytes=2000)
    server = serve(talk.LEAN + "max_loaded_models = 1\n" + talk.TOY_ONLY + models, toy.env)
    talk.chat(server, "a", "count 5")
    talk.chat(server, "invented-by-a-client", "a private matter")
    with talk.streaming(server, "b", "endless") as events:
        talk.until(events, "text")  # It has the only slot.
        with talk.streaming(server, "b", "queued"):
            wait_until(lambda: scrape(server)("queue_depth"))
            value = scrape(server)
    assert (
        value("requests_total", model="a", outcome="ok") == value("requests_total", outcome="not_found") == 1
    )
    assert (value("prompt_tokens_total", model="a"), value("generated_tokens_total", model="a")) == (7, 5)
    assert value("first_token_seconds_count", model="a") == 1
    assert (value("requests_running"), value("queue_depth")) == (1, 1)
    assert (value("loads_total", cause="request"), value("unloads_total", cause="evicted")) == (2, 1)
    assert value("model_memory_bytes", device="cpu", part="weights") == 2000
    assert value("model_not_wholly_on_gpus", model="b") == value("device_usable", device="cpu") == 1
    text = server.http.get("/metrics").text
    assert "private" not in text and "invented" not in text
    documented = re.findall(
        r"^\| `((?:moorage_|vllm:)\w+)`", (Path(__file__).parents[2] / "docs/server.md").read_text(), re.M
    )
    served = re.findall(r"^# TYPE (\S+)", text, re.M)
    assert set(documented) == {name for name in served if not name.endswith("_created")}
