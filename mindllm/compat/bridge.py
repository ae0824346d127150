"""Importing this module registers our decoder with MindFormers 1.9, so that its own `Trainer` can train it."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import mindspore as ms
import numpy as np
from mindformers.models import PretrainedConfig, PreTrainedModel
from mindformers.tools.register import MindFormerModuleType, MindFormerRegister
from mindformers.wrapper import MFTrainOneStepCell
from mindspore import Tensor, ops
from pydantic import BeforeValidator

from mindllm import checkpoint
from mindllm.checkpoint.export import export_weights
from mindllm.compat.mindformers_keys import PRECISIONS
from mindllm.config.cluster import FusedConfig
from mindllm.config.document import Document
from mindllm.config.loading import validate
from mindllm.config.model import ModelConfig
from mindllm.config.section import Count, Rows, Section, Seed
from mindllm.config.training import Precision
from mindllm.data.types import IGNORE
from mindllm.errors import UserError
from mindllm.families import resolve_architecture
from mindllm.families.family import Format
from mindllm.formats.arrays import InMemory
from mindllm.objectives import LanguageModel
from mindllm.planning.chips import chip_of_soc
from mindllm.planning.kernels import choose_kernels
from mindllm.runtime._mindspore import soc_name
from mindllm.runtime.context import BuildContext
from mindllm.runtime.parameters import assign, read
from mindllm.runtime.partitioner import is_split_by_others
from mindllm.spec.decoder import decoder_spec
from mindllm.spec.execution import Execution
from mindllm.spec.params import WEIGHTS
from mindllm.spec.placement import shards


class _ModelKeys(Section):
    model: ModelConfig
    seq_length: Count
    batch_size: Rows
    compute_dtype: Annotated[Precision, BeforeValidator(lambda name: PRECISIONS.get(name, name))]
    seed: Seed


@MindFormerRegister.register(MindFormerModuleType.CONFIG)
class MindllmConfig(PretrainedConfig):
    """`model` is our `model` block, and `seed` decides fresh weights. The other keys mean what they do for Llama."""

    model_type = "mindllm"

    def __init__(
        self,
        model: dict[str, Any] | None = None,
        seq_length: int = 1024,
        batch_size: int = 1,
        compute_dtype: str = "float32",
        pad_token_id: int = 0,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model, self.seq_length, self.batch_size = dict(model or {}), seq_length, batch_size
        self.compute_dtype, self.pad_token_id, self.seed = compute_dtype, pad_token_id, seed


@MindFormerRegister.register(MindFormerModuleType.MODELS)
class MindllmForCausalLM(PreTrainedModel):
    """Rows of `seq_length + 1` ids, and their unshifted labels if there are any, in. The mean loss out."""

    config_class = MindllmConfig

    def __init__(self, config: MindllmConfig) -> None:
        super().__init__(config, auto_prefix=False)
        if is_split_by_others():
            raise UserError("The bridge runs on one device or data-parallel. For other layouts, use `mindllm train`.")
        dataset = getattr(config, "dataset_config", None)  # the Trainer adds it, with the batch size filled in
        values = {key: getattr(config, key) for key in _ModelKeys.model_fields}
        values |= {"batch_size": dataset["batch_size"]} if dataset else {}
        keys, _ = validate(_ModelKeys, "model.model_config", [Document(values)])
        rows, length = keys.batch_size, keys.seq_length
        stored = checkpoint.open_weights(keys.model.weights, keys.model) if keys.model.weights else None
        arch = resolve_architecture(keys.model, stored=stored.architecture if stored else None)
        if lacked := "experts" if arch.experts else arch.training_only_layers:
            raise UserError(f"The bridge cannot train {lacked}. For those, use `mindllm train`.")
        chip = chip_of_soc(soc_name()) if ms.get_context("device_target") == "Ascend" else None
        run = Execution(precision=keys.compute_dtype, micro_batch_size=rows, seq_length=length)
        spec, run = decoder_spec(arch), replace(run, kernels=choose_kernels(run, arch, chip, FusedConfig()))
        self.ctx, self.arch, self.shards = BuildContext.of(spec, run, seed=keys.seed), arch, shards(spec, run.mesh, 0)
        self.decoder, self.source = LanguageModel(arch).model(spec, self.ctx), stored.folder if stored else None
        assign(self.ctx.parameters, self.ctx.weights(spec, checkpoint.InitialState(stored, arch, keys.seed)))
        self.pad_id, self.has_dropout = config.pad_token_id, arch.dropout > 0
        self.positions = Tensor(np.tile(np.arange(length, dtype=np.int32), (1, rows)))
        self.ones = Tensor(np.ones((1, rows * length), np.int32))
        self.random = ops.UniformInt()

    def construct(self, input_ids: Tensor, labels: Tensor | None = None) -> Tensor:
        targets = ops.reshape((input_ids if labels is None else labels)[:, 1:], (1, -1))
        counted = ops.cast(targets != (self.pad_id if labels is None else IGNORE), ms.float32)
        seeds = self.ones
        if self.has_dropout:
            seeds = self.random(seeds.shape, Tensor(0, ms.int32), Tensor(2**30, ms.int32)) * 2 + 1
        tokens, weights = ops.reshape(input_ids[:, :-1], (1, -1)), counted / ops.maximum(counted.sum(), 1.0)
        return self.decoder(tokens, self.positions, self.ones, seeds, self.ones, targets, weights)

    def export_weights(self, out: str | os.PathLike[str], to: Format = "hf") -> None:
        """Write the weights as they are now, in a form that `model.weights` takes."""
        tensors = {
            tensor.name: InMemory(tensor.values)
            for shard in self.shards
            for tensor in shard.slices(WEIGHTS, read(self.ctx.parameters[shard.param.name]))
        }
        weights = checkpoint.Weights(architecture=self.arch, folder=self.source or Path(out), tensors=tensors)
        export_weights(weights, None, to, Path(out))


@MindFormerRegister.register(MindFormerModuleType.WRAPPER)
class MindllmCpuTrainOneStepCell(MFTrainOneStepCell):
    """MindFormers' step reads overflow from a register that only a card has."""

    def get_overflow_status(self, status: Tensor, compute_output: tuple[Tensor, ...]) -> Tensor:
        return ~ops.isfinite(ops.addn([ops.cast(gradient, ms.float32).sum() for gradient in compute_output]))
