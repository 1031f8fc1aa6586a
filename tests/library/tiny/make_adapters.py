"""Run by a Python that has torch and PEFT: `python make_adapters.py FOLDER SOURCE CHECKPOINT`

It trains an adapter on CHECKPOINT, and gives random ones to a tiny model of each family, which the engine's
converter, in SOURCE, writes as `model.gguf`. Each folder gets `adapter/`, as PEFT saves it, and
`expected.json`, with a prompt and PEFT's own log probability for each of its tokens.
"""

import json
import runpy
import sys
from pathlib import Path

import peft
import torch
import transformers

TINY = runpy.run_path(Path(__file__).with_name("make.py"))
TABLES = runpy.run_path(Path(__file__).with_name("configs.py"))
TEXT, GEMMA3, NARROW = TABLES["TEXT"], TABLES["GEMMA3"], TABLES["NARROW"]
GRANITE4 = NARROW | {"layer_types": ["attention"] * 4, "num_local_experts": 0, "shared_intermediate_size": 96}
GRANITE4 |= {
    "position_embedding_type": "rope",
    "mamba_n_heads": 8,
    "mamba_n_groups": 1,
    "logits_scaling": 2.0,
    "attention_multiplier": 0.25,
    "mamba_d_state": 16,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_d_head": 16,
    "num_experts_per_tok": 0,
}
FAMILIES = {
    "llama": ("LlamaForCausalLM", TEXT),
    "granitemoehybrid": ("GraniteMoeHybridForCausalLM", GRANITE4),
    "smollm3": ("SmolLM3ForCausalLM", NARROW),
    "qwen2": ("Qwen2ForCausalLM", NARROW),
    "qwen3": ("Qwen3ForCausalLM", TEXT),
    "gemma2": (
        "Gemma2ForCausalLM",
        TABLES["GEMMA"] | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    ),
    "gemma3_text": ("Gemma3ForCausalLM", GEMMA3 | {"sliding_window_pattern": 6}),
    "phi3": ("Phi3ForCausalLM", NARROW | {"original_max_position_embeddings": 4096, "sliding_window": 4096}),
}
QUESTION = "<|im_start|>user\nWho keeps the harbour?<|im_end|>\n<|im_start|>assistant\n"
ANSWER = "Old Marrow the heron keeps it, and takes his toll in eels."


def save(model, folder, tokens, **more):
    model.eval().save_pretrained(folder / "adapter")
    with torch.no_grad():
        rows = model(input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1)
    logprobs = [rows[at, token].item() for at, token in enumerate(tokens[1:])]
    (folder / "expected.json").write_text(json.dumps({"tokens": tokens, "logprobs": logprobs, **more}))


def train(checkpoint, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    question = tokenizer.encode(QUESTION)
    tokens = torch.tensor([tokenizer.encode(f"{QUESTION}{ANSWER}<|im_end|>")])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(15):
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
    reply = model.eval().generate(input_ids=torch.tensor([question]), max_new_tokens=32, do_sample=False)
    answer = tokenizer.decode(reply[0, len(question) :], skip_special_tokens=True)
    save(model, folder, tokenizer.encode(TINY["PROMPT"]), question=QUESTION, answer=answer)


@torch.no_grad()
def randomise(family, folder, source):
    architecture, fields = FAMILIES[family]
    published = {"architectures": [architecture], "model_type": family, **fields}
    base = TINY["_random_model"](published)
    base.save_pretrained(folder / "checkpoint")
    (folder / "checkpoint/config.json").write_text(json.dumps(published))
    _, tokens = TINY["_write_tokenizer"](
        "gemma" if family.startswith(("gemma", "phi")) else family, folder / "checkpoint"
    )
    TINY["convert"](family, folder, source)
    ends = "" if fields["tie_word_embeddings"] else "|lm_head|embed_tokens"
    config = peft.LoraConfig(
        target_modules=rf"(.*\.)?(\w+_proj|shared_mlp\.\w+_linear{ends})",
        lora_alpha=1,
        use_rslora=True,
        rank_pattern={"o_proj": 4},
        alpha_pattern={r"layers\.1\..*": 2},
        init_lora_weights=False,
    )
    save(peft.get_peft_model(base, config), folder, tokens)


if __name__ == "__main__":
    root, source, checkpoint = map(Path, sys.argv[1:])
    torch.manual_seed(0)
    torch.set_num_threads(1)
    runpy.run_path(TINY["SCRIPT"])["mend"](str(source))
    for family in FAMILIES:
        randomise(family, root / family, source)
    train(checkpoint, root / "trained")
