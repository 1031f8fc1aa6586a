"""Files in Ollama's layouts, made from ones in llama.cpp's, and a store to keep them in as Ollama does."""

import hashlib
import json
import re

import gguf
import numpy as np

from tests.engine import tiny
from tests.library.sources import LAYER

_GEMMA3_TOWER = {
    r"patch_embd": "patch_embedding",
    r"position_embd": "position_embedding",
    r"post_ln": "post_layernorm",
    r"\.ln(\d)": r".layer_norm\1",
    r"attn_out": "attn_output",
    r"ffn_up": "mlp.fc1",
    r"ffn_down": "mlp.fc2",
    r"^mm\.": "mm.mm_",
}


def write_gemma3_pair(folder, seed=0):
    """A tiny Gemma 3 that runs, and its projector, as llama.cpp has them."""
    folder.mkdir(parents=True, exist_ok=True)
    reader = gguf.GGUFReader(tiny.write_model(folder / "base.gguf", architecture="qwen3", seed=seed))
    keys = {key.replace("qwen3", "gemma3"): value for key, value in keys_of(reader).items()}
    keys |= {"gemma3.rope.freq_base": 1e6, "gemma3.attention.layer_norm_rms_epsilon": 1e-6}
    keys |= {"tokenizer.ggml.add_space_prefix": False}
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    for block in range(tiny.BLOCKS):
        for norm in ("post_attention_norm", "post_ffw_norm"):
            tensors[f"blk.{block}.{norm}.weight"] = np.ones(tiny.WIDTH, "f4")
    tower = tiny.write_projector(folder / "tower.gguf")
    projector = rewritten(tower, folder / "mmproj.gguf", {"clip.use_gelu": True})
    return write(folder / "gemma3.gguf", "gemma3", keys, tensors), projector


def as_ollama_has_gemma3(path, model, projector, *, hollow=False):
    """One file, with the tower under its checkpoint's names, and without the keys that Ollama assumes."""
    text, tower = gguf.GGUFReader(model), gguf.GGUFReader(projector)
    keys = {
        key: value
        for key, value in keys_of(text).items()
        if not re.search("epsilon|freq_base|space_prefix", key)
    }
    vision = {
        key: value
        for key, value in keys_of(tower).items()
        if re.match(r"clip\.vision\.(?!image_[ms][et]|proj)", key)
    }
    keys |= {key.replace("clip", "gemma3"): value for key, value in vision.items()}
    tensors = {tensor.name: tensor for tensor in text.tensors}
    for tensor in tower.tensors:
        name = tensor.name
        for old, new in _GEMMA3_TOWER.items():
            name = re.sub(old, new, name)
        tensors[name] = tensor
    if not hollow:
        return write(path, "gemma3", keys, {name: tensor.data for name, tensor in tensors.items()})
    writer = _writer(path, "gemma3", keys)
    for name, tensor in tensors.items():
        shape = tensor.shape.tolist()[::-1]
        writer.add_tensor_info(name, shape, np.dtype("f4"), tensor.n_bytes, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + sum(tensor.n_bytes + 32 for tensor in tensors.values()))
    return path


def write(path, architecture, keys, tensors):
    writer = _writer(path, architecture, keys)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def rewritten(source, path, changes):
    """With other keys. None takes one out."""
    reader = gguf.GGUFReader(source)
    keys = {key: value for key, value in (keys_of(reader) | changes).items() if value is not None}
    architecture = reader.fields["general.architecture"].contents()
    return write(path, architecture, keys, {tensor.name: tensor.data for tensor in reader.tensors})


def put_in_store(root, name, weights, **config):
    """Move the file `weights` into an Ollama store. A sparse one is not read, and gets a made-up digest."""

    def layer(media_type, path):
        size = path.stat().st_size
        digest = hashlib.sha256(path.read_bytes() if size < 2**28 else name.encode()).hexdigest()
        path.replace(root / "blobs" / f"sha256-{digest}")
        return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": size}

    manifest = root / "manifests/registry.ollama.ai/library" / name / "latest"
    for folder in (manifest.parent, root / "blobs"):
        folder.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps(config))
    parts = {"config": layer("application/vnd.docker.container.image.v1+json", manifest)}
    manifest.write_text(
        json.dumps({"schemaVersion": 2, "layers": [layer(LAYER + "model", weights)], **parts})
    )


def keys_of(reader):
    fields = reader.fields.items()
    return {key: field.contents() for key, field in fields if not key.startswith(("GGUF.", "general.arch"))}


def _writer(path, architecture, keys):
    writer = gguf.GGUFWriter(path, architecture)
    adders = {str: writer.add_string, int: writer.add_uint32, bool: writer.add_bool}
    adders |= {float: writer.add_float32, list: writer.add_array}
    for key, value in keys.items():
        adders[type(value)](key, value)
    return writer
