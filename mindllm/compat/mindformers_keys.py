"""The keys of a MindFormers 1.0 to 1.3 recipe, with MindFormers' own defaults."""

from typing import Annotated, Literal

from pydantic import Field

from mindllm.compat.recipe import Table, copied, ignored, read, refused
from mindllm.config.section import Count, Degree, Fraction, Integer, NonNegative, PathName, Positive, Seed, Whole
from mindllm.families import LIMITS

M = "model.model_config."
PET = f"{M}pet_config."
SAVING = "callbacks.CheckpointMonitor."
TRAINING_MODES = ("train", "finetune")

Mode = Literal["train", "finetune", "eval", "predict", "export"]
Layers = Annotated[int, Field(ge=1, le=LIMITS["layers"])]
ByLayer = Annotated[bool | list[int] | list[object] | dict[str, object], Field(union_mode="left_to_right")]

# The family and the position scheme of each model class.
CLASSES = {
    "LlamaForCausalLM": ("llama", "rope"),
    "Baichuan13BForCausalLM": ("baichuan", "alibi"),
    "Baichuan7BV2ForCausalLM": ("baichuan2", "rope"),
    "Baichuan13BV2ForCausalLM": ("baichuan2", "alibi"),
    "BloomLMHeadModel": ("bloom", "alibi"),
}
PRECISIONS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
# Whether each optimizer corrects the bias of its moments.
OPTIMIZERS = dict.fromkeys(
    ("FP32StateAdamWeightDecay", "fp32_adamw", "AdamWeightDecay", "adamw", "FusedAdamWeightDecay", "fused_adamw"), False
) | dict.fromkeys(("AdamW", "AdamWeightDecayX"), True)
SCHEDULES = {
    "CosineWithWarmUpLR": "cosine",
    "CosineWithRestartsAndWarmUpLR": "cosine_with_restarts",
    "LinearWithWarmUpLR": "linear",
    "PolynomialWithWarmUpLR": "polynomial",
    "ConstantWarmUpLR": "constant_with_warmup",
}


def _one_of(names: object) -> object:
    return Literal[tuple(names)]  # type: ignore[arg-type]


def _datasets(names: str) -> str:
    return f"train_dataset.{{{names}}} eval_dataset.{{{names}}}"


_RUN = (
    read("run_mode", Mode, "What the `run_*.py` scripts do, and which weights and data count", "train"),
    copied("seed", Seed, "seed"),
    read("output_dir", PathName, "`output_dir`", "output"),
    read("remote_save_url", PathName, "`output_dir`, if it is an `obs://` or `s3://` URL"),
    read("load_checkpoint", PathName, "`model.weights`"),
    read(
        f"{M}checkpoint_name_or_path",
        PathName,
        "The same, with no `load_checkpoint`. Never in train, and in finetune only if it exists",
    ),
    copied("src_strategy_path_or_dir", str, "model.strategy"),
    read("resume_training", bool, "`checkpoint.resume`: `latest`, or `never`", False),
    read("do_eval", bool, "Whether training evaluates as it goes", False),
    read("eval_step_interval eval_epoch_interval", int, "`train.eval_every`"),
    read(f"{SAVING}type", str, "Saving during the run. Without it, only the last step is saved"),
    read(f"{SAVING}save_checkpoint_steps", Count, "`checkpoint.every`", 1),
    read(f"{SAVING}keep_checkpoint_max", Count, "`checkpoint.keep`", 5),
    read("profile init_start_profile", bool, "Whether to profile, and whether from the first step", False),
    read("profile_start_step profile_stop_step", Count, "`ascend.profile_steps`"),
    read("profile_memory profile_communication", bool, "`ascend.profile_extras`", False),
    read("context.device_target", Literal["Ascend", "CPU"], "`device`"),
    read("context.mode", Annotated[int, Field(ge=0, le=1)], "`train.mode`. PyNative also turns recomputation off", 0),
    read("context.device_id", Whole, "`ascend.device_id` on one card. Under msrun it has no effect"),
    read("context.max_device_memory", str, "`ascend.max_memory_gb`. Up to 32GB, it also sets `chip`"),
    read("context.jit_config.jit_level", Literal["O0", "O1", "O2"], "`ascend.jit_level`. O2 becomes O0"),
    copied("context.save_graphs", bool, "ascend.save_graphs"),
    read("context.deterministic train_precision_sync", bool, "`ascend.deterministic`", False),
    copied("runner_config.sink_mode", bool, "ascend.sink"),
)

