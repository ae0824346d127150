"""The partitioner's settings, which a card and a rehearsal share."""

import mindspore as ms

from mindllm.config.schema import Config
from mindllm.parallel.world import World


def configure_partitioner(config: Config, world: World) -> None:
    parallel = config.parallel
    rows = (parallel.dp, 1)
    visibility = (*rows, 1) if config.data.mask == "tril" else rows
    ms.set_auto_parallel_context(
        parallel_mode="semi_auto_parallel",
        device_num=world.size,
        global_rank=world.rank,
        gradients_mean=False,  # the loss weights already sum to 1 over the global batch
        dataset_strategy=(rows, rows, visibility, rows, rows, rows),  # a rank is fed only its own rows
        pipeline_stages=parallel.pp,
        pipeline_config={"pipeline_scheduler": "1f1b", "pipeline_interleave": False},
        enable_parallel_optimizer=parallel.shard_optimizer and parallel.dp > 1,
        parallel_optimizer_config={
            "parallel_optimizer_threshold": 0,  # each parameter says whether it is cut
            "optimizer_level": "level2" if parallel.shard_accumulators else "level1",
        },
    )
