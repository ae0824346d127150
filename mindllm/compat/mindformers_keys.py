"""The keys of a MindFormers 1.0 to 1.9 recipe, with MindFormers' own defaults."""

from typing import Annotated, Literal

from pydantic import Field

from mindllm.compat.recipe import KeyRule, Table, copied, ignored, read, refused
from mindllm.config.section import (
    Count,
    Degree,
    Factor,
    Fraction,
    Integer,
    NonNegative,
    PathName,
    Positive,
    Seed,
    Whole,
)
from mindllm.spec.architecture import MAX_LAYERS

M = "model.model_config."
PET = f"{M}pet_config."
SAVING = "callbacks.CheckpointMonitor."
BALANCING = "callbacks.TopkBiasBalanceCallback."
LOADER = "train_dataset.data_loader."
MEGATRON = f"{LOADER}config."
HANDLER = f"{LOADER}handler."
ALPACA = f"{HANDLER}AlpacaInstructDataHandler."
PACKING = f"{HANDLER}PackingHandler."
PIPELINE = "parallel.pipeline_config."
FOLDER = "pretrained_model_dir"
TRAINING_MODES = ("train", "finetune")

Mode = Literal["train", "finetune", "eval", "predict", "export"]
Layers = Annotated[int, Field(ge=1, le=MAX_LAYERS)]
FewLayers = Annotated[int, Field(ge=0, le=MAX_LAYERS)]
Scalar = Annotated[int | float | str, Field(union_mode="left_to_right")]
_Chosen = Annotated[bool | list[int] | list[list[int]] | list[object], Field(union_mode="left_to_right")]
ByLayer = Annotated[_Chosen | dict[str, _Chosen] | dict[str, object], Field(union_mode="left_to_right")]

# The family and the position scheme of each model class.
CLASSES = {
    "LlamaForCausalLM": ("llama", "rope"),
    "Baichuan13BForCausalLM": ("baichuan", "alibi"),
    "Baichuan7BV2ForCausalLM": ("baichuan2", "rope"),
    "Baichuan13BV2ForCausalLM": ("baichuan2", "alibi"),
    "BloomLMHeadModel": ("bloom", "alibi"),
}
DEEPSEEK = "DeepseekV3ForCausalLM"  # a class outside MindFormers' package, with its experts in `moe_config`
MODEL_TYPES = ("qwen2", "qwen3", "qwen3_moe", "deepseek_v3", "glm4_moe", "mistral", "llama")
LOADERS = MIND_LOADER, HF_LOADER, MEGATRON_LOADER = ("MindDataset", "HFDataLoader", "BlendedMegatronDatasetDataLoader")
SWIGLU = ("silu", "swiglu", "fusedswiglu")
PRECISIONS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "fp16": "fp16", "bf16": "bf16", "fp32": "fp32"}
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


def _model(names: str, experts: str = "") -> str:
    return f"{M}{{{names}}}" + (f" moe_config.{{{experts}}}" if experts else "")


def _generating(names: str) -> str:
    return f"{M}{{{names}}} generation_config.{{{names}}}"


def _renamed(field: str, keys: str, type: object, default: object = None) -> dict[str, KeyRule]:
    return {field: read(keys, type, f"`model.{field}`", default)}


