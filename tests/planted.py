"""Faults to plant in a copy of the source.

Each is a pattern and its replacement. It names no file and few identifiers, so it survives a move or a rename, and
`test_planted.py` says at once if it has not.
"""

import os
import re
import shutil
from pathlib import Path

import mindllm

PACKAGE = Path(mindllm.__file__).parent
_IS_REQUESTED = "__import__('mindllm.request').request.take()"
_REQUEST = """
import pathlib

def take():
    "Whether this process is the one that gets to delete the file `request`, beside the package."
    try:
        pathlib.Path(__file__).parents[1].joinpath("request").unlink()
    except FileNotFoundError:
        return False
    return True
"""
FAULTS = {
    "gradients_mean": (r"gradients_mean=False", "gradients_mean=True"),
    "replicas counted twice in the norm": (r"\[1 / \(\w+\.replicas [^)]*\)", "[1"),
    "the loss's gradient not made up for its split": (r"= dout\[0\] \* self\.\w+", "= dout[0]"),
    "slopes not split with the heads": (
        r"= (\w+)\((\w+\.heads)\) \* (\w+)\n",
        r"= np.tile(\1(\2 // ctx.mesh.mp), ctx.mesh.mp) * \3\n",
    ),
    "ALiBi not rescaled for flash attention": (r"math\.sqrt\(\w+\.head_\w+\)", "1.0"),
    "flash attention's mask not inverted": (
        r"ops\.cast\(self\.\w+\((\w+)\), ms\.uint8\)",
        r"ops.reshape(\1, (2, 1, 16, 16))",
    ),
    "a causal mask that only the compiler accepts": (r"np\.ones\(\(\w+,\) \* 2,", "np.ones((128, 128),"),
    "an overflow seen by one stage only": (r"(?s) (\w+)( = [^\n]*self\.saturation\(.*, )\w+\[1:2\] ==", r" \1\2\1 =="),
    "controls that reach the card only once": (r"ms\.ops\.assign\(self\.\w+\[CONTROLS\], self\.\w+\)", "pass"),
    "samples' ends that fall a token short": (r"= places \+ 1\n", r"= np.where(places + 1 < tokens, places, tokens)\n"),
    "a chunk of the vocabulary taken for all of it": (r"ops\.exp\(own_log_sum - log_sum\)", "ops.exp(log_sum * 0)"),
    "a second set-up in one process": (r"(\w+) = \1 or (_Card\()", r"\1 = \2"),
    "a lost GetNext": (r"ops\.depend\((self\.\w+\(\*(\w+)\)), \2\)", r"\1"),
    "a router in fp32": (r"\w+\.dtype if \S+ else ms\.float32", "ms.float32"),
    "a wrong SwiGLU kernel": (r"return silu\((\w+)\) \* (\w+)\n", r"return silu(\2) * \1 * 2\n"),
    "LayerNorm's gradient with no epsilon": (r"auto_generate\.LayerNormV3 if", "ms.ops.LayerNorm if"),
    "a look-up's gradient in 16 bits": (r"\.requires_grad and \w+\.dtype != ms\.float32", ".requires_grad and False"),
    "a decoding kernel that reads past a slot's end": (r"(k\[row), :, :length\], (v\[row), :, :length\]", r"\1], \2]"),
    "a ReduceScatter that swaps its parts": (r"(reduce_scatter\(sent, _REDUCTIONS\[detail\]\))", r"\1[::-1]"),
    "an HCCL call that fails on request": (
        r"( +)(joins = request\[)",
        rf"\1if {_IS_REQUESTED}: raise CardError('failed')\n\1\2",
    ),
    "a CPU's all-reduce that fails on request": (
        r"( +)(return ops\.AllReduce\(\)\(Tensor)",
        rf"\1if not self.chip and {_IS_REQUESTED}: raise RuntimeError('AllReduce failed')\n\1\2",
    ),
}


def plant(fault, package=PACKAGE):
    """The one file that the fault belongs in, and its text with the fault."""
    pattern, replacement = FAULTS[fault]
    texts = {path: path.read_text() for path in package.rglob("*.py")}
    places = [path for path, text in texts.items() for _ in re.finditer(pattern, text)]
    assert len(places) == 1, f"{fault!r} must fit one place, and fits {places}"
    return places[0], re.sub(pattern, replacement, texts[places[0]])


def with_faults(folder, *faults):
    """The environment in which `folder` holds the mindllm that is imported."""
    shutil.copytree(PACKAGE, folder / "mindllm")
    (folder / "mindllm/request.py").write_text(_REQUEST)
    for fault in faults:
        path, text = plant(fault, folder / "mindllm")
        path.write_text(text)
    return os.environ | {"PYTHONPATH": str(folder)}
