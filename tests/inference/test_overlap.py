import math

import pytest
import sacrebleu

from mindllm.inference.tasks.overlap import Overlap


def scores(*pairs):
    overlap = Overlap()
    for pair in pairs:
        overlap.add(*pair)
    return overlap.scores()


def test_a_worked_example_in_chinese():
    """Of the reply's 6 characters and the reference's 7, 5 are shared, with 3 bigrams, 2 trigrams and one 4-gram."""
    bleu = 100 * math.exp(1 - 7 / 6) * (5 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25
    expected = {"rouge1": 1000 / 13, "rouge2": 600 / 11, "rougeL": 1000 / 13, "bleu": bleu, "replies": 1}
    assert scores(("今天天气很好", "今天天气非常好")) == pytest.approx(expected)


def test_words_of_other_scripts_stay_whole():
    assert scores(("用MindSpore训练, Привет!", "mindspore 训练 привет naïve"))["rouge1"] == pytest.approx(80)


def test_bleu_is_of_the_whole_corpus_and_an_empty_reply_counts():
    pairs = [
        ("the cat sat on a mat.", "the cat sat on the mat."),
        ("", "nothing came"),
        ("我爱北京天安门", "我爱天安门"),
    ]
    replies, references = zip(*pairs, strict=True)
    assert scores(*pairs)["bleu"] == pytest.approx(sacrebleu.corpus_bleu(replies, [references], tokenize="zh").score)
    assert scores(pairs[1], ("a b", "a b"))["rougeL"] == 50