# The fields of `Architecture` that a recipe gives as they are, by transformers', Megatron's and the older names.
SHAPE = {
    **_renamed("layers", _model("num_hidden_layers num_layers"), Layers),
    **_renamed("hidden", _model("hidden_size"), Count),
    **_renamed("heads", _model("num_attention_heads num_heads"), Count),
    **_renamed("kv_heads", _model("num_key_value_heads num_query_groups n_kv_heads"), Count),
    **_renamed("head_dim", _model("qk_nope_head_dim qk_head_dim head_dim kv_channels"), Count),
    **_renamed("vocab", _model("vocab_size"), Count),
    **_renamed("ffn", _model("intermediate_size ffn_hidden_size"), Count),
    **_renamed("positions", _model("max_position_embeddings"), Count),
    **_renamed("norm_eps", _model("rms_norm_eps layernorm_epsilon"), Positive, 1e-5),
    **_renamed("rope_theta", _model("rope_theta rotary_base theta"), Positive, 10000.0),
    **_renamed("q_lora_rank", _model("q_lora_rank"), Whole),
    **_renamed("kv_lora_rank", _model("kv_lora_rank"), Count),
    **_renamed("rope_head_dim", _model("qk_rope_head_dim qk_pos_emb_head_dim"), Count),
    **_renamed("v_head_dim", _model("v_head_dim"), Count),
    **_renamed("experts", _model("num_experts n_routed_experts num_moe_experts", "expert_num"), Count),
    **_renamed("top_k", _model("num_experts_per_tok moe_router_topk", "num_experts_chosen"), Count),
    **_renamed("expert_ffn", _model("moe_intermediate_size moe_ffn_hidden_size", "moe_intermediate_size"), Count),
    **_renamed("shared_experts", _model("n_shared_experts shared_expert_num", "shared_expert_num"), Whole),
    **_renamed("dense_layers", _model("first_k_dense_replace", "first_k_dense_replace"), FewLayers),
    **_renamed("router_score", _model("moe_router_score_function scoring_func"), Literal["softmax", "sigmoid"]),
    **_renamed("normalize_top_k", _model("norm_topk_prob", "norm_topk_prob"), bool),
    **_renamed(
        "router_scale",
        _model("routed_scaling_factor moe_router_topk_scaling_factor", "routed_scaling_factor"),
        Positive,
    ),
    **_renamed("expert_groups", _model("n_group moe_router_num_groups", "n_group"), Whole),
    **_renamed("top_groups", _model("topk_group moe_router_group_topk", "topk_group"), Whole),
    **_renamed("mtp_depth", _model("num_nextn_predict_layers mtp_num_layers mtp_depth"), FewLayers),
    **_renamed("mtp_loss", _model("mtp_loss_scaling_factor mtp_loss_factor"), NonNegative),
}
# Those that we have no key for, so that they must be as in the weights or in a published size.
FEATURES = {
    "qkv_bias": read(
        _model("attention_bias add_qkv_bias qkv_has_bias"),
        bool,
        "Must be as in the family. With `LlamaForCausalLM`, `qkv_has_bias` chooses `qwen2`",
        False,
    ),
    "qk_norm": read(_model("qk_layernorm use_qk_norm"), bool, "Must be as in the family"),
    "bias": read(_model("add_bias_linear"), bool, "Must be as in the family"),
    "rope_fraction": read(_model("partial_rotary_factor"), Positive, "Must be as in the family"),
    "router_bias": read(_model("moe_router_enable_expert_bias"), bool, "Must be as in the family"),
}
YARN = {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 0.707, "mscale_all_dim": 0.707}

