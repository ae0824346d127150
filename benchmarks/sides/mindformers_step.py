"""Rank 0 of MindFormers' tuned `parallel_core` GPTModel, in the wrappers of its Trainer, on a virtual card."""

import json
import pickle
import sys
import types
from pathlib import Path
from unittest import mock

import mindspore as ms
import numpy as np
from mindformers.core.context.build_context import MFContextOperator
from mindformers.core.lr import CosineWithWarmUpLR
from mindformers.core.optim.fused_adamw import FusedAdamW
from mindformers.models.qwen3 import modeling_qwen3_train as qwen3
from mindformers.models.qwen3_moe.configuration_qwen3_moe import Qwen3MoeConfig
from mindformers.models.qwen3_moe.modeling_qwen3_moe_train import TrainingQwen3MoeForCausalLM
from mindformers.modules.transformer import TransformerOpParallelConfig
from mindformers.wrapper import wrapper
from mindspore.nn.wrap.cell_wrapper import _VirtualDatasetCell
from turns import serve

from mindllm.rehearsal.back_end import POOL_GIB, trace_step
from mindllm.runtime.setup import communicate_alone

TUNED = {
    "hidden_act": "swiglu",
    "hidden_dropout": 0.0,
    "position_embedding_type": "rope",
    **dict.fromkeys(("compute_dtype", "rotary_dtype", "layernorm_compute_dtype"), "bfloat16"),
    **dict.fromkeys(("use_flash_attention", "use_attn_mask_compression"), True),
    **dict.fromkeys(("apply_rope_fusion", "bias_swiglu_fusion"), True),
}
TUNED_EXPERTS = {
    "moe_grouped_gemm": True,
    "moe_permute_fusion": True,
    "router_dense_type": "float32",
    "moe_router_load_balancing_type": "seq_aux_loss",
}
SPEED_UP = {"grad_matmul_communication_overlap": True}  # as its guides to tuning have it


def start(dp, mp):
    sys.setrecursionlimit(10_000)
    ms.set_recursion_limit(10_000)
    ms.set_context(mode=ms.GRAPH_MODE, jit_config={"jit_level": "O0"})
    ms.set_device("Ascend")
    ms.runtime.set_memory(max_size=f"{POOL_GIB}GB")
    Path("speed_up.json").write_text(json.dumps(SPEED_UP))
    ms.set_context(ascend_config={"parallel_speed_up_json_path": "speed_up.json"})
    communicate_alone(0, dp * mp)
    ms.set_auto_parallel_context(
        parallel_mode="semi_auto_parallel",
        device_num=dp * mp,
        global_rank=0,
        enable_parallel_optimizer=True,
        enable_alltoall=True,
        dataset_strategy=((dp, 1),) * 3,
    )


def reshape_on_host(tensor, *shape):
    return ms.Tensor(tensor.asnumpy().astype(np.float32).reshape(*shape), tensor.dtype)


def training_step(model, dp, mp, ep, micro_batches):
    has_experts = "num_experts" in model

    class Network(TrainingQwen3MoeForCausalLM if has_experts else qwen3.TrainingQwen3ForCausalLM):
        def construct(self, input_ids, labels, loss_mask):
            return self.model(input_ids, labels=labels, loss_mask=loss_mask)

    parallel = TransformerOpParallelConfig(dp, mp, expert_parallel=ep, use_seq_parallel=mp > 1, vocab_emb_dp=False)
    settings = model | TUNED | {"parallel_config": parallel, "disable_lazy_inline": micro_batches == 1}
    config = Qwen3MoeConfig(**settings, **TUNED_EXPERTS) if has_experts else qwen3.Qwen3Config(**settings)
    layer, not_legacy = qwen3.get_gpt_layer_local_spec, types.SimpleNamespace(get_context={"use_legacy": False}.get)
    mock.patch.object(MFContextOperator, "get_mf_ctx_instance", lambda: not_legacy).start()
    with (
        ms.nn.no_init_parameters(),
        mock.patch.object(ms.Tensor, "reshape", reshape_on_host),
        # Without its query and key norms, the dense Qwen3 is the Llama that mindllm runs.
        mock.patch.object(qwen3, "get_gpt_layer_local_spec", lambda **given: layer(**given | {"qk_layernorm": False})),
    ):
        network = Network(config)
        schedule = CosineWithWarmUpLR(2e-5, warmup_steps=10, total_steps=1000)
        optimizer = FusedAdamW(network.trainable_params(), schedule, weight_decay=0.1)
        if micro_batches == 1:
            return wrapper.MFTrainOneStepCell(network, optimizer, use_clip_grad=True)
        network = _VirtualDatasetCell(wrapper.GradAccumulationCellWithMultiOutputs(network, micro_batches))
        return wrapper.MFPipelineWithLossScaleCell(network, optimizer, True, micro_batch_num=micro_batches)


def run_step(model, dp, mp, ep, micro_batches, traces, out):
    """One turn, which pickles the traced step to `out` and gives MindSpore's version. The batch stays on the card."""
    start(dp, mp)
    yield
    cell = training_step(model, dp, mp, ep, micro_batches).set_train()
    batch = [ms.mint.ones((micro_batches, model["seq_length"]), dtype=ms.int32) for _ in range(3)]
    cell.compile(*batch)
    for parameter in cell.get_parameters():
        if parameter.has_init:
            parameter.set_data(ms.mint.zeros(parameter.shape, dtype=parameter.dtype), slice_shape=parameter.sliced)
        else:
            ms.ops.assign(parameter, ms.Tensor(parameter.asnumpy()))
    step = trace_step(lambda _: [output.asnumpy() for output in cell(*batch)], Path(traces))
    Path(out).write_bytes(pickle.dumps(step))
    yield ms.__version__


if __name__ == "__main__":
    serve(run_step)
