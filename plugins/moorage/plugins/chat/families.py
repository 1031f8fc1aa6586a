"""The tool-call syntaxes and thinking tags of the open model families, as any plugin would give them.

A model is matched to these by what its template writes, never by its name. To add a family, add a row.
"""

from msgspec.structs import replace

from moorage.sdk import (
    BracketedArguments,
    CallSyntax,
    ChannelSyntax,
    ElementArguments,
    JsonEnvelope,
    MessageSyntax,
    TaggedArguments,
    ThinkingSyntax,
)

THINKING_SYNTAXES = (
    ThinkingSyntax(opening="<|channel>thought", closing="<channel|>", anywhere=True),
    ThinkingSyntax(opening="<|inner_prefix|>", closing="<|inner_suffix|>", anywhere=True),
    ThinkingSyntax(
        opening="<|open|>think<|sep|>",
        closing="<|close|>think<|sep|>",
        wrappers=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
        anywhere=True,
    ),
    ThinkingSyntax(opening="<seed:think>", closing="</seed:think>"),
    ThinkingSyntax(opening="<mm:think>", closing="</mm:think>"),
    ThinkingSyntax(opening="<ifm|think>", closing="</ifm|think>"),
    ThinkingSyntax(opening="<think:opensource>", closing="</think:opensource>"),
    ThinkingSyntax(opening="[THINK]", closing="[/THINK]"),
    ThinkingSyntax(
        opening="<|START_THINKING|>",
        closing="<|END_THINKING|>",
        wrappers=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
        anywhere=True,
    ),
    ThinkingSyntax(
        opening="Here are my reasoning steps:",
        closing="[BEGIN FINAL RESPONSE]",
        wrappers=("[END FINAL RESPONSE]",),
    ),
    ThinkingSyntax(opening="<think>", closing="</think>"),
)

HARMONY = ChannelSyntax(
    family="gpt-oss",
    turn="<|start|>assistant",
    channel="<|channel|>",
    message="<|message|>",
    end="<|end|>",
    thinking="analysis",
    answer="final",
    calls="commentary",
    recipient="to=functions.",
    content_type="<|constrain|>",
    other_ends=("<|call|>", "<|return|>"),
)

_JSON, _PYTHON = BracketedArguments(), BracketedArguments(notation="python")

HERMES = CallSyntax(
    family="Hermes", before="<tool_call>\n", after="\n</tool_call>", separator="\n", match_by_tag=True
)
"""A model with no known syntax is asked to use this one."""
LLAMA = CallSyntax(family="Llama 3", arguments=JsonEnvelope(arguments_key="parameters"), separator="; ")
GRANITE = CallSyntax(
    family="Granite 3", opening="<|tool_call|>[", separator=", ", closing="]", match_by_tag=True
)
LFM = CallSyntax(
    family="LFM",
    opening="<|tool_call_start|>[",
    arguments=_PYTHON,
    separator=", ",
    closing="]<|tool_call_end|>",
    match_by_tag=True,
)


def _json_list(family: str, opening: str, closing: str = "") -> CallSyntax:
    return CallSyntax(family=family, opening=opening + "[", separator=", ", closing="]" + closing)


def _function_tags(family: str, tag: str, padding: str) -> CallSyntax:
    return CallSyntax(
        family=family,
        before=f"<{tag}>\n<function=",
        after_name=">\n",
        arguments=TaggedArguments(
            before_key="<parameter=", before_value=">", after_value="</parameter>\n", padding=padding
        ),
        after=f"</function>\n</{tag}>",
        separator="\n",
        shortcut="<function=",
    )


def _key_value_tags(family: str, gap: str, prefix: str = "", suffix: str = "") -> CallSyntax:
    call, key, value = (prefix + tag + suffix for tag in ("tool_call", "arg_key", "arg_value"))
    arguments = TaggedArguments(
        before_key=f"<{key}>", before_value=f"</{key}>{gap}<{value}>", after_value=f"</{value}>{gap}"
    )
    return CallSyntax(
        family=family,
        before=f"<{call}>",
        after_name=gap,
        arguments=arguments,
        after=f"</{call}>",
        separator=gap,
    )


