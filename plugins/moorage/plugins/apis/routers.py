"""What routers that were written for vLLM add to a request."""

from collections.abc import Awaitable, Callable

from starlette.responses import Response

from moorage.sdk.web import Exchange

_Handler = Callable[[Exchange], Awaitable[Response]]

_FILLED_IN = {
    "continue_final_message": False,
    "ignore_eos": False,
    "include_reasoning": True,
    "no_stop_trim": False,
    "return_hidden_states": False,
    "separate_reasoning": True,
    "skip_special_tokens": True,
    "stream_reasoning": True,
}
"""vllm-router writes these into every request. With these values, they ask for what Moorage does anyway."""


def without_filled_in(handler: _Handler) -> _Handler:
    """With any other value such a field stays, and earns the warning of an unknown one."""

    def handle(exchange: Exchange) -> Awaitable[Response]:
        needless = [name for name, value in _FILLED_IN.items() if exchange.body.get(name) is value]
        match exchange.body:
            case {"messages": [*_, {"role": "assistant"}]}:  # Moorage continues that message
                needless = [name for name in needless if name != "continue_final_message"]
        for name in needless:
            del exchange.body[name]
        return handler(exchange)

    return handle
