"""transformers on PyTorch, in fp32 on CPU."""

import json
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM
from turns import peak_gib, serve


def create(folder, **shape):
    torch.manual_seed(0)
    yield
    yield LlamaForCausalLM(LlamaConfig(**shape)).save_pretrained(folder)


def multiply(size, times):
    matrix = torch.randn(size, size)
    while True:
        yield
        for _ in range(times):
            matrix @ matrix


def train(weights, tokens, compiled, clip_norm, weight_decay, **adamw):
    """A turn is a step: its loss, and the peak memory. `tokens` names a file of [steps, rows, length + 1] ids."""
    model = AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32).train()
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == wide] for wide in (True, False))
    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, fused=True, **adamw)

    def loss_of(ids):
        logits = model(ids[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())

    forward = torch.compile(loss_of) if compiled else loss_of
    yield
    for ids in torch.from_numpy(np.load(tokens)).long():
        loss = forward(ids)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        yield {"loss": loss.item(), "peak_gib": peak_gib()}


def decode(weights, prompts, new_tokens):
    """A turn gives the greedy replies to the next batch of prompts."""
    model = AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32).eval()
    model.generation_config.eos_token_id = None  # every reply has the full length
    yield
    for ids in torch.tensor(prompts):
        texts = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=new_tokens)
        yield texts[:, ids.shape[1] :].tolist()


def answer(weights, rounds):
    """A turn gives the text and the length of each reply of a round. The clients' requests make a batch at a time."""
    model = AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(weights, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    yield
    for batches in json.loads(Path(rounds).read_bytes()):
        replies = []
        for prompts, limits in (zip(*batch, strict=True) for batch in batches):
            inputs = tokenizer.pad({"input_ids": list(prompts)}, return_tensors="pt")
            made = model.generate(**inputs, do_sample=False, max_new_tokens=max(limits))[:, inputs.input_ids.shape[1] :]
            for ids, limit in zip(made.tolist(), limits, strict=True):
                count = min(limit, [*ids, tokenizer.eos_token_id].index(tokenizer.eos_token_id) + 1)
                replies.append((tokenizer.decode(ids[:count], skip_special_tokens=True), count))
        yield replies


if __name__ == "__main__":
    serve(create, multiply, train, decode, answer)
