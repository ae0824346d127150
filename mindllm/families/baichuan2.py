"""Baichuan2: Baichuan with a larger vocabulary and a head whose rows have unit length."""

from dataclasses import replace

from mindllm.families.baichuan import BAICHUAN

VOCAB = 125696

BAICHUAN2 = replace(
    BAICHUAN,
    presets={
        size: replace(arch, family="baichuan2", vocab=VOCAB, head="normalized")
        for size, arch in BAICHUAN.presets.items()
    },
    recognises=lambda config: config.get("vocab_size") == VOCAB,
)
