import logging
from contextlib import suppress
from pathlib import Path

import pytest

import mindllm
from mindllm import compat
from mindllm.compat import translate
from mindllm.compat.mindformers_keys import MINDFORMERS, PET
from mindllm.config.model import RopeScaling
from mindllm.errors import UserError
from mindllm.families import resolve_architecture
from mindllm.training.schedule import Schedule
from tests.compat.kit import RECIPE, M

pytestmark = pytest.mark.usefixtures("files")


def load(settings=""):
    return mindllm.load_config("old.yaml", settings.split())


def line_of(text):
    return next(number for number, line in enumerate(RECIPE.splitlines(), 1) if text in line)


@pytest.mark.parametrize(
    ("settings", "cards", "global_batch", "micro_batch"),
    [
        ("", 1, 2, 2),
        ("runner_config.gradient_accumulation_steps=3 micro_batch_interleave_num=2", 1, 6, 2),
        ("use_parallel=True runner_config.gradient_accumulation_steps=3", 8, 16, 2),
        ("use_parallel=True micro_batch_interleave_num=2", 8, 32, 4),
        ("use_parallel=True parallel_config.pipeline_stage=1 runner_config.gradient_accumulation_steps=3", 4, 12, 2),
        ("use_parallel=True parallel.parallel_mode=0", 2, 4, 2),
        ("use_parallel=True parallel.parallel_mode=2", 8, 16, 2),
        ("use_parallel=True parallel.dp=1 parallel.mp=1 parallel.pp=1", 1, 16, 2),
    ],
)
def test_the_global_batch_is_mindformers(settings, cards, global_batch, micro_batch):
    config = load(settings)
    assert (config.parallel.cards, config.train.global_batch, config.micro_batch) == (cards, global_batch, micro_batch)


def test_auto_parallel_without_degrees_shares_out_the_workers(monkeypatch):
    monkeypatch.setenv("MS_WORKER_NUM", "16")
    degrees = "parallel_config.data_parallel= parallel_config.model_parallel="
    config = load(f"use_parallel=True parallel.parallel_mode=2 runner_config.batch_size=12 {degrees}")
    assert (config.parallel.dp, config.parallel.mp, config.parallel.pp, config.train.global_batch) == (4, 2, 2, 48)


def test_the_optimizer_keeps_mindformers_defaults():
    plain = load("optimizer.eps= optimizer.beta2= optimizer.weight_decay= runner_wrapper.use_clip_grad=").optimizer
    assert (plain.bias_correction, plain.eps, plain.betas) == (False, 1e-6, (0.8, 0.999))
    assert (plain.weight_decay, plain.clip_norm) == (0, None)
    corrected = load("optimizer.type=AdamW optimizer.eps= optimizer.betas=[0.5,0.6]").optimizer
    assert (corrected.bias_correction, corrected.eps, corrected.betas, corrected.clip_norm) == (
        True,
        1e-8,
        (0.5, 0.6),
        1,
    )


def test_the_loss_scale_is_dynamic_or_fixed():
    dynamic = load(f"{M}compute_dtype=float16").train
    assert (dynamic.precision, *dict(dynamic.loss_scale).values()) == ("fp16", 1024, 4, 50)
    fixed = load(f"{M}compute_dtype=float16 runner_wrapper.scale_sense=8").train.loss_scale
    assert (fixed.initial, fixed.factor) == (8, 1)


def test_warmup_epochs_are_whole_steps():
    config = load("runner_config.epochs=3 lr_schedule.warmup_ratio= lr_schedule.warmup_epochs=1")
    assert (Schedule(config, rows=201).steps, Schedule(config, rows=201).warmup) == (300, 100)


