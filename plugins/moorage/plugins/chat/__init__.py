"""Chat templates, tool calls, thinking and structured output."""

from collections.abc import Mapping
from importlib import import_module

from moorage.sdk import ChatFormat, Model, Tokenizer, hookimpl


@hookimpl
def moorage_prepare_child() -> None:
    import_module("moorage.plugins.chat.format")
    import_module("moorage.plugins.chat.templates.jinja")


@hookimpl(trylast=True)
def moorage_load_chat_format(model: Model, metadata: Mapping[str, str], tokenizer: Tokenizer) -> ChatFormat:
    """Answers for every model, so it goes last: a plugin that knows one model better is asked first."""
    from moorage.plugins.chat.format import ModelFormat

    return ModelFormat(model, metadata, tokenizer.vocabulary)


@hookimpl
def moorage_check_template(template: str) -> None:
    from moorage.plugins.chat.templates import compile_template

    compile_template(template)
