"""A grammar never changes an answer that was already valid."""

import json

import jsonschema
import pytest

from benchmarks.quality.cases import parsed
from benchmarks.quality.facts import FACTS, in_json, schema_for

PERSON = {
    "type": "object",
    "properties": {
        "first_name": {"type": "string"},
        "age_in_years": {"type": "integer"},
        "hobbies": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["first_name", "age_in_years", "hobbies"],
}
ASKED = [(in_json(key, question), schema_for(key, answer)) for key, question, answer in FACTS[::4]]
ASKED.append(("Invent a person. Reply only in JSON, with first_name, age_in_years and hobbies.", PERSON))


def ask(server, prompt, model="granite", options=None, **fields):
    body = {"model": model, "messages": [{"role": "user", "content": prompt}], "stream": False, **fields}
    reply = server.http.post("/api/chat", json=body | {"options": {"num_predict": 60, **(options or {})}})
    return reply.raise_for_status().json()["message"]


@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "seed": 3}], ids=["greedy", "seeded"])
def test_a_free_reply_that_is_valid_is_the_reply_under_the_grammar(server, options):
    free = [(prompt, schema, ask(server, prompt, options=options)["content"]) for prompt, schema in ASKED]
    valid = [one for one in free if jsonschema.Draft202012Validator(one[1]).is_valid(parsed(one[2]))]
    assert len(valid) >= 3, free
    for prompt, schema, text in valid:
        for model, shape in (("granite", schema), ("granite", "json"), ("stepwise", schema)):
            assert ask(server, prompt, model, options, format=shape)["content"] == text


@pytest.mark.parametrize("think", [None, False, True])
def test_a_prompt_that_does_not_mention_json_is_answered_in_it(server, think):
    message = ask(server, "What is the capital of France?", format=schema_for("capital", ""), think=think)
    assert (json.loads(message["content"]), message.get("thinking")) == ({"capital": "Paris"}, None)


def test_a_gbnf_grammar_is_obeyed(openai_api):
    messages = [{"role": "user", "content": "Is a dog an animal?"}]
    extra = {"grammar": 'root ::= ("Yes" | "No") "!"{3}'}
    reply = openai_api.chat.completions.create(model="granite", messages=messages, extra_body=extra)
    assert reply.choices[0].message.content == "Yes!!!"


def test_thinking_ends_at_its_budget_and_the_answer_keeps_its_format(anthropic_api):
    """The model was not trained on `<think>`, so what it says after that tag turns on rounding."""
    schema = schema_for("capital", "")
    thinking, answer = anthropic_api.messages.create(
        model="thinker",
        messages=[{"role": "user", "content": "Explain at length what the capital of France is."}],
        max_tokens=60,
        thinking={"type": "enabled", "budget_tokens": 8},
        output_config={"format": {"type": "json_schema", "schema": schema}},
    ).content
    assert 1 <= len(thinking.thinking.split()) <= 8
    jsonschema.validate(json.loads(answer.text), schema)
