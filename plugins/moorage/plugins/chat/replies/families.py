"""The tool-call syntaxes and thinking tags of the open model families.

A model is matched to these by what its template writes, never by its name. To add a family, add a row.
"""

from dataclasses import dataclass, replace

from moorage.plugins.chat.replies.calls import CallSyntax, Envelope, Named
from moorage.plugins.chat.replies.notations import GemmaNotation, PythonNotation
from moorage.plugins.chat.replies.tagged import TaggedNotation


@dataclass(frozen=True)
class ThinkingTags:
    opening: str
    closing: str
    wrappers: tuple[str, ...] = ()
    """Tags that the family puts around its answer, and that are no part of it."""


THINKING_TAGS = (
    ThinkingTags("<|channel>thought", "<channel|>"),
    ThinkingTags("<seed:think>", "</seed:think>"),
    ThinkingTags("<mm:think>", "</mm:think>"),
    ThinkingTags("<ifm|think>", "</ifm|think>"),
    ThinkingTags("<think:opensource>", "</think:opensource>"),
    ThinkingTags("[THINK]", "[/THINK]"),
    ThinkingTags(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        ("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    ThinkingTags("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", ("[END FINAL RESPONSE]",)),
    ThinkingTags("<think>", "</think>"),
)

HERMES = CallSyntax(family="Hermes", before="<tool_call>\n", after="\n</tool_call>", separator="\n")
LLAMA = CallSyntax(family="Llama 3", body=Envelope(arguments_key="parameters"), separator="; ")
GRANITE = CallSyntax(family="Granite 3", opening="<|tool_call|>[", separator=", ", closing="]")
LFM = CallSyntax(
    family="LFM",
    opening="<|tool_call_start|>[",
    body=Named(notation=PythonNotation()),
    separator=", ",
    closing="]<|tool_call_end|>",
)


def _json_list(family: str, opening: str, closing: str = "") -> CallSyntax:
    return CallSyntax(family=family, opening=opening + "[", separator=", ", closing="]" + closing)


def _function_tags(family: str, tag: str, padding: str) -> CallSyntax:
    return CallSyntax(
        family=family,
        before=f"<{tag}>\n<function=",
        body=Named(">\n", TaggedNotation("<parameter=", ">", "</parameter>\n", padding)),
        after=f"</function>\n</{tag}>",
        separator="\n",
        shortcut="<function=",
    )


def _key_value_tags(family: str, gap: str, prefix: str = "", suffix: str = "") -> CallSyntax:
    call, key, value = (prefix + tag + suffix for tag in ("tool_call", "arg_key", "arg_value"))
    notation = TaggedNotation(f"<{key}>", f"</{key}>{gap}<{value}>", f"</{value}>{gap}")
    return CallSyntax(
        family=family, before=f"<{call}>", body=Named(gap, notation), after=f"</{call}>", separator=gap
    )


def _invoke_tags(family: str, section: str, prefix: str, notation: TaggedNotation) -> CallSyntax:
    return CallSyntax(
        family=family,
        opening=f"<{section}>\n",
        before=f'<{prefix}invoke name="',
        body=Named('">\n', notation),
        after=f"</{prefix}invoke>\n",
        closing=f"</{section}>",
    )


def _deepseek(family: str, kind: str, middle: str, fence: str, separator: str) -> CallSyntax:
    return CallSyntax(
        family=family,
        opening=_wide("<|tool_calls_begin|>"),
        before=_wide("<|tool_call_begin|>" + kind),
        body=Named(_wide(middle)),
        after=_wide(fence + "<|tool_call_end|>"),
        separator=separator,
        closing=_wide("<|tool_calls_end|>"),
    )


def _wide(tags: str) -> str:
    """DeepSeek spells its tags with look-alikes of these two characters."""
    return tags.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("_", "\N{LOWER ONE EIGHTH BLOCK}")


_DSML = _wide("|DSML|")
_DSML_ARGUMENTS = TaggedNotation(
    f'<{_DSML}parameter name="', '" string="true">', f"</{_DSML}parameter>\n", before_json='" string="false">'
)
_COHERE = Envelope("tool_name", "parameters")

CALL_SYNTAXES = (
    HERMES,
    _function_tags("Qwen XML", "tool_call", "\n"),
    _function_tags("Seed", "seed:tool_call", ""),
    CallSyntax(family="Mistral", before="[TOOL_CALLS]", body=Named("[ARGS]")),
    CallSyntax(
        family="Mistral Small 3.2",
        before="[TOOL_CALLS]",
        body=Named("[ARGS]", before_id="[CALL_ID]", id_pattern="[A-Za-z0-9]{9}"),
    ),
    _json_list("Mistral Nemo", "[TOOL_CALLS]"),
    CallSyntax(
        family="Gemma 4",
        before="<|tool_call>call:",
        body=Named(notation=GemmaNotation()),
        after="<tool_call|>",
    ),
    CallSyntax(
        family="FunctionGemma",
        before="<start_function_call>call:",
        body=Named(notation=GemmaNotation("<escape>")),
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
        body=Named("<|tool_call_argument_begin|>", before_id=":"),
        after="<|tool_call_end|>",
        closing="<|tool_calls_section_end|>",
        id_format="functions.{name}:{number}",
    ),
    _json_list("Apriel", "<tool_calls>", "</tool_calls>"),
    CallSyntax(family="MiniMax M1", opening="<tool_calls>\n", after="\n", closing="</tool_calls>"),
    _invoke_tags(
        "MiniMax M2", "minimax:tool_call", "", TaggedNotation('<parameter name="', '">', "</parameter>\n")
    ),
    _json_list("Nemotron", "<TOOLCALL>", "</TOOLCALL>"),
    CallSyntax(family="Nemotron Mini", before="<toolcall> ", after=" </toolcall>"),
    _json_list("FireFunction", "functools"),
    replace(_json_list("Command R7B", "<|START_ACTION|>", "<|END_ACTION|>"), body=_COHERE),
    replace(_json_list("Command R", "Action: ```json\n", "\n```"), body=_COHERE),
    CallSyntax(family="GigaChat", before="<|function_call|>"),
    CallSyntax(family="Functionary", before="<function=", body=Named(">"), after="</function>"),
    CallSyntax(
        family="Olmo 3",
        opening="<function_calls>",
        body=Named(notation=PythonNotation()),
        separator="\n",
        closing="</function_calls>",
    ),
    GRANITE,
    replace(GRANITE, family="Phi-4-mini", closing="]<|/tool_call|>"),
    LFM,
    LLAMA,
)

UNWRITTEN_SYNTAXES = (HERMES, GRANITE, LFM)
"""Some templates of these families list the tools, but leave it to the client to write past calls."""
