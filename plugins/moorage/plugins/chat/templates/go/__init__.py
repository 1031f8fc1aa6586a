"""Go's `text/template`, as far as Ollama's models use it."""

from moorage.plugins.chat.templates.go.template import GoTemplate

__all__ = ["GoTemplate"]
