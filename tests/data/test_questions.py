"""Multiple-choice files as the benchmarks publish them. The questions are made up."""

import csv

import pyarrow
import pyarrow.parquet
import pytest

from mindllm import data
from mindllm.errors import UserError
from mindllm.tokenizers import load_tokenizer
from tests.data.kit import configure, prepare, write_lines

DEV = [["1 + 1?", "2", "3", "4", "5", "A"], ["2 + 2?", "2", "3", "4", "5", "C"]]
TEST = [['Which; of | these;\nis "text"?', "text", "None", "1,5", "input", "D"], ["3 + 0?", "2", "3", "4", "5", "B"]]
PROMPT = (
    "The following are multiple choice questions (with answers) about basic sums.\n\n"
    "1 + 1?\nA. 2\nB. 3\nC. 4\nD. 5\nAnswer: A\n\n"
    'Which; of | these;\nis "text"?\nA. text\nB. None\nC. 1,5\nD. input\nAnswer:'
)


def write_csv(path, rows, encoding="utf-8", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **options).writerows(rows)


def mmlu(root, split, rows, **options):
    write_csv(root / split / f"basic_sums_{split}.csv", rows, **options)


def ceval(root, split, rows):
    header = ["id", "question", "A", "B", "C", "D", "answer", "explanation"]
    rows = [[number, *row, "because"] for number, row in enumerate(rows)]
    write_csv(root / split / f"basic_sums_{split}.csv", [row[: 7 + (split == "dev")] for row in [header, *rows]])


def cmmlu(root, split, rows):
    rows = [["", "Question", "A", "B", "C", "D", "Answer"], *([number, *row] for number, row in enumerate(rows))]
    write_csv(root / split / "basic_sums.csv", rows)


def parquet(root, split, rows, folder="basic_sums", **more):
    records = [{"question": row[0], "choices": row[1:5], "answer": "ABCD".index(row[5])} | more for row in rows]
    (root / folder).mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), root / folder / f"{split}-00000-of-00001.parquet")


LAYOUTS = {
    "mmlu": (mmlu, "test"),
    "mmlu-from-excel": (lambda *given: mmlu(*given, encoding="utf-8-sig", delimiter=";"), "test"),
    "mmlu-with-empty-cells": (lambda root, split, rows: mmlu(root, split, [[*row, ""] for row in rows]), "test"),
    "ceval": (ceval, "test"),
    "cmmlu": (cmmlu, "test/basic_sums.csv"),
    "parquet": (parquet, "*/test-*"),
    "parquet-of-all": (lambda *given: parquet(*given, folder="all", subject="basic_sums"), "all/test-*"),
}


@pytest.fixture
def asked(chat_model, tmp_path):
    """The rows of a source, and the text of each question."""
    tokenizer = load_tokenizer(chat_model, "llama")

    def run(source, **keys):
        config = configure(tmp_path, eval=str(tmp_path / source), **{"packing": False} | keys)
        warnings = []
        assert data.check_data(config, tokenizer, warnings.append) == []
        prepared = prepare(config, tokenizer)
        assert not warnings and not prepared.warnings
        [rows] = prepared.eval.values()
        return rows, [tokenizer.decode(row.tokens) for row in rows]

    return run


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_mmlus_prompt_with_a_shot_from_the_dev_split(asked, tmp_path, layout):
    write, source = LAYOUTS[layout]
    write(tmp_path, "dev", DEV)
    write(tmp_path, "test", TEST)
    rows, texts = asked(source, eval_shots=1)
    assert texts[0] == PROMPT and not rows.report.losses()
    assert [(it.subject, it.answer) for it in rows.questions] == [("basic_sums", 3), ("basic_sums", 1)]
    assert [row.labels[-1] for row in rows] == [rows.options[3], rows.options[1]] == [259, 257]


def test_chinese_questions_are_asked_in_chinese_and_may_lack_their_answers(asked, tmp_path):
    write_csv(tmp_path / "test/算术_test.csv", [["id", "question", *"ABCD"], [7, "一加一是____。", *"一二三四"]])
    rows, [text] = asked("test")
    assert (
        text
        == "以下是关于算术的单项选择题，请选出其中的正确答案。\n\n一加一是____。\nA. 一\nB. 二\nC. 三\nD. 四\n答案："
    )
    assert not rows.has_answers and rows.questions[0].id == "7"


def test_shots_give_way_to_the_row_and_no_question_is_its_own_shot(asked, tmp_path):
    mmlu(tmp_path, "dev", DEV)
    mmlu(tmp_path, "test", TEST)
    rows, texts = asked("test", eval_shots=2, seq_length=len(PROMPT))
    assert texts[0] == PROMPT and "data.seq_length has room for fewer than 2 shots" in rows.report.losses()[0]
    rows, texts = asked("dev", eval_shots=2)
    assert [text.count("1 + 1?") for text in texts] == [1, 1] and "the dev split has fewer" in rows.report.losses()[0]


@pytest.mark.parametrize(
    ("source", "rows", "keys", "cause"),
    [
        ("*/*.csv", TEST, {}, "holds several splits"),
        ("test", TEST, {"eval_shots": 1}, r"dev/basic_sums_dev\.csv is missing"),
        ("test", [TEST[1], [*TEST[1][:5], "E"]], {}, "line 2: `answer` is 'E', and the options are A, B, C, D"),
        ("test", [TEST[1], [*TEST[1][:5], "1"]], {}, "line 2: `answer` is '1'"),
        ("test", [TEST[1], [*TEST[1][:5], ""]], {}, "line 2 has no answer"),
        ("test", [TEST[1], ["", *TEST[1][1:]]], {}, "line 2: `question` is empty"),
        ("test", TEST, {"seq_length": 20}, "the question alone fills"),
    ],
)
def test_what_would_give_a_wrong_score_is_refused(asked, tmp_path, source, rows, keys, cause):
    mmlu(tmp_path, "val", DEV)
    mmlu(tmp_path, "test", rows)
    with pytest.raises(UserError, match=cause):
        asked(source, **keys)


def test_a_record_with_a_reply_of_its_own_is_no_question(tmp_path):
    path = write_lines(tmp_path / "train.jsonl", [{"question": "5", "choices": ["6", "7"], "output": "6"}])
    assert prepare(configure(tmp_path, path, chat_format="none")).train[0].tokens.tolist() == [5, 6, 2]
