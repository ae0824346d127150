"""Recipes whose model is a config.json or a `model_type`, with Hugging Face or Megatron data."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import mindllm
from mindllm.cli.scripts import main
from mindllm.compat import translate
from mindllm.compat.mindformers_keys import HANDLER, LOADER, MEGATRON, PET, PIPELINE
from mindllm.config.model import RopeScaling
from mindllm.errors import UserError
from mindllm.families import resolve_architecture
from mindllm.formats.huggingface import read_description
from tests.compat.kit import CURRENT, DEEPSEEK, FROM_FOLDER, HF_DATA, MEGATRON_DATA, RECIPE, M
from tests.data.kit import write_megatron

pytestmark = pytest.mark.usefixtures("files")

REFERENCES = Path(__file__).parents[1] / "references"
CP, SCHEDULER = "parallel_config.context_parallel", f"{PIPELINE}pipeline_scheduler"
CHUNKED = f"{PIPELINE}pipeline_interleave=True {M}pp_interleave_num=2 parallel_config.micro_batch_num=4"
BOTH = pytest.mark.parametrize("file", ["old.yaml", "new.yaml"])
OLDER_DEEPSEEK = """\
use_legacy: True
callbacks: [{type: TopkBiasBalanceCallback, balance_via_topk_bias: True, topk_bias_update_rate: 0.004}]
moe_config: {expert_num: 8, num_experts_chosen: 2, moe_intermediate_size: 5, shared_expert_num: 2, use_gmm: True,
  use_gating_sigmoid: True, balance_via_topk_bias: True, aux_loss_types: [expert], aux_loss_factors: [0.005]}
model:
  arch: {type: DeepseekV3ForCausalLM}
  model_config: {num_layers: 5, hidden_size: 16, num_heads: 2, theta: 500, mtp_depth: 1, offset: [1, -1]}
