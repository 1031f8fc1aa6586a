"""The two template languages, behind one interface."""

import re

from moorage.plugins.chat.templates.base import Template

_GO_ACTION = re.compile(r"\{\{-?\s*(?:[.$]|/\*|(?:if|range|with|json|print[a-z]*) +[.$(a-z\"])")


def is_go(source: str) -> bool:
    """Text with no markup counts as Go: Ollama accepts it as a template, and in Jinja it would be useless."""
    if re.search(r"\{%[-+]?\s*(?:for|if|set)\b", source):
        return False
    return _GO_ACTION.search(source) is not None or re.search(r"\{[{%]", source) is None


def compile_template(source: str) -> Template:
    """Tell the language from the text. Raise `TemplateError` for a template that does not parse."""
    source = source.removeprefix("\ufeff").replace("\r\n", "\n")
    if is_go(source):
        from moorage.plugins.chat.templates.go import GoTemplate

        return GoTemplate(source)

    from moorage.plugins.chat.templates.jinja import JinjaTemplate

    return JinjaTemplate(source)
