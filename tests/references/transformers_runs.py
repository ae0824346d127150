"""What transformers makes of a model, as JSON on standard output. The request is JSON on standard input.

python tests/references/transformers_runs.py logits|replies|loss|tuning MODEL < request.json
"""

import json
import sys

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer


def logits(model, ids):
    return model(torch.tensor(ids)).logits.tolist()


def replies(model, prompts, **options):
    """The greedy reply to each prompt, alone."""
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)

    def reply(prompt):
        turns = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        return model.generate(**inputs, do_sample=False, **options)[0, inputs["input_ids"].shape[1] :].tolist()

    return list(map(reply, prompts))


@torch.no_grad()
def loss(model, texts):
    """The mean over the tokens of all texts, each of which ends with the end token."""
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    rows = [torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]]) for text in texts]
    tokens = sum(row.shape[1] - 1 for row in rows)
    return {
        "loss": sum(model(row, labels=row).loss.item() * (row.shape[1] - 1) for row in rows) / tokens,
        "tokens": tokens,
    }


def tuning(model, batches, clip_norm, weight_decay, **adamw):
    """The loss of each step. A batch is a list of rows, each with its `input_ids` and shifted `labels`."""
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == wide] for wide in (True, False))
    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": others, "weight_decay": 0}]
    optimizer, losses = torch.optim.AdamW(groups, **adamw), []
    for rows in batches:
        ids, labels = (torch.tensor([row[column] for row in rows]) for column in ("input_ids", "labels"))
        step_loss = F.cross_entropy(model(ids).logits.flatten(0, 1), labels.flatten())
        step_loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(step_loss.item())
    return losses


if __name__ == "__main__":
    task, name = sys.argv[1:]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    run = {"logits": logits, "replies": replies, "loss": loss, "tuning": tuning}[task]
    print(json.dumps(run(model, **json.load(sys.stdin))))
