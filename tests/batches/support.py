"""The official clients, with the few steps that every test takes."""

import json

import anthropic
import openai

from moorage.sdk.testing import wait_until

CHAT = "/v1/chat/completions"


def body(text, model="toy", **fields):
    return {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 1000, **fields}


def line(name, text, model="toy", **fields):
    return {"custom_id": name, "method": "POST", "url": CHAT, "body": body(text, model, **fields)}


def jsonl(lines):
    return "".join(f"{json.dumps(each)}\n" for each in lines).encode()


def text_of(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]


class User:
    def __init__(self, server, key="none"):
        self.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)
        self.files, self.batches = self.openai.files, self.openai.batches
        self.message_batches = self.anthropic.messages.batches

    def upload(self, lines, **fields):
        data = lines if isinstance(lines, bytes) else jsonl(lines)
        return self.files.create(file=("in.jsonl", data), purpose="batch", **fields)

    def start(self, lines, endpoint=CHAT, completion_window="24h", **fields):
        return self.batches.create(
            input_file_id=self.upload(lines).id,
            endpoint=endpoint,
            completion_window=completion_window,
            **fields,
        )

    def start_messages(self, texts, **fields):
        requests = [{"custom_id": name, "params": body(text, **fields)} for name, text in texts.items()]
        return self.message_batches.create(requests=requests)

    def wait(self, batch, condition=lambda batch: batch.status != "in_progress"):
        return wait_until(lambda: condition(found := self.batches.retrieve(batch.id)) and found, 60)

    def read(self, file_id):
        return (
            [json.loads(each) for each in self.files.content(file_id).content.splitlines()] if file_id else []
        )

    def finish(self, batch):
        """The batch once it has ended, its results, and its failures."""
        batch = self.wait(batch)
        return batch, self.read(batch.output_file_id), self.read(batch.error_file_id)

    def finish_messages(self, batch):
        wait_until(lambda: self.message_batches.retrieve(batch.id).processing_status == "ended", 60)
        return list(self.message_batches.results(batch.id))