_MODEL = (
    read("model.arch.type", _one_of(CLASSES), f"`model.family`: {', '.join(CLASSES)}"),
    read("trainer.model_name", str, "Tells Baichuan-7B from Llama, whose class it uses", ""),
    read(f"{M}num_layers", Layers, "`model.size`, or `model.layers`"),
    read(f"{M}{{hidden_size num_heads n_kv_heads vocab_size}}", Count, "`model.size`, or the shape"),
    read(f"{M}{{intermediate_size multiple_of expand_ratio}}", Count, "`model.ffn`"),
    read(f"{M}ffn_dim_multiplier", Positive, "`model.ffn`"),
    read(f"{M}{{seq_length max_position_embedding}}", Count, "`data.seq_length` and `model.positions`"),
    read(f"{M}rms_norm_eps", Positive, "`model.norm_eps`", 1e-5),
    read(f"{M}theta", Positive, "`model.rope_theta`", 10000.0),
    read(f"{M}extend_method", Literal["None", "PI", "NTK", "LLAMA3"], "`model.rope_scaling`; NTK scales the base"),
    read(
        f"{M}scaling_factor {M}pretrain_seqlen "
        f"{M}scaling_factor.{{factor low_freq_factor high_freq_factor original_max_position_embeddings}}",
        Positive,
        "The amount of that scaling",
    ),
    read(f"{M}tie_word_embeddings", bool, "`model.head: tied`", False),
    read(f"{M}qkv_has_bias", bool, "`model.family: qwen2`, which is Llama with these biases", False),
    read(f"{M}{{hidden_dropout_rate attention_dropout_rate}}", Fraction, "`model.dropout`, in BLOOM", 0.1),
    read(f"{M}hidden_act", Literal["gelu", "fast_gelu", "silu"], "The family's own. `fast_gelu` becomes GELU"),
    read(f"{M}compute_dtype", _one_of(PRECISIONS), "`train.precision`", "float16"),
    copied(f"{M}use_flash_attention", bool, "ascend.fused.flash_attention"),
    copied(f"{M}fused_rms_norm", bool, "ascend.fused.rms_norm"),
    read(f"{PET}pet_type", Literal["lora"], "The `lora` block"),
    read(f"{PET}lora_rank", Count, "`lora.rank`", 8),
    read(f"{PET}lora_alpha", Positive, "`lora.alpha`", 16.0),
    read(f"{PET}lora_dropout", Fraction, "`lora.dropout`", 0.01),
    read(
        f"{PET}target_modules",
        str,
        "`lora.targets`: the layers whose MindFormers names match, by a [plain pattern](models.md#lora)",
    ),
    read("processor.tokenizer.vocab_file", PathName, "`tokenizer.path`. Only predict needs it to exist"),
    read("processor.tokenizer.type", str, "Llama 3 takes the `tokenizer.json` beside `vocab_file`", ""),
    read("processor.tokenizer.add_bos_token", bool, "`generation.add_start`. It is on for LlamaTokenizer"),
    read(f"{M}eos_token_id", int | list[int], "`generation.stop_ids` and `data.mindrecord.end_id`", 2),
    read(f"{M}pad_token_id", Whole, "`data.mindrecord.pad_id`"),
    copied(f"{M}ignore_token_id", int, "data.mindrecord.ignore_id"),
    read(f"{M}do_sample", bool, "Whether the next row counts. Otherwise generation is greedy", True),
    read(f"{M}{{temperature top_k top_p}}", NonNegative, "The keys of those names in `generation`"),
    copied(f"{M}repetition_penalty", Positive, "generation.repetition_penalty"),
    read(f"{M}max_new_tokens", Count, "`generation.max_new_tokens`"),
    read(f"{M}{{max_decode_length max_length}}", Count, "`generation.max_length`, without `max_new_tokens`"),
    copied("predict_batch_size", Count, "generation.batch"),
)