LLAMA = f"model.arch.type=LlamaForCausalLM {M}multiple_of=256"
LLAMA3 = "{factor: 8, low_freq_factor: 1, high_freq_factor: 4, original_max_position_embeddings: 8192}"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", {"family": "baichuan2", "head": "normalized", "position_scheme": "rope", "ffn": 96}),
        (
            f"model.arch.type=Baichuan13BForCausalLM {M}hidden_size=5120 {M}multiple_of=107",
            {"family": "baichuan", "head": "plain", "position_scheme": "alibi", "ffn": 13696},
        ),
        (f"{LLAMA} trainer.model_name=baichuan_7b", {"family": "baichuan", "position_scheme": "rope"}),
        (f"{LLAMA} {M}rms_norm_eps=", {"family": "llama", "kv_heads": 2, "norm_eps": 1e-5, "rope_scaling": None}),
        (f"{LLAMA} {M}hidden_size=8192 {M}ffn_dim_multiplier=1.3 {M}n_kv_heads=1", {"ffn": 28672, "kv_heads": 1}),
        (f"{LLAMA} {M}qkv_has_bias=True", {"qkv_bias": True, "head": "plain", "rope_theta": 1e4}),
        (f"{LLAMA} {M}extend_method=NTK {M}scaling_factor=4 {M}theta=500", {"rope_theta": 2000}),
        (f"{M}extend_method=PI {M}pretrain_seqlen=8", {"rope_scaling": RopeScaling(kind="linear", factor=2)}),
        (f"{M}seq_length=8192", {"positions": 8192}),
        ("model.arch.type=BloomLMHeadModel", {"family": "bloom", "ffn": 128, "dropout": 0.1, "head": "tied"}),
    ],
)
def test_the_architecture(settings, expected):
    arch = resolve_architecture(load(settings).model)
    assert {key: getattr(arch, key) for key in expected} == expected


def test_a_published_shape_becomes_its_size_only_if_nothing_else_differs():
    shape = "num_layers=32 hidden_size=4096 num_heads=32 n_kv_heads=8 vocab_size=128256 intermediate_size=14336"
    llama3 = [*LLAMA.split(), *(M + key for key in f"{shape} theta=5e5 rms_norm_eps=1e-5".split())]
    scaled = mindllm.load_config("old.yaml", [*llama3, f"{M}extend_method=LLAMA3", f"{M}scaling_factor={LLAMA3}"])
    assert scaled.model.model_dump(exclude_defaults=True) == {"family": "llama", "size": "8b"}
    assert resolve_architecture(mindllm.load_config("old.yaml", llama3).model).rope_scaling is None


@pytest.mark.parametrize(
    ("layers", "stages", "offset", "expected"),
    [(40, 4, "1", (9, 10, 10, 11)), (40, 4, "[-1,0,1,0]", (9, 10, 11, 10)), (8, 2, "-1", (5, 3)), (8, 2, "0", None)],
)
def test_offsets_of_both_generations(layers, stages, offset, expected):
    config = load(
        f"use_parallel=True parallel_config.pipeline_stage={stages} {M}num_layers={layers} {M}offset={offset}"
    )
    assert config.parallel.stage_layers == expected


def test_lora_targets_are_the_layers_that_the_pattern_matches():
    lora = load(f"{PET}pet_type=lora {PET}lora_rank=1 {PET}target_modules=.*wq|.*wv|w2").lora
    assert (lora.rank, lora.alpha, lora.dropout, lora.targets) == (1, 16, 0.01, ("query", "value", "down"))


def test_a_pattern_that_might_never_finish_matching_is_refused():
    every = "|".join(f".*{name}" for name in ("wq", "wk", "wv", "wo", "w1", "w2", "w3"))
    assert len(load(f"{PET}pet_type=lora {PET}target_modules={every}").lora.targets) == 7
    with pytest.raises(UserError, match=r"target_modules.*too intricate"):
        load(f"{PET}pet_type=lora {PET}target_modules={'.*' * 50}!")


def test_sampling_and_lengths():
    greedy, sampled = load().generation, load(f"{M}do_sample=True {M}top_p=0.85 {M}max_new_tokens=5").generation
    assert (greedy.temperature, greedy.top_k, greedy.new_tokens(9)) == (None, None, 3)
    assert (sampled.temperature, sampled.top_k, sampled.top_p, sampled.new_tokens(9)) == (1, 3, 0.85, 5)
    assert load("processor.tokenizer.type=LlamaTokenizer").generation.add_start and not greedy.add_start


def test_which_weights_count_in_each_mode():
    named = f"{M}checkpoint_name_or_path=a.ckpt"
    assert load(f"{named} run_mode=finetune").model.weights is None
    Path("a.ckpt").touch()
    assert (load(named).model.weights, load(f"{named} run_mode=finetune").model.weights) == (None, "a.ckpt")
    config = load(f"{named} run_mode=predict")
    assert (config.model.weights, config.output_dir) == ("a.ckpt", "./output/predict")
    assert load("run_mode=predict").output_dir == "./output"


