"""The peers' servers, with one template between them, and their command lines."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.peers import servers
from benchmarks.peers.client import BenchmarkError, Client
from benchmarks.peers.servers import Terms

_TOOLS = (
    "<|im_start|>system\nCall a tool as "
    '<tool_call>\n{"name": NAME, "arguments": ARGUMENTS}\n</tool_call>. The tools are:\n'
)
_JINJA = (
    "{% if tools %}" + _TOOLS + "{% for tool in tools %}{{ tool.function | tojson }}\n{% endfor %}"
    "<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
"""ChatML with tools. A model's own template may have no place for them, and the peers then leave them out."""
_GO = (
    "{{ if .Tools }}" + _TOOLS + "{{ range .Tools }}{{ .Function }}\n{{ end }}<|im_end|>\n{{ end }}"
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}{{ range .ToolCalls }}<tool_call>\n"
    '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}\n'
    "</tool_call>{{ end }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)


class Reader(Client):
    def read(self, path: str, body: object) -> bytes:
        """A whole reply, whether or not it is streamed. Decoding it is no part of the server's time."""
        with self._open(path, body) as response:
            reply = response.read()
        if re.search(rb'"error": ?["{]', reply):
            raise BenchmarkError(f"A reply ended in an error: {reply[-300:].decode(errors='replace')}")
        return reply


class Moorage(servers.Moorage):
    def __init__(self, terms: Terms, folder: Path, settings: Sequence[str] = ()) -> None:
        lines = [*(settings or [f"template = {json.dumps(_JINJA)}"]), "[plugins.library]"]
        super().__init__("Moorage", terms, folder, [*lines, "ollama_stores = []"])

    def command(self, *words: object) -> None:
        variables = {
            "MOORAGE_HOST": self.process.address,
            "MOORAGE_HOME": os.environ["MOORAGE_HOME"],
            "MOORAGE_CONFIG": str(self.folder / "moorage.toml"),
        }
        _run([sys.executable, "-m", "moorage.core.cli", *words], variables)


class LlamaServer(servers.LlamaServer):
    def __init__(self, terms: Terms, folder: Path, program: Path, flags: Sequence[str] = ()) -> None:
        super().__init__(terms, folder, program, flags or ("--chat-template", _JINJA))
        self.name = "llama-server"


class Ollama(servers.Ollama):
    def __init__(self, terms: Terms, folder: Path, program: Path) -> None:
        super().__init__(terms, folder, program, _GO)

    def start(self) -> None:
        """Its models are created only at the first start."""
        if (self.folder / "Modelfile").exists():
            self.process.start([self._program, "serve"], "/api/version", self._variables)
        else:
            super().start()

    def command(self, *words: object) -> None:
        _run([self._program, *words, *["--insecure"] * (words[0] == "pull")], self._variables)


def _run(command: Sequence[object], variables: dict[str, str]) -> None:
    words, environment = list(map(str, command)), servers.environment(variables)
    done = subprocess.run(words, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        said = (done.stdout + done.stderr)[-500:].decode(errors="replace")
        raise BenchmarkError(f"`{' '.join(words)}` failed: {said}")
