"""Templates that write calls as families do whose own templates are not in the engine's source."""

from moorage.sdk import BracketedArguments, CallSyntax, JsonEnvelope, TaggedArguments


def _template(calls):
    return (
        "{{ tools|tojson }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|end|>{% endfor %}<|assistant|>"
    )


def _each(call, separator=""):
    return (
        "{% for call in m.tool_calls %}{% set f = call.function %}" + call + "{{ '' if loop.last else '"
        f"{separator}' }}}}{{% endfor %}}"
    )


_PYTHON = (
    "{% for k, v in f.arguments|items %}{{ k }}={{ v|tojson }}{{ '' if loop.last else ', ' }}{% endfor %}"
)
_ESCAPED = (
    "{% for k, v in f.arguments|items %}{{ k }}:"
    "{{ '<escape>' ~ v ~ '<escape>' if v is string else v|tojson }}{{ '' if loop.last else ',' }}{% endfor %}"
)
_KIMI = (
    "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>{{ f.arguments|tojson }}<|tool_call_end|>"
)
TEMPLATES = {
    "by-id": _template(f"<|tool_calls_section_begin|>{_each(_KIMI)}<|tool_calls_section_end|>"),
    "phi-4-mini": _template("<|tool_call|>[" + _each("{{ f|tojson }}", ",") + "]<|/tool_call|>"),
    "nemotron-mini": _template(_each("<toolcall> {{ f|tojson }} </toolcall>")),
    "firefunction": _template("functools[" + _each("{{ f|tojson }}", ", ") + "]"),
    "llama-4": _template(
        "<|python_start|><|python_end|>" + _each("{{ {'name': f.name, 'parameters': f.arguments}|tojson }}")
    ),
    "olmo-3": _template(
        "<function_calls>" + _each("{{ f.name }}(" + _PYTHON + ")", "\\n") + "</function_calls>"
    ),
    "functiongemma": _template(
        _each("<start_function_call>call:{{ f.name }}{{ '{' }}" + _ESCAPED + "}<end_function_call>")
    ),
}

INVENTED = {
    CallSyntax(
        family="Other keys",
        before="@@call ",
        arguments=JsonEnvelope(name_key="tool", arguments_key="input"),
        after=" @@end",
    ): _template(_each("@@call {{ {'tool': f.name, 'input': f.arguments}|tojson }} @@end")),
    CallSyntax(
        family="Words", before="CALLING ", after_name=" WITH ", arguments=BracketedArguments(), separator="\n"
    ): _template(_each("CALLING {{ f.name }} WITH {{ f.arguments|tojson }}", "\\n")),
    CallSyntax(
        family="Python",
        opening="\n⟦run⟧",
        arguments=BracketedArguments(notation="python"),
        separator="; ",
        closing="⟦/run⟧",
    ): _template("⟦run⟧" + _each("{{ f.name }}(" + _PYTHON + ")", "; ") + "⟦/run⟧"),
    CallSyntax(
        family="Bare keys", before="[[use:", arguments=BracketedArguments(notation="bare_keys"), after="]]"
    ): _template(_each("[[use:{{ f.name }}{{ '{' }}" + _PYTHON.replace("}}={{", "}}:{{") + "}]]")),
    CallSyntax(
        family="Lines",
        before="@@tool ",
        after_name="\n",
        arguments=TaggedArguments(before_key="@@arg ", before_value=": ", after_value=" ;;\n"),
        after="@@done",
    ): _template(
        _each(
            "@@tool {{ f.name }}\n{% for k, v in f.arguments|items %}"
            "@@arg {{ k }}: {{ v if v is string else v|tojson }} ;;\n{% endfor %}@@done"
        )
    ),
}
"""Syntaxes that a plugin might describe, with tags unlike any built-in family's, and a template for each."""
