import pytest

from mindllm.config.model import ModelConfig
from mindllm.errors import UserError
from mindllm.families import resolve_architecture
from mindllm.spec.decoder import parameter_count

TINY = {"layers": 2, "hidden": 256, "heads": 4}


def resolve(stored=None, tokenizer_vocab=None, **keys):
    return resolve_architecture(ModelConfig(**keys), stored=stored, tokenizer_vocab=tokenizer_vocab)


@pytest.mark.parametrize(
    ("family", "size", "published"),
    [
        ("cpm", "2.6b", 2_597_073_920),
        ("gpt2", "distil", 81_912_576),
        ("gpt2", "small", 124_439_808),
        ("gpt2", "xl", 1_557_611_200),
        ("baichuan", "7b", 7_000_559_616),
        ("baichuan", "13b", 13_264_901_120),
        ("baichuan2", "7B", 7_505_973_248),
        ("baichuan2", "13b", 13_896_668_160),
        ("llama", "1.1b", 1_100_048_384),
        ("llama", "1b", 1_235_814_400),
        ("llama", "3b", 3_212_749_824),
        ("llama", "7b", 6_738_415_616),
        ("llama", "8b", 8_030_261_248),
        ("llama", "13b", 13_015_864_320),
        ("llama", "70b", 70_553_706_496),
        ("qwen2", "0.5b", 494_032_768),
        ("qwen2", "1.5b", 1_543_714_304),
        ("qwen2", "7b", 7_615_616_512),
        ("qwen2", "72b", 72_706_203_648),
        ("qwen3", "0.6b", 596_049_920),
        ("qwen3", "1.7b", 1_720_574_976),
        ("qwen3", "4b", 4_022_468_096),
        ("qwen3", "8b", 8_190_735_360),
        ("qwen3", "14b", 14_768_307_200),
        ("qwen3", "32b", 32_762_123_264),
        ("qwen2", "3b", 3_085_938_688),
        ("qwen2", "14b", 14_770_033_664),
        ("qwen2", "32b", 32_763_876_352),
        ("qwen3_moe", "30b-a3b", 30_532_122_624),
        ("qwen3_moe", "235b-a22b", 235_093_634_560),
        ("qwen3_moe", "480b-a35b", 480_154_875_392),
        ("deepseek_v3", "671b", 671_026_419_200),
        ("mistral", "7b", 7_248_023_552),
        ("mistral", "7b-v0.1", 7_241_732_096),
        ("mistral", "12b", 12_247_782_400),
        ("mistral", "22b", 22_247_282_688),
        ("mistral", "24b", 23_572_403_200),
        ("mistral", "123b", 122_610_069_504),
        ("bloom", "560m", 559_214_592),
        ("bloom", "1b1", 1_065_314_304),
        ("bloom", "1b7", 1_722_408_960),
        ("bloom", "3b", 3_002_557_440),
        ("bloom", "7b1", 7_069_016_064),
        ("bloom", "176b", 176_247_271_424),
    ],
)
def test_presets_have_the_published_parameter_counts(family, size, published):
    assert parameter_count(resolve(family=family, size=size)) == published


@pytest.mark.parametrize(("size", "published"), [("106b-a12b", 110_468_824_832), ("355b-a32b", 358_337_791_296)])
def test_glms_files_count_their_module_with_its_own_two_tables(size, published):
    arch = resolve(family="glm4_moe", size=size, mtp_depth=1)
    assert parameter_count(arch) + 2 * arch.vocab * arch.hidden == published


def test_keys_without_a_preset_take_the_familys_defaults():
    arch = resolve(family="baichuan2", tokenizer_vocab=2000, **TINY)
    assert (arch.vocab, arch.ffn, arch.kv_heads, arch.positions) == (2000, 704, 4, 4096)
    assert (arch.position_scheme, arch.head) == ("rope", "normalized")


def test_keys_override_a_preset_and_what_follows_from_them():
    arch = resolve(family="baichuan2", size="13b", tokenizer_vocab=2000, dropout=0.1, **TINY)
    assert (arch.vocab, arch.ffn, arch.kv_heads, arch.position_scheme, arch.dropout) == (125696, 704, 4, "alibi", 0.1)
    assert resolve(family="baichuan2", size="7b", hidden=4096, layers=2).ffn == 11008


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "Give model.family"),
        ({"family": "baichaun2"}, "Did you mean 'baichuan2'"),
        ({"family": "cpm", "size": "2.7b"}, "Did you mean '2.6b'"),
        ({"family": "cpm", "layers": 2}, "model.hidden and model.heads"),
        ({"family": "cpm", **TINY}, "vocabulary is unknown"),
        ({"family": "cpm", "size": "small", "heads": 7}, r"heads \(7\) must divide"),
        ({"family": "cpm", "size": "small", "kv_heads": 5}, r"kv_heads \(5\) must divide"),
        ({"family": "baichuan", "size": "7b", "hidden": 96}, "even head size"),
        ({"family": "qwen3", "size": "8b", "expert_ffn": 8}, "model.expert_ffn: qwen3 has no dropless experts"),
        ({"family": "qwen3_moe", "size": "30b-a3b", "capacity_factor": 2}, "has no experts with a capacity"),
        ({"family": "qwen3_moe", "size": "30b-a3b", "kv_lora_rank": 8}, "choose deepseek_v3"),
        ({"family": "gpt_moe", "size": "small", "top_k": 3}, "at most 2 experts"),
        ({"family": "deepseek_v3", "size": "671b", "top_groups": 9}, "more than the 8 groups"),
        ({"family": "cpm", "size": "small", "tokenizer_vocab": 30001}, "Set model.vocab to 30001"),
    ],
)
def test_mistakes_name_the_key(keys, message):
    with pytest.raises(UserError, match=message):
        resolve(**keys)


def test_stored_weights_decide_the_shape():
    stored = resolve(family="baichuan2", vocab=100, dropout=0.3, **TINY)
    arch = resolve(stored, layers=2, vocab=120, positions=8192, z_loss=1e-4)
    assert (arch.hidden, arch.vocab, arch.positions, arch.dropout, arch.z_loss) == (256, 120, 8192, 0, 1e-4)


@pytest.mark.parametrize(
    "keys", [{"layers": 3}, {"vocab": 99}, {"positions": 9}, {"size": "small"}, {"family": "gpt2"}, {"head": "plain"}]
)
def test_keys_that_contradict_stored_weights_are_refused(keys):
    with pytest.raises(UserError, match="do not fit"):
        resolve(resolve(family="cpm", vocab=100, **TINY), **keys)