_TRAINING = (
    read("train_dataset.data_loader.dataset_dir", str | list[str], "`data.train`"),
    read("eval_dataset.data_loader.dataset_dir", str | list[str], "`data.eval`"),
    copied("train_dataset.data_loader.shuffle", bool, "data.shuffle"),
    read("train_dataset.data_loader.num_samples", Count, "`train.steps`: the rows that make an epoch"),
    read("train_dataset.drop_remainder", bool, "`train.drop_remainder`", True),
    read("train_dataset.eod_reset", bool, "`data.reset_position_ids` and `data.reset_attention_mask`", False),
    read("train_dataset.eod_token_id", Whole, "`data.mindrecord.end_id`, with `eod_reset`"),
    read("runner_config.epochs train_dataset.repeat", Count, "`train.epochs`: their product", 1),
    read("runner_config.batch_size micro_batch_interleave_num", Count, "`train.micro_batch`: their product", 1),
    read(
        "parallel_config.micro_batch_num runner_config.gradient_accumulation_steps",
        Count,
        "`train.global_batch`: `train.micro_batch` x dp x the first under a pipeline, else x the second",
        1,
    ),
    read("optimizer.type", _one_of(OPTIMIZERS), "`optimizer.bias_correction`: on for AdamW and AdamWeightDecayX alone"),
    read("optimizer.{beta1 beta2}", Fraction, "`optimizer.betas`"),
    read("optimizer.betas", tuple[Fraction, Fraction], "`optimizer.betas`"),
    read("optimizer.eps", Positive, "`optimizer.eps`"),
    read("optimizer.weight_decay", NonNegative, "`optimizer.weight_decay`", 0.0),
    read("lr_schedule.learning_rate optimizer.learning_rate", Positive, "`optimizer.lr`. The first wins"),
    read(
        "lr_schedule.type",
        _one_of([*SCHEDULES, *SCHEDULES.values()]),
        f"`optimizer.schedule`: {', '.join(SCHEDULES)} or their short names",
    ),
    read("lr_schedule.lr_end", NonNegative, "`optimizer.final_lr`. A linear schedule ends at 0"),
    read("lr_schedule.warmup_lr_init", NonNegative, "`optimizer.initial_lr`"),
    read("lr_schedule.warmup_ratio", Fraction, "`optimizer.warmup_fraction`. It wins over the next row"),
    read("lr_schedule.{warmup_epochs warmup_steps}", Whole, "The same, or `optimizer.warmup_steps`"),
    read("lr_schedule.total_steps", Annotated[Integer, Field(ge=-1)], "`optimizer.schedule_steps`, unless -1", -1),
    read("lr_schedule.power", Positive, "`optimizer.power`"),
    read("lr_schedule.{num_cycles decay_steps}", Positive, "Refused unless the rate falls once, over all steps"),
    read("runner_wrapper.use_clip_grad", bool, "Whether the next row counts", False),
    read("runner_wrapper.max_grad_norm", Positive, "`optimizer.clip_norm`", 1.0),
    read(
        "runner_wrapper.scale_sense runner_wrapper.scale_sense.{loss_scale_value scale_factor scale_window}",
        Positive,
        "`train.loss_scale`, in fp16. A plain number, or one with no factor, stays fixed",
    ),
    read("use_parallel", bool, "Whether the next rows count. Otherwise the run has one device", False),
    read(
        "parallel.parallel_mode",
        str,
        "0 takes dp from the workers. So does 2 where dp and mp are left out; it searches for no strategy",
        "1",
    ),
    read("parallel_config.{data_parallel model_parallel pipeline_stage}", Degree, "`parallel.dp`, `mp`, `pp`", 1),
    read("parallel.full_batch", bool, "Refused if off under mp or pp", True),
    read("parallel.enable_parallel_optimizer", bool, "`parallel.shard_optimizer`", False),
    read(
        "parallel.parallel_optimizer_config.gradient_accumulation_shard",
        bool,
        "`parallel.shard_accumulators`, but not under a pipeline",
        False,
    ),
    read(f"parallel_config.use_seq_parallel {M}use_seq_parallel", bool, "`parallel.sequence`", False),
    read(f"{M}offset", Integer | list[Integer] | list[list[Integer]], "`parallel.stage_layers`", 0),
    read(
        f"recompute_config.{{recompute select_recompute}} {M}use_select_recompute",
        ByLayer,
        "`parallel.recompute`. A choice of layers becomes all layers",
        False,
    ),
)

