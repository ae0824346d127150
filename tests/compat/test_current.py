"""Recipes whose model is a config.json or a `model_type`, with Hugging Face or Megatron data."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import mindllm
from mindllm.cli.scripts import main
from mindllm.compat import translate
from mindllm.compat.mindformers_keys import HANDLER, LOADER, MEGATRON, PET
from mindllm.config.model import RopeScaling
from mindllm.errors import UserError
from mindllm.families import resolve_architecture
from mindllm.formats.huggingface import read_description
from tests.compat.kit import CURRENT, DEEPSEEK, FROM_FOLDER, HF_DATA, MEGATRON_DATA, RECIPE, M
from tests.data.kit import write_megatron

pytestmark = pytest.mark.usefixtures("files")

REFERENCES = Path(__file__).parents[1] / "references"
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
        (HF_DATA, f"use_parallel=True {M}pp_interleave_num=2 {M}offset=[[1,0],[0,0]]", "not interleaved"),
        (HF_DATA, "parallel_config.context_parallel=2", "no context parallelism"),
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
