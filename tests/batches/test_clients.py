"""Files and batches through the official clients."""

import json
from pathlib import Path

import anthropic
import openai
import pytest
from anthropic.types.messages import MessageBatch, MessageBatchIndividualResponse
from openai.types import Batch, FileObject

from moorage.plugins.apis.batches.settings import BatchSettings
from moorage.sdk.testing import LiveServer, wait_until
from tests.batches.support import CHAT, User, body, jsonl, line, text_of
from tests.toy import Toy

CONFIG = """
[server]
api_keys = [
  { key = "ann-secret", name = "ann", admin = true },
  { key = "bob-secret", name = "bob", models = ["nick"] },
  { key = "cat-secret", name = "cat" },
  { key = "dan-secret", name = "dan" },
  { key = "eve-secret", name = "Ève", tokens_per_day = 100 },
]
[limits]
body = "64KiB"
[plugins.batches]
upload = "300KiB"
lines = 50
disk_per_key = "1MiB"
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    toy = Toy(tmp_path_factory.mktemp("toy"))
    config = CONFIG + toy.model("toy", "aliases = ['nick']") + toy.model("other")
    with LiveServer(config, tmp_path_factory.mktemp("home"), toy.env) as server:
        yield server


@pytest.fixture(scope="module")
def ann(server):
    return User(server, "ann-secret")


@pytest.fixture(scope="module")
def bob(server):
    return User(server, "bob-secret")


def test_a_batch_is_answered_in_the_order_of_its_file(ann):
    started = ann.start([line(f"n{n}", f"text {9 - n}") for n in range(10)], metadata={"run": "7"})
    batch, results, _ = ann.finish(started)
    assert [(each["custom_id"], text_of(each)) for each in results] == [
        (f"n{n}", f"text {9 - n}") for n in range(10)
    ]
    Batch.model_validate(batch.to_dict(), strict=True)
    assert (batch.status, batch.model, batch.metadata, batch.error_file_id) == (
        "completed",
        "toy",
        {"run": "7"},
        None,
    )
    assert batch.request_counts.to_dict() == {"total": 10, "completed": 10, "failed": 0}
    assert (batch.usage.input_tokens, batch.usage.output_tokens) == (60, 10)
    output = FileObject.model_validate(ann.files.retrieve(batch.output_file_id).to_dict(), strict=True)
    assert (output.purpose, output.bytes) == ("batch_output", len(ann.files.content(output.id).content))


@pytest.mark.parametrize(
    ("endpoint", "asked"),
    [
        ("/v1/completions", {"prompt": "hi"}),
        ("/v1/embeddings", {"input": "hi"}),
        ("/v1/responses", {"input": "hi"}),
    ],
)
def test_a_line_gets_what_its_endpoint_would_have_given(server, ann, endpoint, asked):
    asked = {"model": "toy", **asked}
    batch, (result,), _ = ann.finish(
        ann.start([{"custom_id": "a", "url": endpoint, "body": asked}], endpoint)
    )
    direct = server.http.post(endpoint, json=asked, headers={"x-api-key": "ann-secret"}).json()
    reply = result["response"]["body"]
    assert reply.keys() == direct.keys() and batch.usage.input_tokens == 2
    assert all(reply.get(name) == direct.get(name) for name in ("choices", "data", "usage"))


def test_a_line_is_stored_as_a_response_only_if_it_asks(server, ann):
    asked = {"model": "toy", "input": "hi"}
    lines = [{"custom_id": "a", "body": asked}, {"custom_id": "b", "body": asked | {"store": True}}]
    _, results, _ = ann.finish(ann.start(lines, "/v1/responses"))
    paths = [f"/v1/responses/{result['response']['body']['id']}" for result in results]
    assert [server.http.get(path, headers={"x-api-key": "ann-secret"}).status_code for path in paths] == [
        404,
        200,
    ]


def test_a_line_may_be_answered_with_a_list(serve, rerank_model):
    user = User(serve(f"[models.marco]\nsource = '{rerank_model}'"))
    asked = {"model": "marco", "query": "boat", "texts": ["ship", "shop"]}
    _, (result,), _ = user.finish(user.start([{"custom_id": "a", "body": asked}], "/v1/rerank"))
    assert {each["index"] for each in result["response"]["body"]} == {0, 1}


def test_a_bad_line_fails_alone_and_names_itself(ann):
    faults = {
        "not valid JSON": b'{"custom_id": "cut\n',
        "no object": b"[]\n",
        '"custom_id" is missing': jsonl([{"body": body("hi")}]),
        "An earlier request": jsonl([line("good", "again")]),
        '"url" is "/v1/embeddings"': jsonl([line("url", "hi") | {"url": "/v1/embeddings"}]),
        '"body" is required': jsonl([{"custom_id": "bare"}]),
        "cannot be streamed": jsonl([line("stream", "hi", stream=True)]),
        '"temperature" is not valid': jsonl([line("hot", "hi", temperature="hot")]),
        '"nowhere"': jsonl([line("lost", "hi", "nowhere")]),
        "over the limit of 64 KiB": jsonl([line("long", "x" * 70_000)]),
    }
    data = jsonl([line("good", "first")]) + b"".join(faults.values()) + jsonl([line("odd", "last", colour=1)])
    batch, results, failures = ann.finish(ann.start(data))
    assert [text_of(each) for each in results] == ["first", "last"] and '"colour"' in results[1]["warning"]
    assert (batch.status, batch.request_counts.failed) == ("completed", len(faults))
    for number, (words, failure) in enumerate(zip(faults, failures, strict=True), 2):
        error = failure["response"]["body"]["error"]
        assert error["message"].startswith(f"Line {number}: ") and words in error["message"]
    assert (failures[8]["custom_id"], failures[8]["response"]["status_code"]) == ("lost", 404)


@pytest.mark.parametrize(
    ("encoding", "ending"),
    [("utf-8-sig", "\r\n"), ("utf-8", "\n\n \t\n"), ("utf-8", "\r"), ("utf-16", "\r\n")],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(ann, encoding, ending):
    texts = ["naïve", "one\u2028line"]
    data = ending.join(json.dumps(line(text, text), ensure_ascii=False) for text in texts).encode(encoding)
    batch, results, failures = ann.finish(ann.start(data))
    assert [text_of(each) for each in results] == texts and not failures and "warning" not in results[0]
    assert ann.files.content(batch.input_file_id).content == data


def test_a_message_batch_is_answered_and_deleted(ann):
    requests = [
        {"custom_id": "good", "params": body("hello")},
        {"custom_id": "bad", "params": {"model": "toy", "max_tokens": 1}},
    ]
    good, bad = results = ann.finish_messages(batch := ann.message_batches.create(requests=requests))
    for each in results:
        MessageBatchIndividualResponse.model_validate(each.to_dict())
    assert good.result.message.content[0].text == "hello"
    assert bad.result.error.error.message.startswith('requests[1]: "messages" is required.')
    counts = MessageBatch.model_validate(ann.message_batches.retrieve(batch.id).to_dict()).request_counts
    assert (counts.succeeded, counts.errored, counts.processing) == (1, 1, 0)
    assert ann.message_batches.delete(batch.id).id == batch.id
    with pytest.raises(anthropic.NotFoundError):
        ann.message_batches.retrieve(batch.id)


def test_half_an_emoji_does_not_cost_a_message_batch(server, ann):
    data = json.dumps({"requests": [{"custom_id": "cut", "params": body("a\ud83d")}]})
    made = server.http.post("/v1/messages/batches", content=data, headers={"x-api-key": "ann-secret"})
    (result,) = ann.finish_messages(MessageBatch(**made.json()))
    assert result.result.message.content[0].text == "a\ufffd"


def test_cancelling_keeps_what_was_answered_and_frees_the_model(server, ann):
    batch = ann.start([line("quick", "a"), *(line(f"slow{n}", "endless") for n in range(2))])
    ann.wait(batch, lambda batch: batch.request_counts.completed)
    assert ann.batches.cancel(batch.id).status == "cancelled"
    _, results, failures = ann.finish(batch)
    assert len(results) == 1 and [each["error"]["code"] for each in failures] == ["batch_cancelled"] * 2

    batch = ann.start_messages({"slow": "endless"})
    with pytest.raises(anthropic.BadRequestError, match="still in progress"):
        ann.message_batches.delete(batch.id)
    assert ann.message_batches.cancel(batch.id).request_counts.canceled == 1
    assert [each.result.type for each in ann.finish_messages(batch)] == ["canceled"]
    wait_until(
        lambda: (
            not server.http.get("/moorage/status", headers={"x-api-key": "ann-secret"}).json()["requests"]
        ),
        5,
    )


def test_lists_are_paged_even_while_their_items_are_deleted(server):
    cat = User(server, "cat-secret")
    batches = [cat.wait(cat.start([line("a", "hi")])) for _ in range(3)]
    assert [each.id for each in cat.batches.list(limit=2)] == [each.id for each in reversed(batches)]
    inputs = cat.files.list(purpose="batch", order="asc", limit=1)
    assert [each.id for each in inputs] == [each.input_file_id for each in batches]
    assert [cat.files.delete(each.id).deleted for each in cat.files.list(limit=2)] == [True] * 6
    assert not cat.files.list().data

    ids = [cat.start_messages({"a": "hi"}).id for _ in range(4)]
    assert [each.id for each in cat.message_batches.list(limit=3)] == ids[::-1]
    newer = cat.message_batches.list(before_id=ids[0], limit=2)
    assert [each.id for each in newer] == [ids[2], ids[1], ids[3]]


def test_files_and_batches_are_private_even_from_an_admin(server, ann, bob):
    batch, results, (refusal,) = bob.finish(bob.start([line("a", "hi", "nick"), line("b", "hi", "other")]))
    assert len(results) == 1 and refusal["response"]["status_code"] in (403, 404)
    messages = bob.start_messages({"a": "hi"})
    for attempt in (
        lambda: ann.batches.retrieve(batch.id),
        lambda: ann.batches.cancel(batch.id),
        lambda: ann.batches.create(input_file_id=batch.input_file_id, endpoint=CHAT, completion_window="24h"),
        lambda: ann.files.content(batch.output_file_id),
        lambda: ann.files.delete(batch.input_file_id),
        lambda: ann.message_batches.cancel(messages.id),
    ):
        with pytest.raises((openai.NotFoundError, anthropic.NotFoundError)):
            attempt()
    assert batch.id not in [each.id for each in ann.batches.list()]
    assert not any(b"-secret" in path.read_bytes() for path in server.home.glob("batches.db*"))


def test_no_line_is_more_urgent_than_background_work(ann):
    _, (result,), _ = ann.finish(ann.start([line("a", "hi", priority=-5)]))
    assert "priority is 100, not -5" in result["warning"]


def test_a_spent_quota_holds_a_batch_up_and_cuts_no_reply(server):
    eve = User(server, "eve-secret")
    batch = eve.wait(eve.start([line("long", "count 500")]), lambda batch: batch.waiting)
    assert "100 tokens for today" in batch.waiting and batch.request_counts.completed == 0
    with pytest.raises(openai.RateLimitError):
        eve.openai.chat.completions.create(**body("hi"))
    assert eve.batches.cancel(batch.id).waiting is None


def test_the_manual_states_each_limit():
    page = (Path(__file__).parents[2] / "docs/batches.md").read_text("utf-8")
    assert [name for name in BatchSettings.__struct_fields__ if f"`{name}`" not in page] == []


def test_each_limit_refuses_with_its_name(server, ann):
    many = {str(n): "hi" for n in range(51)}
    for words, attempt in (
        ("raise `upload`", lambda: ann.upload(b"x" * 400_000)),
        ("raise `upload`", lambda: ann.start_messages({"a": "x" * 400_000})),
        ("over 50 requests", lambda: ann.start([line(name, "hi") for name in many])),
        ("over 50 requests", lambda: ann.start_messages(many)),
        ("has no requests", lambda: ann.start(b"\n\n")),
        ('The choices are "batch"', lambda: ann.files.create(file=b"{}", purpose="fine-tune")),
        ('"/v1/moderations", which is not', lambda: ann.start([], "/v1/moderations")),
        ('"limit" is not valid', lambda: ann.batches.list(limit=0)),
    ):
        with pytest.raises((openai.APIStatusError, anthropic.APIStatusError)) as refusal:
            attempt()
        assert (
            refusal.value.status_code in (400, 413)
            and words in refusal.value.response.json()["error"]["message"]
        )
    assert server.http.post("/v1/files", json={}, headers={"x-api-key": "ann-secret"}).status_code == 400


def test_a_full_disk_refuses_uploads_and_holds_a_batch_until_there_is_room(server):
    dan = User(server, "dan-secret")
    files = [dan.upload(b"x" * 300_000) for _ in range(3)]
    with pytest.raises(openai.APIStatusError, match="raise `disk_per_key`"):
        dan.upload(b"x" * 300_000)
    batch = dan.start([line(str(n), "count 3000", max_tokens=3000) for n in range(40)])
    batch = dan.wait(batch, lambda batch: batch.waiting)
    assert "over 1 MiB" in batch.waiting and batch.request_counts.completed < 40
    for file in files:
        dan.files.delete(file.id)
    assert dan.wait(batch).request_counts.completed == 40


def test_batches_and_files_expire(ann):
    file = ann.upload(b"{}", expires_after={"anchor": "created_at", "seconds": 1})
    batch, _, (failure,) = ann.finish(ann.start([line("slow", "endless")], completion_window="1s"))
    assert (batch.status, failure["error"]["code"]) == ("expired", "batch_expired")
    with pytest.raises(openai.NotFoundError):
        ann.files.retrieve(file.id)


@pytest.mark.slow
def test_a_line_that_crashes_the_model_fails_alone(ann):
    lines = [*(line(f"n{n}", "endless", max_tokens=20) for n in range(3)), line("poison", "crash")]
    _, results, (failure,) = ann.finish(ann.start(lines))
    assert len(results) == 3 and failure["custom_id"] == "poison" and "crashed" in failure["error"]["message"]