_RUN = (
    read("use_legacy", bool, "If False, `model_type` or the next row names the model, and not `model.arch`", True),
    read(FOLDER, PathName, "`model.weights`, `tokenizer.path`, and the shape: see [above](#the-models-folder)"),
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
    read("model.arch.type", str, f"`model.family`: {', '.join(CLASSES)}, {DEEPSEEK}"),
    read(f"{M}model_type", str, f"`model.family`: {', '.join(MODEL_TYPES)}"),
    read("trainer.model_name", str, "Tells Baichuan-7B from Llama, whose class it uses", ""),
    *SHAPE.values(),
    *FEATURES.values(),
    read(f"{M}moe_shared_expert_intermediate_size", Count, "`model.shared_experts`: this over an expert's width"),
    read(f"{M}multi_latent_attention", bool, "Must be as in the family"),
    read(f"{M}{{multiple_of expand_ratio}}", Count, "`model.ffn`"),
    read(f"{M}ffn_dim_multiplier", Positive, "`model.ffn`"),
    read(f"{M}{{seq_length max_position_embedding}}", Count, "`data.seq_length` and `model.positions`"),
    read(
        f"{M}extend_method", Literal["None", "PI", "NTK", "LLAMA3", "YARN"], "`model.rope_scaling`; NTK scales the base"
    ),
    read(
        f"{M}scaling_factor {M}pretrain_seqlen "
        f"{M}scaling_factor.{{factor low_freq_factor high_freq_factor original_max_position_embeddings "
        f"{' '.join(YARN)}}}",
        Positive,
        "The amount of that scaling",
    ),
    read(f"{M}tie_word_embeddings", bool, "`model.head: tied`", False),
    read(f"{M}rope_scaling", dict[str, Scalar], "`model.rope_scaling`. It, or config.json's, wins over the next rows"),
    read(f"{M}position_embedding_type", Literal["rope", "yarn"], "Whether the next rows count", "rope"),
    read(f"{M}rotary_scaling_factor", Factor, "YaRN's factor, as `scaling_factor` is", 40.0),
    read(_model(" ".join(YARN)), Positive, "The keys of those names in `model.rope_scaling`"),
    read(f"{M}{{initializer_range init_method_std}}", NonNegative, "`model.init_std`. Llama's classes read the second"),
    read(f"{M}{{hidden_dropout attention_dropout}}", Fraction, "`model.dropout`. They must be equal", 0.0),
    read(f"{M}fp32_residual_connection", bool, "A warning, as residuals are added in `compute_dtype`", False),
    read(f"{M}moe_aux_loss_coeff", NonNegative, "`model.balance_loss`, which is 0 without it", 0.0),
    read("moe_config.aux_loss_factors", tuple[NonNegative], "The same"),
    read(
        f"{M}moe_router_load_balancing_type",
        Literal["seq_aux_loss", "sub_seq_aux_loss", "gbs_aux_loss"],
        "Each is computed by row, as `seq_aux_loss` is. The others get a warning",
        "sub_seq_aux_loss",
    ),
    read(f"{BALANCING}type", str, "Whether the balancing bias moves. Without it, `model.bias_update_rate` is 0"),
    read(f"{M}moe_router_bias_update_rate", NonNegative, "`model.bias_update_rate`", 0.001),
    read(
        f"{BALANCING}balance_via_topk_bias moe_config.balance_via_topk_bias", bool, f"With {DEEPSEEK}, the same switch"
    ),
    read(f"{BALANCING}topk_bias_update_rate", NonNegative, f"With {DEEPSEEK}, `model.bias_update_rate`", 0.0),
    read("moe_config.use_gating_sigmoid", bool, "`model.router_score`", False),
    read("moe_config.use_gmm", bool, "Refused if off in training, where experts then drop tokens", False),
    read(f"{M}mla_qkv_concat", bool, "The names of latent attention's layers in `target_modules`", True),
    read(f"{M}{{hidden_dropout_rate attention_dropout_rate}}", Fraction, "`model.dropout`, in BLOOM", 0.1),
    read(f"{M}hidden_act", _one_of(("gelu", "fast_gelu", *SWIGLU)), "The family's own. `fast_gelu` becomes GELU"),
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
    read("processor.tokenizer.type", str, "Llama 3 and Qwen2 take the `tokenizer.json` beside `vocab_file`", ""),
    read("processor.tokenizer.add_bos_token", bool, "`generation.add_start`. It is on for LlamaTokenizer"),
    read(_generating("eos_token_id"), int | list[int], "`generation.stop_ids` and `data.mindrecord.end_id`", 2),
    read(f"{M}pad_token_id", Whole, "`data.mindrecord.pad_id`"),
    copied(f"{M}ignore_token_id", int, "data.mindrecord.ignore_id"),
    read(_generating("do_sample"), bool, "Whether the next row counts. Otherwise generation is greedy", True),
    read(_generating("temperature top_k top_p"), NonNegative, "The keys of those names in `generation`"),
    read(_generating("repetition_penalty"), Positive, "`generation.repetition_penalty`"),
    read(_generating("max_new_tokens"), Count, "`generation.max_new_tokens`"),
    read(_generating("max_decode_length max_length"), Count, "`generation.max_length`, without `max_new_tokens`"),
    copied("predict_batch_size", Count, "generation.batch"),
)

