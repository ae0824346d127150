"""The logits that PEFT gives, as JSON.

Standard input is a JSON list of [base, adapter, token ids]. The adapter may be null.
"""

import json
import sys
import warnings

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM


def logits(base, adapter, ids):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, experts_implementation="eager")
    if adapter is None:
        return model.eval()(torch.tensor(ids)).logits.tolist()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # of missing tensors, unknown keys or a wrong fan_in_fan_out
        return PeftModel.from_pretrained(model, adapter).eval()(torch.tensor(ids)).logits.tolist()


if __name__ == "__main__":
    print(json.dumps([logits(*request) for request in json.load(sys.stdin)]))