def test_remote_save_url_is_the_output_unless_that_is_overridden():
    Path("old.yaml").write_text(RECIPE.replace("Put a URL here.", "obs://bucket/run"))
    assert (load().output_dir, load("output_dir=here").output_dir) == ("obs://bucket/run", "here")


def test_a_run_of_mindformers_is_never_resumed_from_step_0():
    Path("output/checkpoint/rank_0").mkdir(parents=True)
    with pytest.raises(UserError, match=r"resume_training: .*optimizer state in a \.ckpt is not read"):
        load("resume_training=True load_checkpoint=output/checkpoint")
    first_start = load("resume_training=True load_checkpoint=base.ckpt")
    assert (first_start.model.weights, first_start.checkpoint.resume) == ("base.ckpt", "latest")
    assert load().checkpoint.resume == "never"


def test_notices(caplog):
    with caplog.at_level(logging.INFO):
        load("use_parallel=True context.jit_config.jit_level=O2 lr_schedule.type=linear")
    assert "runner_config.sink_size: steps reach the card one at a time" in caplog.text
    assert f"old.yaml:{line_of('device_id')}: context.device_id: it has no effect under msrun" in caplog.text
    assert "jit_level: O2" in caplog.text and "lr_schedule.lr_end" in caplog.text


def test_no_key_is_dropped_silently(monkeypatch):
    """Each key of a number or a switch gets several values. Unless the config changes, the user must be told."""
    files = compat.read_with_bases("old.yaml")
    monkeypatch.setattr(compat, "read_with_bases", lambda path: files)
    base = ["use_parallel=True", f"{M}compute_dtype=float16", "train_dataset.data_loader.dataset_dir=a"]
    silent = []
    for key, rule in MINDFORMERS.items():
        configs, told = [], rule.accepted is not None or key.endswith(".type")
        for value in ("0", "1", "3", "0.0001", "8192"):
            with suppress(UserError):
                if not told and len(set(configs)) < 2:
                    translation = translate("old.yaml", [*base, f"{key}={value}"])
                    configs.append(translation.config)
                    listed = tuple(name for names in translation.without_effect().values() for name in names)
                    told = key.startswith(listed) or key in str(translation.warnings)
        if len(configs) > len(set(configs)) == 1 and not told:
            silent.append(key)
    assert not silent, ", ".join(silent)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  lr_end:", "  lr_ned:", "lr_schedule.lr_ned: unknown key. Did you mean `lr_end`?"),
        ("epochs: 2", "epochs: many", "runner_config.epochs: expected a whole number, found `many`."),
        ("type: FP32StateAdamWeightDecay", "type: Came", "optimizer.type: expected 'FP32StateAdamWeightDecay'"),
        ("type: MFLossMonitor", "type: Mine", "callbacks.Mine: unknown key."),
        ("seed: 3", "only_save_strategy: True", "only_save_strategy: no strategy file is needed"),
        ("total_steps: -1", "num_cycles: 2", "lr_schedule.num_cycles: the rate falls once"),
        ("top_k: 3", "quant: w8a16", f"{M}quant: mindllm does not quantise. Remove it."),
        ("run_mode: train", "run_mode: trian", "run_mode: expected 'train', 'finetune'"),
    ],
)
def test_a_mistake_has_the_legacy_line_and_key(old, new, message):
    Path("old.yaml").write_text(RECIPE.replace(old, new))
    with pytest.raises(UserError) as caught:
        load()
    assert str(caught.value).startswith(f"old.yaml:{line_of(old)}: {message}")


def test_a_mistake_that_is_found_after_translation_has_them_too():
    Path("old.yaml").write_text(RECIPE.replace("model_parallel: 2", "model_parallel: 4"))
    place = rf"old.yaml:{line_of('model_parallel')} \(parallel_config.model_parallel\)"
    with pytest.raises(UserError, match=f"{place}: parallel.mp: 4 does not divide the model's 2 heads"):
        mindllm.check("old.yaml", ["use_parallel=True"])


def test_a_recipe_can_be_a_base_for_keys_of_both_kinds_and_repeat_a_key():
    Path("new.yaml").write_text("base_config: old.yaml\nrunner_config: {epochs: 5, epochs: 7}\noptimizer: {lr: 0.5}")
    translation = translate("new.yaml")
    assert (translation.config.train.epochs, translation.config.optimizer.lr) == (7, 0.5)
    assert "new.yaml:2: runner_config.epochs: already set" in translation.warnings[0]