_DATA = (
    read(f"{LOADER}type", str, f"Which of the next rows count: {', '.join(LOADERS)}", MIND_LOADER),
    read(f"{LOADER}dataset_dir", str | list[str], "`data.train`. With any loader, it wins over the other paths"),
    read(f"{M}input_sliced_sig", bool, "Refused with MindDataset, whose labels would be shifted twice"),
    read(f"{LOADER}{{path data_dir dataset_path}}", PathName, "`data.train`: a local folder. Nothing is downloaded"),
    read(f"{LOADER}data_files", str | list[str] | dict[str, str | list[str]], "`data.train`"),
    read(f"{LOADER}split", str, "The entry of `data_files` to read. Without one, it must be train", "train"),
    read(f"{HANDLER}take.type", str, "Whether the next row counts. It must be the first handler"),
    read(f"{HANDLER}take.n", Count, "`limit` in `data.train`"),
    read(f"{ALPACA}type", str, "`data.format: alpaca`"),
    read(f"{PACKING}type", str, "`data.packing`"),
    read(f"{PACKING}seq_length {ALPACA}seq_length {MEGATRON}seq_length", Count, "`data.seq_length`"),
    read(f"{ALPACA}tokenizer.{FOLDER}", PathName, "`tokenizer.path`"),
    read(f"{LOADER}{{create_attention_mask create_compressed_eod_mask}}", bool, "`data.reset_attention_mask`", False),
    read("train_dataset.construct_args_key", list[str], "The same, if it lists a mask. It wins over the last row"),
    read(
        f"{M}use_eod_attn_mask_compression",
        bool,
        "A warning, unless the dataset's keys keep samples apart. Flash attention then takes their lengths",
        False,
    ),
    read(f"{M}use_eod_reset", bool, "`data.reset_position_ids`, with HFDataLoader", False),
    read(f"{MEGATRON}data_path", list[str | float], "`data.train`, with the weights"),
    read(f"{LOADER}sizes", Annotated[list[Whole], Field(min_length=1)], "`train.steps`: the first is an epoch's rows"),
    read(f"{MEGATRON}split", str, "`data.split`"),
    read(f"{MEGATRON}{{eod_mask_loss reset_position_ids}}", bool, "The keys of those names in `data`", False),
    read(
        f"{MEGATRON}{{reset_attention_mask create_attention_mask create_compressed_eod_mask}}",
        bool,
        "`data.reset_attention_mask`: on with the first two, or with the third",
    ),
    read(f"{MEGATRON}eod", Integer, "`data.mindrecord.end_id`", -1),
    read(f"{MEGATRON}pad", Integer, "A warning, unless negative: these rows have no padding", -1),
    read("eval_dataset.data_loader.dataset_dir", PathName | list[PathName], "`data.eval`"),
    copied("train_dataset.data_loader.shuffle", bool, "data.shuffle"),
    read("train_dataset.data_loader.num_samples", Count, "`train.steps`: the rows that make an epoch"),
    read("train_dataset.drop_remainder", bool, "`train.drop_remainder`", True),
    read("train_dataset.eod_reset", bool, "`data.reset_position_ids` and `data.reset_attention_mask`", False),
    read("train_dataset.eod_token_id", Whole, "`data.mindrecord.end_id`, with `eod_reset`"),
)

