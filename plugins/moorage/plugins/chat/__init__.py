"""Chat templates, tool calls, thinking and structured output."""

from collections.abc import Mapping, Sequence
from importlib import import_module

from moorage.sdk import ChatFormat, Host, Model, Syntax, Tokenizer, hookimpl


@hookimpl
def moorage_prepare_child() -> None:
    import_module("moorage.plugins.chat.format")
    import_module("moorage.plugins.chat.templates.jinja")


@hookimpl
def moorage_register_syntaxes() -> Sequence[Syntax]:
    from moorage.plugins.chat.families import SYNTAXES

    return SYNTAXES


@hookimpl
def moorage_lifespan(host: Host) -> None:
    """A runner leaves a faulty plugin's syntaxes out, but only the server can report the fault."""
    host.plugins.collect("moorage_register_syntaxes", Syntax)


@hookimpl(trylast=True)
def moorage_load_chat_format(
    model: Model, metadata: Mapping[str, str], tokenizer: Tokenizer, syntaxes: Mapping[str, Sequence[Syntax]]
) -> ChatFormat:
    """Answers for every model, so it goes last: a plugin that knows one model better is asked first."""
    from moorage.plugins.chat.format import ModelFormat
    from moorage.plugins.chat.recognition import Syntaxes

    return ModelFormat(model, metadata, tokenizer.vocabulary, Syntaxes(syntaxes))


@hookimpl
def moorage_check_template(template: str) -> None:
    from moorage.plugins.chat.templates import compile_template

    compile_template(template)