def _invoke_tags(family: str, section: str, prefix: str, arguments: TaggedArguments) -> CallSyntax:
    return CallSyntax(
        family=family,
        opening=f"<{section}>\n",
        before=f'<{prefix}invoke name="',
        after_name='">\n',
        arguments=arguments,
        after=f"</{prefix}invoke>\n",
        closing=f"</{section}>",
    )


def _deepseek(family: str, kind: str, after_name: str, fence: str, separator: str) -> CallSyntax:
    return CallSyntax(
        family=family,
        opening=_wide("<|tool_calls_begin|>"),
        before=_wide("<|tool_call_begin|>" + kind),
        after_name=_wide(after_name),
        arguments=_JSON,
        after=_wide(fence + "<|tool_call_end|>"),
        separator=separator,
        closing=_wide("<|tool_calls_end|>"),
    )


def _wide(tags: str) -> str:
    """DeepSeek spells its tags with look-alikes of these two characters."""
    return tags.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("_", "\N{LOWER ONE EIGHTH BLOCK}")


_DSML = _wide("|DSML|")
_DSML_ARGUMENTS = TaggedArguments(
    before_key=f'<{_DSML}parameter name="',
    before_value='" string="true">',
    after_value=f"</{_DSML}parameter>\n",
    before_json='" string="false">',
)
_QUOTED_NAMES = TaggedArguments(
    before_key='<parameter name="', before_value='">', after_value="</parameter>\n"
)
_MINIMAX = "]<]minimax[>["
_COHERE = JsonEnvelope(name_key="tool_name", arguments_key="parameters")

CALL_SYNTAXES = (
    HERMES,
    _function_tags("Qwen XML", "tool_call", "\n"),
    _function_tags("Seed", "seed:tool_call", ""),
    CallSyntax(family="Mistral", before="[TOOL_CALLS]", after_name="[ARGS]", arguments=_JSON),
    CallSyntax(
        family="Mistral Small 3.2",
        before="[TOOL_CALLS]",
        after_name="[ARGS]",
        arguments=_JSON,
        before_id="[CALL_ID]",
        id_pattern="[A-Za-z0-9]{9}",
    ),
    _json_list("Mistral Nemo", "[TOOL_CALLS]"),
    CallSyntax(
        family="Gemma 4",
        before="<|tool_call>call:",
        arguments=BracketedArguments(notation="bare_keys", quote='<|"|>'),
        after="<tool_call|>",
    ),
    CallSyntax(
        family="FunctionGemma",
        before="<start_function_call>call:",
        arguments=BracketedArguments(notation="bare_keys", quote="<escape>"),
        after="<end_function_call>",
    ),
    _deepseek("DeepSeek R1", "function<|tool_sep|>", "\n```json\n", "\n```", "\n"),
    _deepseek("DeepSeek V3.1", "", "<|tool_sep|>", "", ""),
    _invoke_tags("DeepSeek V3.2", _DSML + "function_calls", _DSML, _DSML_ARGUMENTS),
    _invoke_tags("DeepSeek V4", _DSML + "tool_calls", _DSML, _DSML_ARGUMENTS),
    _key_value_tags("GLM 4.5", "\n"),
    _key_value_tags("GLM 4.7", ""),
    replace(
        _key_value_tags("K2 Horizon", "\n", prefix="ifm|"),
        opening="<ifm|tool_calls>\n",
        closing="\n</ifm|tool_calls>",
    ),
    CallSyntax(
        family="Kimi K2",
        opening="<|tool_calls_section_begin|>",
        before="<|tool_call_begin|>functions.",
        after_name="<|tool_call_argument_begin|>",
        arguments=_JSON,
        before_id=":",
        after="<|tool_call_end|>",
        closing="<|tool_calls_section_end|>",
        shortcut="<|tool_call_begin|>functions.",
        id_format="functions.{name}:{number}",
    ),
    _json_list("Apriel", "<tool_calls>", "</tool_calls>"),
    CallSyntax(family="MiniMax M1", opening="<tool_calls>\n", after="\n", closing="</tool_calls>"),
    _invoke_tags("MiniMax M2", "minimax:tool_call", "", _QUOTED_NAMES),
    CallSyntax(
        family="MiniMax M3",
        opening=_MINIMAX + "<tool_call>\n",
        before=_MINIMAX + '<invoke name="',
        after_name='">',
        arguments=ElementArguments(prefix=_MINIMAX),
        after=_MINIMAX + "</invoke>\n",
        closing=_MINIMAX + "</tool_call>",
    ),
    CallSyntax(
        family="MiniCPM5",
        before='<function name="',
        after_name='">',
        arguments=TaggedArguments(
            before_key='<param name="', before_value='">', after_value="</param>", cdata=True
        ),
        after="</function>",
        separator="\n",
    ),
    CallSyntax(
        family="Kimi K3",
        opening="<|open|>tools<|sep|>",
        before='<|open|>call tool="',
        before_id='" index="',
        id_format="{number}",
        after_name='"<|sep|>',
        arguments=TaggedArguments(
            before_key='<|open|>argument key="',
            before_value='" type="string"<|sep|>',
            before_json='" type="{type}"<|sep|>',
            after_value="<|close|>argument<|sep|>",
        ),
        after="<|close|>call<|sep|>",
        closing="<|close|>tools<|sep|><|close|>message<|sep|>",
    ),
    replace(
        _key_value_tags("Hunyuan 3", "\n", suffix=":opensource"),
        opening="<tool_calls:opensource>\n",
        after_name="<tool_sep:opensource>\n",
        closing="\n</tool_calls:opensource>",
    ),
    replace(
        _json_list("Apertus", "<|tools_prefix|>", "<|tools_suffix|>"), arguments=JsonEnvelope(name_key="")
    ),
    CallSyntax(family="GigaChat 3.0", before="<|message_sep|>\n\nfunction call<|role_sep|>\n"),
    _json_list("Nemotron", "<TOOLCALL>", "</TOOLCALL>"),
    CallSyntax(family="Nemotron Mini", before="<toolcall> ", after=" </toolcall>"),
    _json_list("FireFunction", "functools"),
    replace(_json_list("Command R7B", "<|START_ACTION|>", "<|END_ACTION|>"), arguments=_COHERE),
    replace(_json_list("Command R", "Action: ```json\n", "\n```"), arguments=_COHERE),
    CallSyntax(family="GigaChat", before="<|function_call|>"),
    CallSyntax(
        family="Functionary", before="<function=", after_name=">", arguments=_JSON, after="</function>"
    ),
    CallSyntax(
        family="Olmo 3",
        opening="<function_calls>",
        arguments=_PYTHON,
        separator="\n",
        closing="</function_calls>",
    ),
    GRANITE,
    replace(GRANITE, family="Phi-4-mini", closing="]<|/tool_call|>", match_by_tag=False),
    LFM,
    LLAMA,
)