"""


def write(*parts):
    Path("new.yaml").write_text(f"base_config: run.yaml\n{''.join(parts)}")
    Path("run.yaml").write_text(CURRENT)


def base(name="options/qwen3_moe", files=("config.json", "model.safetensors")):
    Path("base").mkdir(exist_ok=True)
    for file in files:
        shutil.copy(REFERENCES / name / file, "base")
    shutil.copy(REFERENCES / "curves/tokenizer.json", "base")


def load(settings=""):
    return mindllm.load_config("new.yaml", settings.split())


def warnings(settings=""):
    return "\n".join(translate("new.yaml", settings.split()).warnings)


def architecture(settings=""):
    model = load(settings).model
    stored = read_description(Path(model.weights, "config.json"), model) if model.weights else None
    return resolve_architecture(model, stored=stored)


def has(arch, **expected):
    assert {key: getattr(arch, key) for key in expected} == expected


def test_a_model_from_its_type_and_keys():
    write(DEEPSEEK)
    arch, yarn = architecture(), {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1}
    has(arch, family="deepseek_v3", vocab=40, hidden=16, ffn=24, layers=3, heads=2, kv_heads=2, positions=64)
    has(arch, q_lora_rank=12, kv_lora_rank=10, head_size=6, rope_head_dim=4, v_head_dim=8, init_std=0.01)
    has(arch, experts=8, top_k=2, expert_groups=2, top_groups=1, expert_ffn=5, shared_experts=1, dense_layers=(0,))
    has(arch, router_scale=1.5, balance_loss=0.002, bias_update_rate=0.003, mtp_depth=1, mtp_loss=0.3)
    has(arch, rope_scaling=RopeScaling(kind="yarn", factor=4, original_positions=64, **yarn))
    assert not warnings()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (f"{M}moe_aux_loss_coeff= {M}router_aux_loss_coef=0.5", {"balance_loss": 0}),
        ("callbacks.TopkBiasBalanceCallback.type=", {"bias_update_rate": 0}),
        (f"{M}n_group=0 {M}topk_group=0", {"expert_groups": 1, "top_groups": 1}),
        (f"{M}num_layers=4 {M}moe_router_topk=3 {M}mtp_num_layers=0", {"layers": 4, "top_k": 3, "mtp_depth": 0}),
        (f"{M}position_embedding_type=rope", {"rope_scaling": RopeScaling(kind="linear", factor=1)}),
        (f"{M}rope_scaling={{'type':'linear','factor':2}}", {"rope_scaling": RopeScaling(kind="linear", factor=2)}),
        (f"{M}hidden_dropout=0.2 {M}attention_dropout=0.2 {M}hidden_act=swiglu", {"dropout": 0.2}),
        (f"{M}scoring_func=softmax {M}tie_word_embeddings=True", {"router_score": "softmax", "head": "tied"}),
        (f"{M}moe_shared_expert_intermediate_size=15", {"shared_experts": 3}),
        ("run_mode=predict", {"mtp_depth": 0}),
    ],
)
def test_what_a_key_changes(settings, expected):
    write(DEEPSEEK)
    has(architecture(settings), **expected)


def test_the_older_deepseek_class_counts_its_further_module_in_the_offsets():
    write(OLDER_DEEPSEEK)
    has(architecture(), experts=8, top_k=2, expert_ffn=5, shared_experts=2, expert_groups=1, router_scale=1)
    has(architecture(), router_score="sigmoid", balance_loss=0.005, bias_update_rate=0.004, rope_theta=500, mtp_depth=1)
    assert load("use_parallel=True parallel.full_batch=True").parallel.stage_layers == (4, 1)
    with pytest.raises(UserError, match="use_gmm: without it, experts drop"):
        load("moe_config.use_gmm=False")


@pytest.mark.parametrize(
    "name", ["models/qwen2", "models/qwen3", "options/qwen3_moe-sparse", "options/deepseek_v3", "options/mistral"]
)
def test_a_folder_with_no_weights_gives_the_shape_of_a_fresh_model(name):
    write(FROM_FOLDER)
    base(name, ["config.json"])
    described = vars(read_description(Path("base/config.json"), load().model))
    assert (load().model.weights, load().tokenizer.path) == (None, "./base")
    has(architecture(), **{key: described[key] for key in described.keys() - {"balance_loss", "bias_update_rate"}})
    has(architecture(f"{M}num_hidden_layers=7"), layers=7, head_size=architecture().head_size)


def test_a_feature_with_no_key_of_ours_chooses_the_preset_that_has_it():
    write("model: {model_config: {model_type: glm4_moe, attention_bias: True, head_dim: 128, num_hidden_layers: 2}}")
    has(architecture(), qk_norm=False, rope_fraction=0.5, hidden=4096, experts=128, dense_layers=(0,))
    has(architecture(f"{M}use_qk_norm=True"), qk_norm=True, hidden=4096, experts=128, router_scale=1, layers=2)


def test_which_weights_count():
    write(FROM_FOLDER)
    assert load().model.weights == "./base" and "not on this machine" in str(mindllm.check("new.yaml"))
    assert load("pretrained_model_dir=owner/name").model.weights == "./owner/name"
    base(files=["config.json"])
    assert (load().model.weights, load("run_mode=finetune").model.weights) == (None, "./base")
    base()
    for settings in ("", "run_mode=finetune", "run_mode=predict", "resume_training=True"):
        assert load(settings).model.weights == "./base"
    other = load("load_checkpoint=other")
    assert (other.model.weights, other.tokenizer.path, other.model.normalize_top_k) == ("other", "./base", True)


def test_a_recipe_changes_the_routing_of_weights_but_not_their_shape():
    write(FROM_FOLDER)
    base()
    changed = architecture(f"{M}norm_topk_prob=False {M}routed_scaling_factor=1.5")
    has(changed, normalize_top_k=False, router_scale=1.5, balance_loss=0, experts=5)
    with pytest.raises(UserError, match="experts is 5 there and 6 here"):
        mindllm.check("new.yaml", [f"{M}num_experts=6"])
    with pytest.raises(UserError, match="attention_bias: this needs qkv_bias = True"):
        load(f"{M}attention_bias=True")


def test_generation_follows_the_folder_and_then_the_recipe():
    write(FROM_FOLDER)
    base("models/qwen3")
    assert (load().generation.temperature, load().generation.stop_ids) == (None, (2,))
    Path("base/generation_config.json").write_text('{"do_sample": true, "temperature": 0.6, "eos_token_id": [3, 4]}')
    has(load("generation_config.top_p=0.9").generation, temperature=0.6, top_k=50, top_p=0.9, stop_ids=(3, 4))


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        (f"{M}moe_router_load_balancing_type=gbs_aux_loss", "computed by row, not over the global batch"),
        (f"{M}moe_router_load_balancing_type=", "computed by row, not over each rank's tokens"),
        (f"{M}num_experts_per_tok=3", "groups are ranked by their two best"),
        (f"{M}mscale=0.5", "sharpened by `mscale_all_dim`"),
        (f"{M}position_embedding_type=rope", "without YaRN, attention is not sharpened"),
        (f"{M}fp32_residual_connection=True {M}compute_dtype=bf16", "rounded to compute_dtype"),
        (f"{MEGATRON}pad=0", "trained like any other"),
    ],
)
def test_other_maths_is_announced(settings, warning):
    write(DEEPSEEK, MEGATRON_DATA)
    assert warning in warnings(settings)


def test_the_layout():
    write(DEEPSEEK, MEGATRON_DATA)
    config = load(f"use_parallel=True parallel_config.expert_parallel=4 {M}offset=[0,1]")
    has(config.parallel, dp=2, mp=2, pp=2, ep=4, stage_layers=(1, 2))
    has(config.train, global_batch=2 * 2 * 3, steps=2 * (25 // 12))
    assert load("parallel_config.expert_parallel=4").parallel.ep == 1
    assert load("use_parallel=True run_mode=predict parallel.parallel_mode=MANUAL_PARALLEL").parallel.mp == 2


def on_cluster(settings):
    """Writes new.yaml, and returns overrides that suit old.yaml too."""
    write(DEEPSEEK, MEGATRON_DATA)
    return [
        "use_parallel=True",
        "context.device_id=",
        f"{M}num_layers=12",
        f"{M}moe_intermediate_size=6",
        *settings.split(),
    ]


def translated(settings, file="new.yaml"):
    result = translate(file, on_cluster(settings))
    return result.config, "\n".join(result.warnings)


@BOTH
def test_context_parallelism_adds_cards_and_no_rows(file):
    settings = f"{CP}=2 parallel_config.model_parallel=1 parallel_config.micro_batch_num=4"
    config = mindllm.check(file, on_cluster(settings))["config"]
    assert [config["parallel"][name] for name in ("dp", "cp", "mp", "pp")] == [2, 2, 1, 2]
    assert config["train"]["global_batch"] == 2 * 2 * 4


def test_context_parallelism_in_the_other_modes(monkeypatch):
    assert translated(f"{CP}=2 parallel.parallel_mode=0")[0].parallel.cp == 1
    assert translated(f"{CP}=2 use_parallel=False")[0].parallel.cp == 1
    monkeypatch.setenv("MS_WORKER_NUM", "16")
    alone = "parallel_config.data_parallel=1 parallel_config.model_parallel=1"
    assert "dp 2 x cp 2 x mp 2 x pp 2" in translated(f"{CP}=2 parallel.parallel_mode=2 {alone}")[1]
    with pytest.raises(UserError, match="must see the same rows"):
        translated(f"{CP}=2 {alone} parallel_config.pipeline_stage=1 parallel.full_batch=False", "old.yaml")


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("parallel_config.context_parallel_algo=hybrid_cp", "Ulysses"),
        (f"{M}use_ring_attention=True", "Ulysses"),
        ("context.ascend_config={parallel_speed_up_json_path: a.json}", "ascend.mc2"),
    ],
)
def test_how_cards_communicate_is_listed_as_ours_to_choose(setting, reason):
    idle = translate("new.yaml", [*on_cluster(f"{CP}=2"), setting]).without_effect()
    assert any(reason in text and setting.partition("=")[0] in keys for text, keys in idle.items())


@BOTH
@pytest.mark.parametrize(
    ("settings", "interleave", "layers", "warning"),
    [
        ("", 2, None, ""),
        (f"{M}offset=[[-2,1],[2,-1]]", 2, (1, 4, 5, 2), ""),
        (f"{M}offset=[[0,1],[0,0]] {M}num_layers=9", 2, (2, 3, 2, 2), ""),
        (f"{M}offset=[1,-1]", 2, (4, 2, 4, 2), ""),
        (f"{M}offset=[[-2,1],[2,-1]] {SCHEDULER}=zero_bubble_v", 2, (1, 4, 2, 5), "zero_bubble_v runs as 1F1B"),
        (f"{M}offset=[[-2,0],[1,1]] parallel_config.micro_batch_num=3", 1, (5, 7), "a multiple of 2, not 3"),
        (f"{M}offset=[[-3,1],[1,1]]", 2, None, "with no layer"),
        (f"{M}offset=[1,0] {M}num_layers=13", 2, (4, 3, 4, 2), ""),
        (f"{M}offset=[[1,-1]] {M}pp_interleave_num=1", 1, (7, 5), ""),
        (f"{M}offset=[1,-1] {PIPELINE}pipeline_interleave=False", 1, (7, 5), "no effect without"),
        (f"{M}virtual_pipeline_model_parallel_size=3 {M}pp_interleave_num=", 3, None, ""),
        ("parallel_config.pipeline_stage=1", 1, None, ""),
        (f"{SCHEDULER}=1f1b", 2, None, ""),
        (f"{SCHEDULER}=seqpipe", 2, None, "seqpipe runs as 1F1B"),
        (f"{SCHEDULER}=seqvpp parallel_config.seq_split_num=4", 2, None, "through the stages whole"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_how_layers_are_dealt_to_chunks(file, settings, interleave, layers, warning):
    config, said = translated(f"{CHUNKED} {settings}", file)
    assert (config.parallel.interleave, config.parallel.stage_layers) == (interleave, layers)
    assert warning in said if warning else not said
    mindllm.check(file, on_cluster(f"{CHUNKED} {settings}"))


@BOTH
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (f"{M}offset=[[1,0],[0,0]]", "4 chunks of 3 layers leave 0"),
        (f"{M}offset=[[1,-1]]", "or 2 such lists"),
        (f"{M}offset=[[1,-1],[0]]", "or 2 such lists"),
        (f"{M}offset=[[1,0],[0,-1]] {PIPELINE}pipeline_interleave=False", "which are not interleaved"),
        (f"{M}offset=[[-4,2],[1,1]]", r"offset\): parallel.stage_layers"),
        (f"{SCHEDULER}=seqpip", "pipeline_scheduler: .*seqpipe"),
    ],
)
def test_a_pipeline_that_mindformers_refuses_too(file, settings, message):
    with pytest.raises(UserError, match=message):
        translated(f"{CHUNKED} {settings}", file)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("recompute=[[0,0],[0,0]]", "none"),
        ("recompute=[[0,0],[1,0]]", "full"),
        ("select_recompute={'mul':[[0,0],[0,0]]}", "none"),
        ("select_recompute={'mul':[[0,2],[0,0]]}", "selective"),
    ],
)
def test_recomputation_by_chunk(setting, expected):
    config, said = translated(f"{CHUNKED} recompute_config.{setting}")
    assert (config.parallel.recompute, "every layer" in said) == (expected, expected != "none")


def test_accumulators_are_sharded_under_a_pipeline():
    config, _ = translated("parallel.parallel_optimizer_config.gradient_accumulation_shard=True", "old.yaml")
    assert (config.parallel.pp, config.parallel.shard_accumulators) == (2, True)


@pytest.mark.parametrize(
    ("file", "apart"),
    [("old.yaml", "train_dataset.eod_reset"), ("new.yaml", f"{MEGATRON}create_compressed_eod_mask")],
)
def test_a_compressed_mask_that_keeps_no_samples_apart_is_announced(file, apart):
    compressed = f"{M}use_eod_attn_mask_compression=True"
    assert f"set {apart}" in translated(compressed, file)[1]
    config, said = translated(f"{compressed} {apart}=True", file)
    assert (config.data.isolates_samples, config.data.mask, said) == (True, "segments", "")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("context_parallel", "cp"), ("vpp", "interleave"), ("virtual_pipeline_size", "interleave")],
)
def test_their_names_in_a_file_of_ours_get_a_hint(theirs, ours):
    Path("ours.yaml").write_text(f"parallel: {{{theirs}: 2}}")
    with pytest.raises(UserError, match=f"Did you mean `parallel.{ours}`"):
        mindllm.load_config("ours.yaml")


def test_megatron_data():
    write(DEEPSEEK, MEGATRON_DATA)
    data = load().data
    has(data, seq_length=16, shuffle=True, split=None, eod_mask_loss=False, isolates_samples=False)
    assert ([(each.path, each.weight) for each in data.train], data.mindrecord.end_id) == ([("corpus", None)], 1)
    blend = load(f"{MEGATRON}data_path=['0.3',a,7,b] {MEGATRON}split='98,2,0'").data
    assert ([(each.path, each.weight) for each in blend.train], blend.split) == ([("a", 0.3), ("b", 7)], "98,2,0")
    assert [each.path for each in load(f"{MEGATRON}data_path=[a,b]").data.train] == ["a", "b"]
    resets = " ".join(
        f"{MEGATRON}{key}=True" for key in ("reset_attention_mask", "reset_position_ids", "eod_mask_loss")
    )
    has(load(resets).data, isolates_samples=True, restarts_positions=True, eod_mask_loss=True)
    has(load(f"{resets} {MEGATRON}create_attention_mask=False").data, isolates_samples=False)
    has(load(f"{MEGATRON}create_compressed_eod_mask=True").data, isolates_samples=True)


def test_hugging_face_data():
    write(FROM_FOLDER, HF_DATA)
    has(load().data, format="alpaca", seq_length=64, packing=True, shuffle=False, isolates_samples=False)
    has(load().data.train[0], path="tasks.json", limit=8)
    for mask in (f"{LOADER}create_attention_mask=True", "train_dataset.construct_args_key=[labels,attention_mask]"):
        has(load(mask).data, isolates_samples=True, restarts_positions=False)
    hub = f"{LOADER}path=owner/tasks {LOADER}data_files="
    assert load(hub).data.train[0].path == "owner/tasks" and "hf download owner/tasks" in warnings(hub)
    assert load(f"{LOADER}path=/sets {LOADER}data_dir=zh").data.train[0].path == "/sets/zh/tasks.json"
    assert load(f"{LOADER}dataset_dir=mine.jsonl").data.train[0].path == "mine.jsonl"


def test_lora_targets_have_megatrons_names():
    write(FROM_FOLDER)
    lora = f"{PET}pet_type=lora {PET}lora_b_init=zeros {PET}freeze_include=['*'] {PET}freeze_exclude=['*lora*']"
    targets = load(f"{lora} {PET}target_modules=.*linear_qkv|.*linear_fc1").lora.targets
    assert targets == ("query", "key", "value", "gate", "up")


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (HF_DATA, f"{M}model_type=telechat3 {M}one=1 {M}two=2", "no recipe for the model `telechat3`"),
        (HF_DATA, f"use_legacy=True model.arch.type=ChatGLM2 {M}one=1", "no recipe for the model `ChatGLM2`"),
        (HF_DATA, f"{LOADER}type=SFTDataLoader {LOADER}one=1", "mindllm has no `SFTDataLoader`"),
        (HF_DATA, f"{M}model_type=", "nothing names the model"),
        (HF_DATA, "pretrained_model_dir=.", "holds no config.json"),
        (HF_DATA, f"use_parallel=True {M}offset=[1,1]", "leave 1, so it must add up to that"),
        (HF_DATA, f"{M}hidden_dropout=0.1", "one rate of dropout"),
        (HF_DATA, f"{M}qk_layernorm=False", "has no such choice"),
        (HF_DATA, f"{M}moe_router_enable_expert_bias=False", "router_bias = False"),
        (HF_DATA, f"{M}moe_z_loss_coeff=0.1", "no z-loss"),
        (HF_DATA, f"{LOADER}split=train[:10%]", "only whole files"),
        (HF_DATA, f"{LOADER}data_files=[a,b]", "a single path or glob"),
        (HF_DATA, f"{HANDLER}PackingHandler.pack_strategy=truncate", "never split"),
        (MEGATRON_DATA, f"{MEGATRON}eod=-1 {MEGATRON}eod_mask_loss=True", "the id that ends a document"),
        (MEGATRON_DATA, f"{LOADER}sizes=[1,0,0]", "do not fill a step of 2"),
        ("", f"{LOADER}dataset_dir=rows.mindrecord", "takes them shifted"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_refusal_is_one_line(data, settings, message):
    write(DEEPSEEK, data)
    with pytest.raises(UserError) as caught:
        load(settings)
    assert message in str(caught.value) and "\n" not in str(caught.value)


def test_other_kinds_of_recipe_get_one_line():
    Path("config.json").write_text('{"model_type": "glm4"}')
    for text, message in [
        (CURRENT + "pretrained_model_dir: .\nstray: 1", "no recipe for the model `glm4`"),
        (RECIPE + "moe_config: {expert_num: 8, stray: 1}", "with experts, such as Mixtral's"),
        ("training: {steps: 1}\nparallelism: {tensor_parallel: 2}", "PyNative trainer"),
    ]:
        Path("new.yaml").write_text(text)
        with pytest.raises(UserError, match=rf"^.*{message}.*$"):
            load()


def test_qwen2_5_takes_the_tokenizer_beside_its_vocabulary():
    tokenizer = ["processor.tokenizer.type=Qwen2Tokenizer", "processor.tokenizer.vocab_file=qwen/vocab.json"]
    assert mindllm.load_config("old.yaml", tokenizer).tokenizer.path == "qwen/tokenizer.json"


def run(capfd, *flags):
    status = main("run_mindformer.py", ["--config", "new.yaml", "--json", *flags])
    out, err = capfd.readouterr()
    assert status == 0, err
    return json.loads(out)


@pytest.mark.ci
def test_fine_tuning_a_folder_on_the_first_alpaca_records(capfd, read_metrics):
    write(FROM_FOLDER, HF_DATA)
    base()
    Path("base").rename("moved")
    words = list(json.loads(Path("moved/tokenizer.json").read_text())["model"]["vocab"])[5:25]
    tasks = [{"instruction": " ".join(words[:5]), "output": " ".join(words)}] * 8
    Path("tasks.json").write_text(json.dumps([*tasks, {"broken": True}]))
    flags = "--pretrained_model_dir moved --run_mode finetune --epochs 3 --load_ckpt_async False"
    result = run(capfd, *flags.split())
    assert result["step"] >= 3 and result["loss"] < read_metrics("output")[0]["loss"]


@pytest.mark.ci
def test_pretraining_on_megatron_files_with_no_tokenizer(capfd, read_metrics):
    write(DEEPSEEK, MEGATRON_DATA)
    write_megatron(Path("corpus"), [[*range(10, 20), 7]] * 40)  # `eod` is another id, which nothing depends on
    result, first = run(capfd, "--epochs", "1"), read_metrics("output")[0]["loss"]
    assert result["step"] == 25 // 2 and result["loss"] < first * 0.8 and first > np.log(40) * 0.95