_WITHOUT_EFFECT = (
    ignored("runner_config.{sink_size per_epoch_size}", "steps reach the card one at a time"),
    ignored(
        "auto_trans_ckpt transform_process_num transform_by_rank npu_num_per_node load_ckpt_format "
        "resume_by_last_timestamp_ckpt parallel.{strategy_ckpt_save_file strategy_ckpt_load_file strategy_ckpt_config} "
        f"{SAVING}{{prefix directory integrated_save async_save save_network_params save_trainable_params "
        "exception_save checkpoint_format remove_redundancy}",
        "checkpoints have one format, which any layout loads",
    ),
    ignored(
        f"{M}{{param_init_type embedding_init_type layernorm_compute_type layernorm_compute_dtype softmax_compute_type "
        f"softmax_compute_dtype rotary_dtype}} {PET}{{param_init_type compute_dtype}}",
        "master weights, norms and softmax are always fp32",
    ),
    ignored(
        "parallel.{gradients_mean loss_repeated_mean} calculate_per_token_loss",
        "the loss is the mean over the target tokens of the global batch",
    ),
    ignored(
        "parallel.{enable_alltoall search_mode auto_pipeline device_num gradient_fp32_sync pipeline_config "
        "pipeline_stages comm_fusion all_reduce_fusion_config parameter_broadcast auto_parallel_search_mode} "
        "parallel.parallel_optimizer_config.{parallel_optimizer_threshold optimizer_weight_shard_size} "
        "parallel_config.{vocab_emb_dp gradient_aggregation_group mem_coeff optimizer_shard context_parallel_algo} "
        "recompute_config.{select_comm_recompute parallel_optimizer_comm_recompute mp_comm_recompute "
        f"recompute_slice_activation}} {M}{{fine_grain_interleave pp_interleave_num parallel_optimizer}}",
        "the layout alone decides sharding and communication",
    ),
    ignored(
        f"{M}{{batch_size use_past use_past_shard is_dynamic is_flexible_shape use_kvcache_op use_paged_attention "
        "use_prompt_flash_attention block_size num_blocks pa_block_size pa_num_blocks is_sample_acceleration "
        "compute_in_2d qkv_concat use_rope_slice use_attn_mask_compression} infer",
        "mindllm has its own kernels, and generation always keeps a cache",
    ),
    ignored(
        "context.{enable_graph_kernel graph_kernel_flags max_call_depth save_graphs_path runtime_num_threads "
        "ascend_config memory_optimize_level mempool_block_size variable_memory_max_size enable_compile_cache "
        "compile_cache_path enable_reduce_precision pynative_synchronize jit_config.infer_boost} infer_precision_sync",
        "mindllm sets MindSpore's context itself",
    ),
    ignored(
        _datasets(
            "input_columns output_columns batch_size num_parallel_workers python_multiprocessing numa_enable "
            "prefetch_size seed"
        )
        + " eval_dataset.{drop_remainder repeat data_loader.shuffle data_loader.num_samples} "
        "auto_tune filepath_prefix autotune_per_step",
        "the loader tunes itself, reads `labels` where a file has them, and evaluates every row once",
    ),
    ignored(
        "train_dataset_task.dataset_config eval_dataset_task.dataset_config",
        "train_dataset and eval_dataset count, as in MindFormers",
    ),
    ignored(
        f"{M}{{bos_token_id unk_token_id user_token_id assistant_token_id}} processor.{{type return_tensors}} "
        "processor.tokenizer.{unk_token bos_token eos_token pad_token add_eos_token model_max_length padding_side}",
        "the tokenizer's files name its special tokens",
    ),
    ignored(
        "callbacks.{MFLossMonitor SummaryMonitor ObsMonitor} eval_callbacks metric runner_wrapper.local_norm",
        "training writes metrics.jsonl, evaluation gives loss and perplexity, and a URL as output_dir uploads",
    ),
    ignored(
        "profile_output profile_rank_ids profile_pipeline profiler_level with_stack data_simplification",
        "every rank is profiled, into output_dir/profile",
    ),
    ignored(
        f"{M}{{type auto_map auto_register}} processor.tokenizer.auto_register register_path "
        "runner_wrapper.{scale_sense.type enable_check_overflow}",
        "mindllm uses its own classes, and always checks for overflow",
    ),
    ignored(
        f"{M}{{initializer_range embedding_dropout_prob}} layer_scale layer_decay lr_scale_factor "
        "moe_config.{capacity_factor aux_loss_factor num_experts_chosen}",
        "they belong to other models, or the family decides",
    ),
)

