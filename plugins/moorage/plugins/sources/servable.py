"""Models that Moorage cannot serve, which are refused before their weights are downloaded."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from moorage.sdk import BadRequestError, Host
from moorage.sdk.gguf import Header
from moorage.sdk.store import Name


class _Kind(NamedTuple):
    description: str
    families: tuple[str, ...]
    """Their architectures in a GGUF."""
    classes: str
    """Matches their architectures in a checkpoint's config.json."""


_KINDS = (
    _Kind("an encoder-decoder model", ("t5",), r"U?M?T5(?!Encoder)\w*"),
    _Kind("a diffusion model", ("dream", "llada", "llada-moe", "rnd1"), r"DreamModel|LLaDA\w*|RND1"),
    _Kind("an audio decoder", ("wavtokenizer-dec",), r"WavTokenizerDec"),
)
ARCHITECTURES = """
afmoe apertus arcee arctic arwkv7 baichuan bailingmoe bailingmoe2 bailingmoe3 beam bert bitnet bloom
chameleon chatglm clef clip clover_moe codeshell cogvlm cohere2 cohere2moe command-r dbrx deci deepseek
deepseek2 deepseek2-ocr deepseek32 deepseek4 deepseek41 dflash domynedge dots1 dots3note dream eagle3
ernie4_5 ernie4_5-moe eurobert exaone exaone-moe exaone4 falcon falcon-h1 flint gemma gemma-embedding
gemma-embedding2 gemma2 gemma3 gemma3n gemma4 gemma4-assistant glm-dsa glm4 glm4moe glm5-next gpt-oss gpt2
gptj gptneox granite granite_swa granitehybrid granitemoe graniteswitch grok grovemoe hrm_text hunyuan-dense
hunyuan-moe hunyuan_vl hy_v3 hy_v4 inkling2 inkling2_loop internlm2 jais jais2 jamba jina-bert-v2
jina-bert-v3 k2-horizon kimi-k3 kimi-k31 kimi-linear kokoro kolibri1 laguna lfm2 lfm2moe lfm3 limite llada
llada-moe llama llama-embed llama4 maincoder maion-coder mamba mamba2 maple mellum metis16 mimo2 minicpm
minicpm3 minimax-01 minimax-m2 minimax-m3 mistral-large4 mistral3 mistral4 modern-bert moshi mpt
muse-glimmer muse-spark nanbeige nemotron nemotron_h nemotron_h_moe neo-bert nomic-bert nomic-bert-moe olmo
olmo2 olmoe openelm orion paddleocr pangu-embedded phi2 phi3 phimoe plamo plamo2 plamo3 plm pockettts qwen
qwen2 qwen2moe qwen2vl qwen3 qwen35 qwen35moe qwen3moe qwen3next qwen3tts qwen3vl qwen3vlmoe qwen4exp refact
ricursive rnd1 rwkv6 rwkv6qwen2 rwkv7 seed_oss sensenova_u1 smallthinker smollm3 spark2_5 stablelm starcoder
starcoder2 step35 t5 t5encoder talkie tiny-voca vllm-decision2 wavtokenizer-dec xing4_0 xverse zaya1 zonos3
""".split()  # noqa: SIM905
"""Those that the pinned llama.cpp knows. Asking it would add a child process to every pull."""
_RANK_POOLING = 4
_REMEDY = "Use a decoder-only chat model, an embedding model, or a reranker that was converted whole."


def check_classes(name: str, classes: Iterable[object]) -> None:
    for found in map(str, classes):
        if kind := next((kind for kind in _KINDS if re.fullmatch(kind.classes, found)), None):
            raise _refusal(name, f"{kind.description} ({found})")


def check_header(name: str, header: Header) -> None:
    family = header.architecture
    pooling = header.number(f"{family}.pooling_type")
    for kind in _KINDS:
        if family in kind.families and not pooling:  # some are published as embedders, which do work
            raise _refusal(name, f"{kind.description} ({family})")
    has_head = any(tensor.name.startswith("cls.") for tensor in header.tensors)
    if pooling == _RANK_POOLING and not has_head and header.number("split.count") <= 1:
        raise _refusal(name, "a reranker with no classifier head")


def check_architecture(host: Host, name: Name, header: Header) -> None:
    """Another engine may know it, and so may a program that the config runs on the file."""
    tables = host.config.models.items()
    if (
        header.architecture not in ARCHITECTURES
        and set(host.plugins.implementers("moorage_load_backend")) <= {"llama", "kernels"}
        and name not in (Name.parse(table.source or key) for key, table in tables if "command" in table.extra)
    ):
        raise BadRequestError(
            f'{name} has the architecture "{header.architecture:.60}", which the engine does not know.',
            "Upgrade Moorage. To pull it for another program, first give it a table with that `command`.",
        )


def _refusal(name: str, what: str) -> BadRequestError:
    return BadRequestError(f"{name} is {what}, which Moorage cannot serve.", _REMEDY)
