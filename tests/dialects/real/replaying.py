"""A plugin that makes the real engine write set replies, which lie in a JSON file beside the model.

The reply is that of the latest `CUE-n` in the conversation, so an agent gets on only if its tools' results
reach the model. A request for a summary is answered with that cue.
"""

import json
import re
from pathlib import Path

from moorage import sdk

_ASKS_FOR_SUMMARY = re.compile("CONTEXT CHECKPOINT COMPACTION|create a detailed summary")


@sdk.hookimpl
def moorage_logits_processor(request, tokenizer, model):
    messages = request.input.messages
    cue = max(
        int(number) for message in messages for number in ["0", *re.findall(r"CUE-(\d+)", message.text)]
    )
    if any(_ASKS_FOR_SUMMARY.search(message.text) for message in messages[-2:]):
        reply = f"<summary>The work has reached CUE-{cue}.</summary>"
    else:
        reply = json.loads(Path(model.files[0]).with_suffix(".json").read_text())[cue]
    thinking = "" if request.input.think is False else "I know what to do.\n</think>\n\n"
    script = tokenizer.encode([sdk.Control(f"{thinking}{reply}</s>")], add_special=False)

    def process(tokens, logits):
        logits[script[len(tokens)]] += 1000

    return process
