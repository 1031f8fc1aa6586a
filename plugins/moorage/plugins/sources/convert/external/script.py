"""What the converter's Python runs: `script.py SOURCE ARGUMENT...`. It can import nothing of Moorage's."""

import json
import os
import runpy
import sys
import threading
from importlib import import_module
from pathlib import Path
from typing import Any


def mend(source: str) -> None:
    """Two faults of the pinned converter, each of which spoils a projector."""
    sys.path[:0] = [source, f"{source}/gguf-py"]
    llava = import_module("conversion.llava").LlavaVisionModel

    # Mistral 3: it needs one row of the text model's embeddings, and filters them out first.
    keep = llava.filter_tensors
    llava.filter_tensors = staticmethod(lambda item: item if "embed_tokens" in item[0] else keep(item))

    # Llama 4: its second norm has a name that is also listed for Gemma 4, where it means another.
    llama4 = import_module("conversion.llama4").Llama4VisionModel
    name_of = llama4.map_tensor_name
    llama4.map_tensor_name = lambda *given: name_of(*given).replace("attn_post_norm", "ln2")


def keep_end_tokens(tokens: list[int]) -> None:
    """The converter keeps one token that ends a reply. The whole list goes beside it."""
    writer, key = import_module("gguf").GGUFWriter, "tokenizer.ggml.eos_token_ids"
    add_one = writer.add_eos_token_id

    def add_all(self: Any, token: int) -> None:
        add_one(self, token)
        if len(tokens) > 1 and key not in self.kv_data[0]:
            self.add_array(key, tokens)

    writer.add_eos_token_id = add_all


def add_metadata(texts: dict[str, str]) -> None:
    """Keys that the converter does not know."""
    writer = import_module("gguf").GGUFWriter
    add_architecture = writer.add_architecture

    def add_all(self: Any) -> None:
        add_architecture(self)
        for key, text in texts.items():
            self.add_string(key, text)

    writer.add_architecture = add_all


def read_vocabulary_only() -> None:
    """Have `--vocab-only` write nothing. Other keys may be known only once the tensors are read."""
    import_module("conversion.base").TextModel.write_vocab = lambda model: model.set_vocab()


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    tree = sys.argv.pop(1)
    mend(tree)
    read_vocabulary_only()
    keep_end_tokens([int(token) for token in os.environ.get("END_TOKENS", "").split()])
    add_metadata(json.loads(Path(os.environ["ADDED_METADATA"]).read_bytes()))
    try:
        runpy.run_path(f"{tree}/convert_hf_to_gguf.py", run_name="__main__")
    except Exception as error:  # its reason must be the last line
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
