"""What to send instead, when the other program refuses a request that our own models would take."""

import re
from typing import Any

from moorage import sdk
from moorage.plugins.upstream.conversations import alternating, without_system_turn

_ABOUT_THE_LIMIT = re.compile(
    r"max_(completion_|new_)?tokens|[1-9]\d* (output tokens|(in|for) the completion)"
)
_ABOUT_THE_EFFORT = re.compile("effort", re.IGNORECASE)
_ABOUT_THE_SHAPE = re.compile(r"template|jinja|role|alternat|user (query|message)|tool.call", re.IGNORECASE)


class Concessions:
    """For one request. Each is made at most once, so the retries come to an end."""

    def __init__(self, request: sdk.Request) -> None:
        source = request.input if isinstance(request, sdk.GenerateRequest) else None
        self._effort = source.effort if isinstance(source, sdk.Chat) else None
        self._efforts = iter(source.other_efforts if isinstance(source, sdk.Chat) else ())
        self._shapes = iter((alternating, without_system_turn))
        self.warnings: dict[str, sdk.Warned] = {}
        """By the field that was changed."""

    def amend(self, body: dict[str, Any], error: sdk.MoorageError) -> dict[str, Any] | None:
        """The body to try next, or None if the error stands."""
        # vLLM wants room for the whole limit. With none it stops where the context ends, which is sooner.
        if body.get("stream") and body.get("max_tokens") and _ABOUT_THE_LIMIT.search(error.cause):
            message = f"The model has no room for {body['max_tokens']} tokens, so its own limit applies."
            self.warnings["max_tokens"] = sdk.Warned("option_overridden", message)
            return body | {"max_tokens": None}
        if isinstance(error, sdk.PromptTooLongError):
            return None
        if body.get("reasoning_effort") and _ABOUT_THE_EFFORT.search(error.cause):
            effort = next(self._efforts, None)
            used = f'"{effort}"' if effort else "its default"
            message = f'This model has no effort "{self._effort:.40}", so {used} is used.'
            self.warnings["reasoning_effort"] = sdk.Warned("effort_unsupported", message)
            rest = {name: value for name, value in body.items() if name != "reasoning_effort"}
            return rest | {"reasoning_effort": effort} if effort else rest
        if "messages" in body and _ABOUT_THE_SHAPE.search(error.cause):
            for reshape in self._shapes:
                if (messages := reshape(body["messages"])) != body["messages"]:
                    return body | {"messages": messages}
        return None