_REFUSED = (
    refused("only_save_strategy", "no strategy file is needed, as any layout loads a checkpoint", (False,)),
    refused("trainer.type", "mindllm trains causal language models", ("CausalLanguageModelingTrainer",)),
    refused(
        "train_dataset_task.type eval_dataset_task.type",
        "mindllm trains causal language models",
        ("CausalLanguageModelDataset",),
    ),
    refused(
        _datasets("data_loader.type"), "a recipe's data must be MindRecord; `data.train` takes more", ("MindDataset",)
    ),
    refused(_datasets("dynamic_batch"), "rows have one length", (False,)),
    refused(
        "runner_wrapper.type",
        "mindllm has one training step",
        ("MFTrainOneStepCell", "MFPipelineWithLossScaleCell", "TrainOneStepWithLossScaleCell"),
    ),
    refused("lr_scale", "the learning rate is not scaled by the batch", (False,)),
    refused("ignore_data_skip", "a resumed run goes on in its data; `train.skip_steps` passes over some", (False,)),
    refused("data_skip_steps", "a resumed run goes on in its data; `train.skip_steps` passes over some"),
    refused(f"{SAVING}{{save_checkpoint_seconds keep_checkpoint_per_n_minutes}}", "saving goes by steps", (0,)),
    refused(f"{SAVING}{{enc_key enc_mode}}", "checkpoints are not encrypted"),
    refused("parallel_config.context_parallel", "there is no context parallelism", (1,)),
    refused(f"{M}use_ring_attention", "there is no context parallelism", (False,)),
    refused("moe_config.expert_num parallel_config.expert_parallel", "only `gpt_moe` has experts", (1,)),
    refused(f"{M}{{quant quant_config quantization_config}}", "mindllm does not quantise"),
    refused(f"{M}llm_backend modal_type", "mindllm generates text with its own graphs"),
    refused(f"{M}num_beams", "there is no beam search", (1,)),
    refused(
        f"{PET}{{exclude_layers freeze_include freeze_exclude adapter_path}} adapter_id",
        "a run has one LoRA adapter, on every layer",
    ),
    refused(
        f"{PET}{{prefix_token_num mid_dim dropout_rate pre_seq_len prefix_projection projection_dim dropout_prob}}",
        "there is no prefix tuning or P-Tuning, only LoRA",
    ),
    refused(f"{PET}lora_a_init", "an adapter starts as a random A and a zero B", ("normal",)),
    refused(f"{PET}lora_b_init", "an adapter starts as a random A and a zero B", ("zero",)),
)

MINDFORMERS = Table("a MindFormers recipe", (*_RUN, *_MODEL, *_TRAINING, *_WITHOUT_EFFECT, *_REFUSED))
