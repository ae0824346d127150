"""Save the logits that transformers gives for a text, with its token ids.

python tests/references/transformers_logits.py MODEL TEXT OUT.npz
"""

import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

if __name__ == "__main__":
    name, text, out = sys.argv[1:]
    model, report = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        np.savez(out, input_ids=ids.numpy(), logits=model.eval()(ids).logits.numpy())
