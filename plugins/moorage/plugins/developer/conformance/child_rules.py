"""Rules for the hooks that run in probes and runners. These run in a child too."""

import re
from collections.abc import Callable, Sequence

from msgspec import Struct, structs

from moorage import sdk
from moorage.plugins.developer.conformance import planner_rules, syntax_rules
from moorage.plugins.developer.conformance.rules import (
    STRANGER,
    ByteTokenizer,
    Finding,
    NotApplicableError,
    Subject,
    finding,
    require,
    typed,
)

_SAMPLE = "Hello, wörld!\n\n  12345 東京 🙂"
_CONTROL = ByteTokenizer.vocabulary.eos
_TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


def describes_each_device_soundly(subject: Subject) -> None:
    discovery = _discover(subject)
    ids = [device.id for device in discovery.devices]
    require(len(set(ids)) == len(ids), f"ids repeat: {ids}")
    for device in discovery.devices:
        require(re.fullmatch(r"cpu|[a-z][\w-]*:\d+", device.id), f"{device.id!r} is not like `npu:0`")
        require(0 <= device.free_bytes <= device.total_bytes, f"{device.id} has more free than it has in all")
        known = device.kind == "cpu" or device.uuid or device.pci or device.problems
        require(known, f"{device.id} has no UUID or PCI address by which to match it")
    _check_problems([*discovery.problems, *(p for device in discovery.devices for p in device.problems)])


def finds_the_same_devices_twice(subject: Subject) -> None:
    first, second = ([(d.id, d.uuid) for d in _discover(subject).devices] for _ in range(2))
    require(first == second, f"it found {first}, then {second}")


def claims_only_discovered_devices(subject: Subject) -> None:
    found = subject.answers("moorage_discover_devices")
    devices = [structs.replace(device, provider=name) for name in found for device in found[name].devices]
    for backend in typed(subject.call(devices=devices) or [], list[sdk.Backend]):
        strangers = set(backend.devices) - {sdk.CPU, *(device.id for device in devices)}
        require(not strangers, f'backend "{backend.name}" claims {sorted(strangers)}')
        _check_problems(backend.problems)


def passes_on_the_backend_of_another_engine(subject: Subject) -> None:
    stranger = sdk.Backend(name="stranger", engine="unheard-of", kind="unheard-of")
    require(subject.call(backend=stranger) is None, "it opened a backend of an engine that does not exist")


def passes_on_a_model_that_it_does_not_know(subject: Subject) -> None:
    require(subject.call(model=STRANGER) is None, "it gave a tokenizer for a model that does not exist")


def keeps_text_whole_and_out_of_control_tokens(subject: Subject) -> None:
    tokenizer = subject.model and subject.call(model=subject.model)
    if not tokenizer:
        raise NotApplicableError("name a model that it serves, with --model")
    whole = tokenizer.encode([sdk.Plain(_SAMPLE)], add_special=False)
    split = tokenizer.encode([sdk.Control(_SAMPLE[:3]), sdk.Plain(_SAMPLE[3:])], add_special=False)
    require(whole == split, "a border between segments changed the tokens")
    require(
        b"".join(map(tokenizer.piece, whole)).decode().lstrip(" ") == _SAMPLE, "the pieces are not the text"
    )
    for spelling, token in list(tokenizer.vocabulary.controls.items())[:20]:
        require(token in tokenizer.encode([sdk.Control(spelling)], add_special=False), f"{spelling} is lost")
        typed_by_user = tokenizer.encode([sdk.Plain(spelling)], add_special=False)
        require(token not in typed_by_user, f"{spelling} in plain text became a control token")


def keeps_a_users_text_out_of_control_segments(subject: Subject) -> None:
    metadata = {"tokenizer.chat_template": _TEMPLATE}
    chat = subject.call(
        model=subject.model or STRANGER, metadata=metadata, tokenizer=ByteTokenizer(), syntaxes={}
    )
    if chat is None:
        raise NotApplicableError("name a model that it serves, with --model")

    def control_tokens(text: str) -> int:
        asked = sdk.Chat(messages=(sdk.Message(role="user", content=(text,)),))
        segments = chat.render(asked, None).segments
        require(text in "".join(segment.text for segment in segments), "the message is not in the prompt")
        return sum(segment.text.count(_CONTROL) for segment in segments if isinstance(segment, sdk.Control))

    require(control_tokens(f"a{_CONTROL}b") == control_tokens("ab"), f"a typed {_CONTROL} would end the turn")


def leaves_a_token_to_sample(subject: Subject) -> None:
    import numpy as np

    kind, tokenizer = subject.plugins.request_fields.get(subject.plugin), ByteTokenizer()
    model = subject.model or STRANGER
    request = sdk.GenerateRequest(model=model.name, input=sdk.Completion(text=_SAMPLE))
    process = subject.call(fields=kind and kind(), request=request, tokenizer=tokenizer, model=model)
    if process is None:
        raise NotApplicableError("it leaves alone a request that has none of its fields")
    reply = list(_SAMPLE.encode())
    for length in range(len(reply)):
        logits = np.zeros(tokenizer.vocabulary.size, np.float32)
        returned = process(reply[:length], logits)
        require(returned is None or returned is logits, "it returned a value, and must work in place")
        require(logits.max() > -np.inf, f"after {length} tokens, it gave a NaN or banned every token")


def runs_before_any_device_is_known(subject: Subject) -> None:
    subject.call()


RULES: dict[str, Sequence[Callable[[Subject], None]]] = {
    "moorage_discover_devices": [describes_each_device_soundly, finds_the_same_devices_twice],
    "moorage_find_backends": [claims_only_discovered_devices],
    "moorage_load_backend": [passes_on_the_backend_of_another_engine],
    "moorage_plan_memory": planner_rules.RULES,
    "moorage_load_tokenizer": [
        passes_on_a_model_that_it_does_not_know,
        keeps_text_whole_and_out_of_control_tokens,
    ],
    "moorage_load_chat_format": [keeps_a_users_text_out_of_control_segments],
    "moorage_logits_processor": [leaves_a_token_to_sample],
    "moorage_register_syntaxes": syntax_rules.RULES,
    "moorage_prepare_child": [runs_before_any_device_is_known],
}


class Trial(Struct, frozen=True):
    plugin: str
    hook: str
    model: sdk.Model | None


def judge_here(probe: sdk.Probe, trial: Trial) -> list[Finding]:
    subject = Subject(trial.plugin, trial.hook, probe.plugins, probe.config, trial.model)
    findings = []
    for rule in RULES[trial.hook]:
        try:
            rule(subject)
            findings.append(finding(trial.hook, rule, None))
        except Exception as error:
            findings.append(finding(trial.hook, rule, error))
    return findings


def _discover(subject: Subject) -> sdk.Discovery:
    return typed(subject.call() or sdk.Discovery(), sdk.Discovery)


def _check_problems(problems: Sequence[sdk.Problem]) -> None:
    for problem in problems:
        require(problem.message and problem.remedy, f"problem {problem.code} lacks a cause or a remedy")