_TRAINING = (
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
    read(
        "parallel_config.{data_parallel context_parallel model_parallel pipeline_stage}",
        Degree,
        "`parallel.dp`, `cp`, `mp`, `pp`",
        1,
    ),
    read("parallel_config.expert_parallel", Degree, "`parallel.ep`, which divides dp x cp x mp"),
    read("parallel.full_batch", bool, "Refused if off under cp, mp or pp, with MindDataset and no next row", True),
    read("parallel.dataset_strategy", object, "Each data-parallel rank reads its own rows"),
    read(f"{PIPELINE}pipeline_interleave", bool, "Whether the next row counts", False),
    read(f"{M}{{pp_interleave_num virtual_pipeline_model_parallel_size}}", Degree, "`parallel.interleave`", 1),
    read(
        f"{PIPELINE}pipeline_scheduler",
        Literal["1f1b", "gpipe", "seqpipe", "seqvpp", "seqsmartvpp", "zero_bubble_v"],
        "Each runs as `1f1b`. The others get a warning",
        "1f1b",
    ),
    read("parallel_config.seq_split_num", Count, "A warning, if above 1: rows pass through the stages whole", 1),
    read("parallel.enable_parallel_optimizer", bool, "`parallel.shard_optimizer`", False),
    read(
        "parallel.parallel_optimizer_config.gradient_accumulation_shard",
        bool,
        "`parallel.shard_accumulators`, with the last row",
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
        "load_ckpt_async use_legacy_format balanced_load reshard_worker_num remove_redundancy "
        "resume_by_last_timestamp_ckpt parallel.{strategy_ckpt_save_file strategy_ckpt_load_file strategy_ckpt_config} "
        f"{SAVING}{{prefix directory integrated_save async_save save_network_params save_trainable_params "
        "exception_save checkpoint_format remove_redundancy}",
        "checkpoints have one format, which any layout loads",
    ),
    ignored(
        f"{M}{{param_init_type embedding_init_type layernorm_compute_type layernorm_compute_dtype softmax_compute_type "
        f"softmax_compute_dtype rotary_dtype params_dtype router_dense_type moe_router_dtype "
        f"attention_softmax_in_fp32}} {PET}{{param_init_type compute_dtype}}",
        "master weights, norms, routers and softmax are always fp32",
    ),
    ignored(
        "parallel.{gradients_mean loss_repeated_mean} calculate_per_token_loss " + _model("calculate_per_token_loss"),
        "the loss is the mean over the target tokens of the global batch",
    ),
    ignored(
        "parallel.{enable_alltoall search_mode auto_pipeline device_num gradient_fp32_sync "
        "pipeline_stages comm_fusion all_reduce_fusion_config parameter_broadcast auto_parallel_search_mode} "
        "parallel.parallel_optimizer_config.{parallel_optimizer_threshold optimizer_weight_shard_size} "
        "parallel_config.{vocab_emb_dp gradient_aggregation_group mem_coeff optimizer_shard} "
        "recompute_config.{select_comm_recompute parallel_optimizer_comm_recompute mp_comm_recompute "
        "recompute_slice_activation select_recompute_exclude select_comm_recompute_exclude} "
        + _model(
            "fine_grain_interleave parallel_optimizer moe_token_dispatcher_type npu_nums_per_device "
            "moe_shared_expert_overlap",
            "expert_model_parallel expert_group_size group_wise_a2a",
        ),
        "the layout alone decides sharding and communication",
    ),
    ignored(
        f"parallel_config.{{context_parallel_algo ulysses_degree_in_cp}} {M}use_ring_attention",
        "context parallelism splits the heads, as Ulysses does, and gathers the keys where key heads run out",
    ),
    ignored(f"{M}use_attn_mask_compression", "flash attention is given a dense mask only where it needs one"),
    ignored(
        "context.ascend_config",
        "mindllm sets precision and overlaps communication itself. `parallel_speed_up_json_path` is not read, and "
        "`ascend.mc2` fuses collectives into matmuls",
    ),
    ignored(
        f"{M}{{batch_size use_past use_past_shard is_dynamic is_flexible_shape use_kvcache_op use_paged_attention "
        "use_prompt_flash_attention block_size num_blocks pa_block_size pa_num_blocks is_sample_acceleration "
        "compute_in_2d qkv_concat use_rope_slice use_cache "
        "use_contiguous_weight_layout_attention use_interleaved_weight_layout_mlp apply_rope_fusion use_fused_rope "
        "bias_swiglu_fusion use_fused_swiglu use_fused_mla moe_grouped_gemm moe_router_fusion moe_permute_fusion "
        "use_fused_ops_topkrouter use_pad_tokens} infer optimizer.use_fused "
        "moe_config.{use_fused_ops_topkrouter use_fused_ops_permute enable_gmm_safe_tokens}",
        "mindllm has its own kernels, and generation always keeps a cache",
    ),
    ignored(
        "context.{enable_graph_kernel graph_kernel_flags max_call_depth save_graphs_path runtime_num_threads "
        "memory_optimize_level mempool_block_size variable_memory_max_size enable_compile_cache "
        "compile_cache_path enable_reduce_precision pynative_synchronize jit_config.infer_boost affinity_cpu_list} "
        "infer_precision_sync",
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
        f"{LOADER}{{use_broadcast_data compressed_eod_mask_length cache_dir num_proc}} eval_dataset.construct_args_key "
        f"{MEGATRON}{{eod_pad_length compressed_eod_mask_length num_dataset_builder_threads path_to_cache "
        f"mmap_bin_files}} {ALPACA}padding",
        "each rank reads and pads its own rows, which may hold any number of samples",
    ),
    ignored(f"{MEGATRON}{{seed random_seed}}", "the run's `seed` decides the order of the rows"),
    ignored("optimizer.swap swap_config", "nothing is moved to the host's memory"),
    ignored(
        "train_dataset_task.dataset_config eval_dataset_task.dataset_config",
        "train_dataset and eval_dataset count, as in MindFormers",
    ),
    ignored(
        f"{M}{{bos_token_id unk_token_id user_token_id assistant_token_id}} processor.{{type return_tensors}} "
        "processor.tokenizer.{unk_token bos_token eos_token pad_token add_eos_token model_max_length padding_side "
        f"merges_file chat_template}} generation_config.{{bos_token_id pad_token_id}} {ALPACA}tokenizer.padding_side",
        "the tokenizer's files name its special tokens and its template",
    ),
    ignored(
        "callbacks.{MFLossMonitor SummaryMonitor ObsMonitor} eval_callbacks metric runner_wrapper.local_norm "
        "monitor_config tensorboard print_separate_loss "
        + _model("print_separate_loss print_expert_load return_extra_loss", "callback_moe_droprate"),
        "training writes metrics.jsonl, evaluation gives loss and perplexity, and a URL as output_dir uploads",
    ),
    ignored(
        "profile_output profile_rank_ids profile_pipeline profiler_level with_stack data_simplification",
        "every rank is profiled, into output_dir/profile",
    ),
    ignored(
        f"{M}{{type architectures auto_map auto_register}} processor.tokenizer.auto_register register_path "
        f"model.arch.auto_register trust_remote_code {ALPACA}tokenizer.trust_remote_code "
        "runner_wrapper.{scale_sense.type enable_check_overflow}",
        "mindllm uses its own classes, and always checks for overflow",
    ),
    ignored(
        f"{M}embedding_dropout_prob layer_scale layer_decay lr_scale_factor "
        "moe_config.{capacity_factor aux_loss_factor routing_policy}",
        "they belong to other models, or the family decides",
    ),
    ignored(
        f"{M}{{emb_dropout_prob rotary_pct rotary_emb_base untie_embeddings_and_output_weights router_aux_loss_coef "
        "moe_router_pre_softmax}",
        "they change nothing in MindFormers either",
    ),
    ignored(f"{M}moe_token_drop_policy", "no token is dropped"),
    ignored(
        f"{BALANCING}{{expert_num micro_batch_num gradient_accumulation_steps}} moe_config.topk_bias_update_rate",
        "the balancing bias moves once a step, by the loads of that step",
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
        "eval_dataset.data_loader.type", "held-out data must be MindRecord; `data.eval` takes more", (MIND_LOADER,)
    ),
    refused(f"{LOADER}datasets_type", "Megatron files are read as GPT's", ("GPTDataset",)),
    refused(f"{LOADER}load_func", "files and saved folders are read", ("load_dataset", "load_from_disk")),
    refused(f"{LOADER}streaming", "data is prepared before the run", (False,)),
    refused(f"{PACKING}pack_strategy", "a sample is never split between rows", ("pack",)),
    refused("grouped_lr_schedule", "all weights have one learning rate"),
    refused(f"{M}gated_linear_unit", "the feed-forward is SwiGLU", (True,)),
    refused(f"{M}normalization", "these families have RMSNorm", ("RMSNorm",)),
    refused(f"{M}moe_z_loss_coeff moe_config.z_loss_factor", "routers have no z-loss", (0.0,)),
    refused(f"{M}moe_expert_capacity_factor", "these experts take every token that is sent to them"),
    refused(f"{M}moe_router_force_expert_balance", "routers always choose", (False,)),
    refused(f"{M}moe_layer_freq", "every layer after the dense ones has experts", (1,)),
    refused(_model("topk_method", "topk_method"), "groups are ranked by their two best experts", ("noaux_tc",)),
    refused("moe_config.aux_loss_types", "the only balance loss is that of the experts", (["expert"],)),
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
    refused(f"{M}{{quant quant_config quantization_config}}", "mindllm does not quantise"),
    refused(f"{M}llm_backend modal_type", "mindllm generates text with its own graphs"),
    refused(f"{M}num_beams", "there is no beam search", (1,)),
    refused(
        f"{PET}{{exclude_layers adapter_path}} adapter_id",
        "a run has one LoRA adapter, on every layer",
    ),
    refused(f"{PET}freeze_include", "only the adapter is trained", (["*"],)),
    refused(f"{PET}freeze_exclude", "only the adapter is trained", (["*lora*"],)),
    refused(
        f"{PET}{{prefix_token_num mid_dim dropout_rate pre_seq_len prefix_projection projection_dim dropout_prob}}",
        "there is no prefix tuning or P-Tuning, only LoRA",
    ),
    refused(f"{PET}lora_a_init", "an adapter starts as a random A and a zero B", ("normal",)),
    refused(f"{PET}lora_b_init", "an adapter starts as a random A and a zero B", ("zero", "zeros")),
)

MINDFORMERS = Table(
    "a MindFormers recipe",
    (*_RUN, *_MODEL, *_DATA, *_TRAINING, *_WITHOUT_EFFECT, *_REFUSED),
    lists=("callbacks", HANDLER.rstrip(".")),
)
