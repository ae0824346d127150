"""Toy jobs, written as the overrides that a user would type, and the recipes for cards."""

from pathlib import Path

from mindllm import load_config
from mindllm.config import Config
from mindllm.config.loading import with_overrides
from mindllm.families import resolve_architecture

RECIPES = {
    f"{path.parent.name}/{path.stem}": path
    for path in sorted(Path(__file__).parents[1].glob("configs/*/*.yaml"))
    if load_config(path).parallel.cards > 1
}
TOY = (
    "model.family=baichuan2 model.layers=2 model.hidden=64 model.heads=4 model.ffn=96 model.vocab=61 "
    "data.seq_length=16 train.steps=3 train.global_batch=8 train.micro_batch=2 optimizer.eps=1e-3"
)
DPO = "dpo.beta=0.5 dpo.label_smoothing=0.1 dpo.sft_weight=0.2"
INTERLEAVED = "model.layers=4 parallel.pp=2 parallel.interleave=2"

EIGHT_EXPERTS = "model.experts=8 model.top_k=3"
QWEN3_MOE = f"model.family=qwen3_moe model.kv_heads=2 {EIGHT_EXPERTS}"
GLM4_MOE = f"model.family=glm4_moe model.kv_heads=2 model.head_dim=32 {EIGHT_EXPERTS}"
DEEPSEEK = (
    f"model.family=deepseek_v3 {EIGHT_EXPERTS} model.expert_groups=4 model.top_groups=2 model.rope_head_dim=16 "
    "model.v_head_dim=16"
)


def toy(*settings):
    """The config and the architecture of a small Baichuan2, with `settings` applied."""
    config, _ = with_overrides(Config(), " ".join([TOY, *settings]).split())
    return config, resolve_architecture(config.model, lora=config.lora)


def label_logprobs(engine, batch):
    """Of each label, as [rows, seq], and 0 where there is none. Every rank passes and gets all the rows."""
    from mindllm.objectives import TokenScores

    return -engine._evaluator.token_scores(batch, engine._ready(TokenScores(engine._ctx.mesh.pp)))[..., 0]
