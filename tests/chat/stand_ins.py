"""Templates that write calls as families do whose own templates are not in the engine's source."""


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
