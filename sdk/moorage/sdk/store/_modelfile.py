"""A stored model's parameters, and the Modelfile that would make it again."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from moorage.sdk import Model, Options


def read_options(parameters: Mapping[str, Any]) -> tuple[Options, dict[str, str]]:
    """The parameters that are sound options, and by name what is wrong with each of the others."""
    options, faults = Options(), {}
    for name, value in parameters.items():
        if name not in Options.__struct_fields__:
            faults[name] = "Moorage has no such option"
            continue
        given = [value] if name == "stop" and isinstance(value, str) else value
        if name == "think" and isinstance(value, str):
            given = {"true": True, "false": False}.get(value.lower(), value)
        try:
            read = msgspec.convert({name: given}, Options, strict=False)
        except msgspec.ValidationError as error:
            reason = str(error).partition(" - at ")[0].replace("`", "").replace(" | null", "")
            faults[name] = f"{value!r:.60} is not valid ({reason[0].lower()}{reason[1:]})"
            continue
        if value is not None and getattr(read, name) is None:  # The text "null" is read as no value.
            faults[name] = f"{value!r} is not valid (leave the option out instead)"
        options = read.over(options)
    return options, faults


def render_modelfile(model: Model) -> str:
    """The model as a Modelfile."""
    lines = [f"FROM {_quoted(path)}" for path in (*model.files, model.projector) if path]
    lines += [f"ADAPTER {_quoted(path)}" for path in model.adapters]
    single = {"DRAFT": model.draft, "TEMPLATE": model.template, "SYSTEM": model.system}
    lines += [f"{word} {_quoted(text)}" for word, text in single.items() if text]
    for name, value in _parameters(model.options):
        lines.append(f"PARAMETER {name} {_quoted(str(value).lower() if name == 'think' else str(value))}")
    lines += [f"MESSAGE {message.role} {_quoted(message.text)}" for message in model.messages]
    lines += [f"LICENSE {_quoted(model.license)}"] if model.license else []
    return "".join(f"{line}\n" for line in lines)


def render_parameters(options: Options) -> str:
    """One name and JSON value a line, as `ollama show --parameters` has them."""
    pairs = _parameters(options)
    return "\n".join(f"{name:<30} {msgspec.json.encode(value).decode()}" for name, value in pairs)


def _parameters(options: Options) -> list[tuple[str, object]]:
    return [
        (name, item)
        for name, value in msgspec.to_builtins(options).items()
        if name != "logit_bias"  # a Modelfile cannot spell it
        for item in (value if name == "stop" else [value])
    ]


def _quoted(text: str) -> str:
    if re.fullmatch(r"[\w/<\[-]\S*", text):
        return text
    if re.search(r'"""(\s+#.*)?\s*\n', text):  # as after a docstring: that line would close the quote
        return f"“““{text}”””"
    return f'"""{text}"""' if re.search(r'["\n]', text) else f'"{text}"'
