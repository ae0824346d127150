"""The whole configuration of a run."""

from typing import Literal

from pydantic import Field, ValidationInfo, field_validator

from mindllm.config.cluster import AscendConfig, ParallelConfig
from mindllm.config.data import DataConfig, TokenizerConfig
from mindllm.config.model import GenerationConfig, LoraConfig, ModelConfig
from mindllm.config.section import Location, Section, Seed
from mindllm.config.training import CheckpointConfig, DpoConfig, OptimizerConfig, TrainConfig


class Config(Section):
    seed: Seed = 0
    """Decides initial weights, data order and dropout masks."""
    output_dir: Location = Field("output", min_length=1)
    """Receives `metrics.jsonl`, `config.yaml`, prepared data and checkpoints. It may be an `obs://` or `s3://` URL."""
    device: Literal["auto", "cpu", "ascend"] = "auto"
    """`auto` is Ascend on a machine that has an NPU, else CPU."""
    chip: str = "910B2"
    """What `rehearse`, `compile` and `check` assume where there is no card."""
    model: ModelConfig = ModelConfig()
    lora: LoraConfig | None = None
    """Train adapters, and leave the model's own weights as they are. `lora: {}` takes the defaults."""
    dpo: DpoConfig | None = None
    """Train on [preference pairs](preferences.md), with the starting weights as the reference. `dpo: {}` takes the
    defaults."""
    tokenizer: TokenizerConfig = TokenizerConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    parallel: ParallelConfig = ParallelConfig()
    ascend: AscendConfig = AscendConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    generation: GenerationConfig = GenerationConfig()

    @field_validator("data")
    @classmethod
    def _keeps_replies_apart(cls, data: DataConfig, info: ValidationInfo) -> DataConfig:
        """Even with no packing, a row holds a pair's two samples."""
        keys = ("reset_attention_mask", "reset_position_ids")
        if not info.data.get("dpo") or (data.isolates_samples and data.restarts_positions):
            return data
        if refused := [key for key in keys if getattr(data, key) is False]:
            raise ValueError(f"`{refused[0]}` is false, and DPO must keep a pair's replies apart; remove it")
        return data.model_copy(update=dict.fromkeys(keys, True))

    @property
    def micro_batch(self) -> int:
        """Rows that a data-parallel rank computes at once."""
        return self.train.micro_batch or (1 if self.parallel.pp > 1 else self.train.global_batch // self.parallel.dp)

    @property
    def has_accumulators(self) -> bool:
        """Whether a partitioned step collects its gradients in fp32 before it sums them over the ranks."""
        replicas = self.parallel.dp * self.parallel.cp
        widens = self.parallel.fp32_reduce and replicas > 1 and self.train.precision != "fp32"
        return self.accumulation > 1 or widens

    @property
    def shards_accumulators(self) -> bool:
        return self.parallel.shard_accumulators and self.accumulation > 1

    @property
    def sinks(self) -> bool:
        """Whether a card reads its batches from its data queue."""
        return self.ascend.sink and self.train.mode == "graph"

    @property
    def accumulation(self) -> int:
        """Micro-batches in one optimizer step."""
        return self.train.global_batch // (self.parallel.dp * self.micro_batch)
