"""The keys of the Model Zoo's CPM file, which holds a block for each of its scripts and clusters."""

from typing import Literal

from mindllm.compat.rules import Table, ignored, read, refused
from mindllm.config.values import Count, NonNegative, PathName, Positive

Mode = Literal["train", "finetune", "zero_shot", "dev", "test", "export"]

SINGLE, MULTI = "config_train_single_machine", "config_train_multi_machine"
EVALUATING = {"zero_shot": "config_zero_shot", "dev": "finetune_dev", "test": "finetune_test"}
BLOCKS = (SINGLE, MULTI, *(f"{name}_{end}" for name in EVALUATING.values() for end in ("standalone", "distrubute")))

SHAPE = {"layers": "num_hidden_layers", "hidden": "hidden_size", "heads": "num_attention_heads", "vocab": "vocab_size"}
CLOUD = {"data_path": "data_url", "load_path": "checkpoint_url", "output_path": "train_url"}


def _in(blocks: tuple[str, ...], names: str) -> str:
    return " ".join(f"{block}.{{{names}}}" for block in blocks)


MODEL_ZOO = Table(
    "the Model Zoo's CPM file",
    (
        read("run_mode", Mode, "Ours, in place of the Model Zoo's five scripts. Default: what the paths ask for"),
        read("multi_machine distribute", bool, "Choose the block for training, and that for evaluation", False),
        read("dataset dev_dataset test_dataset", str, "`data.train` and `data.eval`"),
        read(
            "dataset_path dev_data_path test_data_path", PathName, "`data.mindrecord.answer_ids`, read from that JSON"
        ),
        read("truth_labels_path", str, "`data.mindrecord.answers`"),
        read("pretrain_ckpt_path ckpt_path_doc", PathName, "`model.weights`, for training and for the other modes"),
        read("has_train_strategy", bool, "`model.strategy`: the `train_strategy.ckpt` beside the rank folders", True),
        read("ckpt_epoch", Count, "The epoch whose checkpoint is used. A run without it gives its best"),
        read("save_checkpoint_path", PathName, "`output_dir`. The working directory becomes `output`", "."),
        read("result_path", PathName, "Testing adds a line to this file: checkpoint, dev accuracy, test accuracy"),
        read("file_name", PathName, "The folder that export writes", "cpm"),
        read("device_target", Literal["Ascend", "CPU"], "`device`"),
        read("enable_profiling", bool, "`ascend.profile_steps: [1, 10]`", False),
        read("enable_modelarts", bool, "Whether the next row counts", False),
        read(
            " ".join(f"{folder} {url}" for folder, url in CLOUD.items()),
            PathName,
            "A path inside each folder is read from, or written to, the URL after it",
        ),
        read(_in(BLOCKS, " ".join(SHAPE.values())), Count, "`model.size`, or the shape"),
        read(_in(BLOCKS, "seq_length"), Count, "`data.seq_length`"),
        read(_in(BLOCKS, "dp mp"), Count, "`parallel.dp` and `mp`. A standalone block has one device", 1),
        read(_in(BLOCKS, "batch_size"), Count, "`train.micro_batch` x dp", 1),
        read(_in(BLOCKS[:2], "grad_accumulation_step"), Count, "`train.global_batch`: this x `batch_size`", 1),
        read(_in(BLOCKS[:2], "epoch"), Count, "`train.epochs`"),
        read(_in(BLOCKS[:2], "lr eps"), Positive, "The keys of those names in `optimizer`"),
        read(_in(BLOCKS[:2], "weight_decay"), NonNegative, "`optimizer.weight_decay`"),
        read(_in(BLOCKS[:2], "warmup_steps"), NonNegative, "`optimizer.warmup_fraction`, with the `cpm` schedule"),
        read(_in(BLOCKS[:2], "dropout"), NonNegative, "`model.dropout`"),
        ignored(_in(BLOCKS[:2], "end_learning_rate power"), "the Model Zoo never reads them either"),
        ignored(_in(BLOCKS[:2], "sink_size"), "steps reach the card one at a time"),
        ignored(_in(BLOCKS, "rank_size") + " ckpt_partition", "the layout and the files give the number of ranks"),
        refused("file_format", "graphs are exported as MindIR", ("MINDIR",)),
    ),
)
