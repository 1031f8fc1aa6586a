"""The official clients, set to check every reply against their own types and never to retry."""


def ollama_client(url):
    import ollama

    return ollama.Client(url, timeout=300)


def openai_client(url, strict=True):
    import openai

    return openai.OpenAI(
        base_url=f"{url}/v1", api_key="none", max_retries=0, _strict_response_validation=strict
    )


def anthropic_client(url):
    import anthropic

    return anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, _strict_response_validation=True)


HELLO = [{"role": "user", "content": "Hello"}]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Zürich", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "The weather in a city.", "parameters": CITY}
WEATHER_NESTED = {"type": "function", "function": WEATHER}
WEATHER_FLAT = {"type": "function", **WEATHER}
WEATHER_ANTHROPIC = {"name": "weather", "description": "The weather in a city.", "input_schema": CITY}

GENERATING = {
    "/api/chat": {"model": "m", "messages": HELLO},
    "/api/generate": {"model": "m", "prompt": "Hello"},
    "/v1/chat/completions": {"model": "m", "messages": HELLO},
    "/v1/completions": {"model": "m", "prompt": "Hello"},
    "/v1/responses": {"model": "m", "input": "Hello"},
    "/v1/messages": {"model": "m", "messages": HELLO, "max_tokens": 8},
}
"""The least body that each generating route takes."""