MESSAGE_SYNTAXES = (
    MessageSyntax(
        family="Muse",
        turn="<|start|>assistant",
        end="<|eom|>",
        thinking=" to=self<|message|>",
        answers=(" to=user<|message|>", " to=commentary<|message|>", "<|message|>"),
        calls=(" to={name}<|message|>",),
        body=_invoke_tags(
            "Muse",
            "atem:function_calls",
            "atem:",
            replace(_QUOTED_NAMES, before_key='<atem:parameter name="', after_value="</atem:parameter>\n"),
        ),
    ),
    MessageSyntax(
        family="Inkling",
        turn="<|message_model|>",
        end="<|end_message|>",
        thinking="<|content_thinking|>",
        answers=("<|content_text|>",),
        calls=("{name}<|content_invoke_tool_json|>", "<|content_invoke_tool_json|>"),
        body=CallSyntax(family="Inkling", arguments=JsonEnvelope(arguments_key="args")),
    ),
    MessageSyntax(
        family="Solar Open",
        turn="<|begin|>assistant",
        end="<|end|>",
        thinking="<|think|>",
        answers=("<|content|>",),
        calls=("<|tool_calls|>",),
        body=CallSyntax(
            family="Solar Open",
            before="<|tool_call:begin|>",
            id_pattern="[A-Za-z0-9_-]{1,40}",
            after_id="<|tool_call:name|>",
            after_name="<|tool_call:args|>",
            arguments=_JSON,
            after="<|tool_call:end|>",
        ),
    ),
    MessageSyntax(family="Functionary 3.2", turn=">>>", answers=("all\n",), calls=("{name}\n",)),
)

SYNTAXES = (*CALL_SYNTAXES, *THINKING_SYNTAXES, *MESSAGE_SYNTAXES, HARMONY)
