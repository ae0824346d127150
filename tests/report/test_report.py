import json
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindllm import UserError, storage, write_report
from mindllm.report.charts import MAX_POINTS, Axis, bar_chart, line_chart, number
from mindllm.report.page import compare
from mindllm.report.runs import Curve, read_run, scalars
from tests.report.kit import line, write_run
from tests.storage.conftest import confined, moxing

__all__ = ["confined", "moxing"]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_of(folder, lines, config="seed: 0\n"):
    return read_run(folder.name, write_run(folder, lines, config) / "metrics.jsonl")


def test_nested_figures_become_single_numbers():
    record = {"step": 3, "loss": None, "overflow": True, "mtp_losses": [4.0, 5.0], "eval_losses": {"a/b.txt": 2.0}}
    assert scalars(record | {"expert_load": [[0.5, 0.5], [0.875, 0.125]]}) == {
        "overflow": 1,
        "mtp_losses/1": 4,
        "mtp_losses/2": 5,
        "eval_losses/a/b.txt": 2,
        "expert_load/busiest": 1.75,
        "expert_load/idlest": 0.25,
    }


def test_the_figures_and_the_settings_of_two_runs(tmp_path):
    bad = line(2, overflow=True, skipped=True, grad_norm=math.inf, eval_loss=3.25)
    first = [line(1), bad, line(3, skipped=True, tokens_per_second=5.0), line(4, eval_loss=3.5)]
    runs = [
        run_of(tmp_path / "a", first, "output_dir: a\nseed: 1\nlora: null\ndata: {train: [{path: x}]}\nb: [1, 2]"),
        run_of(tmp_path / "b", [line(1), line(2, loss=math.nan)], "output_dir: b\nseed: 1\nlora: {rank: 8}\nb: [1, 3]"),
    ]
    comparison = compare(runs)
    assert comparison.figures == {name: ["–", "–"] for name in ("Restarts", "Lost steps", "Goodput")} | {
        "Steps": ["4", "2"],
        "Tokens": ["400", "200"],
        "Last loss": ["4", "not finite"],
        "Best held-out loss": ["3.25 at step 2", "–"],
        "Median tokens a second": ["50", "50"],
        "Overflows": ["1", "0"],
        "Skipped steps": ["2", "0"],
    }
    assert comparison.differing == {"data.train[0].path": ["x", "–"], "b": ["1, 2", "1, 3"], "lora.rank": ["–", "8"]}
    assert comparison.shared == {"seed": "1"}
    assert {chart.title: chart.marks for chart in comparison.charts if chart.marks} == {"Loss scale": {0: [50]}}


def test_what_faults_have_cost_and_the_loss_before_step_1(tmp_path):
    passed_over = [line(step, loss=None, skipped=True, rollback=1) for step in (2, 3)]
    folder = write_run(tmp_path / "a", [line(1, initial_eval_loss=9.0), *passed_over, line(4, eval_loss=3.5)])
    figures = {"restarts": 2, "lost_steps": 1200, "seconds": 80, "kept_seconds": 60, "slow_rank": "rank <3> is slow"}
    (folder / "goodput.json").write_text(json.dumps(figures))
    comparison = compare([run := read_run("a", folder / "metrics.jsonl")])
    assert np.array(run.curves["eval_loss"]).tolist() == [[0, 4], [9, 3.5]]
    assert [comparison.figures[name] for name in ("Restarts", "Lost steps", "Goodput")] == [["2"], ["1,200"], ["75.0%"]]
    assert {chart.title: chart.marks for chart in comparison.charts if chart.marks} == {"Training loss": {0: [50, 75]}}
    write_report([folder])
    page = (tmp_path / "report.html").read_text()
    assert "a: rollback 1 passed over steps 2 to 3." in page and "rank &lt;3&gt; is slow" in page


def test_a_report_leaves_the_newer_metrics_of_a_run_on_this_node_alone(moxing):
    write_run(moxing.root / "b/run", [line(1)])
    live = write_run(storage.local_path("obs://b/run"), [line(1), line(2)]) / "metrics.jsonl"
    write_report(["obs://b/run"])
    assert len(live.read_text().splitlines()) == 2


def test_a_spike_in_a_long_run_stays_visible():
    values = np.ones(100_000)
    values[76_543] = 9
    chart = line_chart("", {0: Curve(np.arange(1.0, 100_001), values)}, Axis(0, 100_000), 10, {})
    (drawn,) = chart.lines
    left, down = min((tuple(map(float, point.split(","))) for point in drawn.band.split()), key=lambda p: p[1])
    assert len(drawn.readings) == MAX_POINTS and left == pytest.approx(76.543, abs=100 / MAX_POINTS)
    assert 100 - down == pytest.approx(next(place for place, label in chart.y.ticks if label == "8") + 11.16, abs=0.02)


@given(st.lists(st.floats(-1e38, 1e38, width=64), min_size=1, max_size=5), st.sampled_from([None, 2, 10]))
def test_any_curve_lies_within_an_axis_that_has_distinct_ticks(values, base):
    curve = Curve(np.arange(1.0, len(values) + 1), np.array(values))
    axis = line_chart("", {0: curve}, Axis(0, 5), base, {}).y
    labels = [label for _, label in axis.ticks]
    assert all(0 <= place <= 100 for place in axis.place(curve.values))
    assert 1 <= len(labels) == len(set(labels)) <= 7


@pytest.mark.parametrize(("value", "text"), [(0, "0"), (2.5e-5, "2.5e-5"), (65536, "65,536"), (0.1 + 0.2, "0.3")])
def test_numbers_are_short(value, text):
    assert number(value) == text


@pytest.mark.parametrize(
    ("axis", "labels"),
    [(Axis(0, 120_000), "0 20k 40k 60k 80k 100k 120k"), (Axis.around(2**15, 2**32, 2), "2¹⁵ 2²⁰ 2²⁵ 2³⁰")],
)
def test_ticks_are_round_and_short(axis, labels):
    assert [label for _, label in axis.ticks] == labels.split()


def test_bars_share_one_scale_with_the_limit():
    chart = bar_chart("", [("a", {"x": 10, "y": 30}), ("b", {"y": 200})], 10, limit=100)
    assert [[(part.kind, part.width) for part in bar.segments] for bar in chart.bars] == [[(0, 5), (1, 15)], [(1, 100)]]
    assert [bar.total for bar in chart.bars] == ["4", "20"] and chart.limit == (50, "10")


def test_runs_are_named_by_what_tells_them_apart_and_an_earlier_report_is_replaced(tmp_path):
    runs = [write_run(tmp_path / name / "output", [line(1)]) for name in ("<a>", "b")]
    write_report(runs[0])
    assert "<title>output</title>" in (tmp_path / "report.html").read_text()
    assert write_report([runs[0], runs[1] / "metrics.jsonl"]) == {"out": "report.html"}
    assert "<title>&lt;a&gt;/output, b/output</title>" in (tmp_path / "report.html").read_text()


def test_a_renamed_file_of_metrics_keeps_its_name(tmp_path):
    (tmp_path / "old_metrics.jsonl").write_text(json.dumps(line(1)))
    write_report(["old_metrics.jsonl"])
    assert "<title>old_metrics.jsonl</title>" in (tmp_path / "report.html").read_text()


def test_another_file_is_never_overwritten(tmp_path):
    run = write_run(tmp_path / "run", [line(1)])
    for out, cause in (("run/metrics.jsonl", "no earlier report"), ("run", "Cannot write run")):
        with pytest.raises(UserError, match=cause):
            write_report([run], out=out)
    assert json.loads((run / "metrics.jsonl").read_text()) == line(1)


def test_a_line_that_is_being_written_is_left_out_with_a_warning(tmp_path, caplog):
    (path := tmp_path / "metrics.jsonl").write_text(f'\ufeff{json.dumps(line(1, novelty="x"))}\r\n{{"step": 2, "lo')
    assert read_run("run", path).last_step == 1
    assert "line 2" in caplog.text and "config.yaml is missing" in caplog.text


def test_figures_that_are_not_finite_are_left_out(tmp_path):
    losses = ["NaN", "-Infinity", "1e308", "null", "2"]
    (path := tmp_path / "metrics.jsonl").write_text(
        "\n".join(map('{{"step": {}, "loss": {}}}'.format, "12345", losses))
    )
    assert np.array(read_run("run", path).curves["loss"]).tolist() == [[5], [2]]


def test_a_run_in_a_bucket_is_drawn_into_the_bucket(moxing, tmp_path):
    write_run(tmp_path / "store/b/runs/first", [line(1)], "seed: 1234")
    write_report(["obs://b/runs/first"], out="obs://b/report.html")
    page = (tmp_path / "store/b/report.html").read_text()
    assert "<title>first</title>" in page and "<td>1234</td>" in page


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metrics.jsonl", "", "holds no step yet"),
        ("metrics.jsonl", '{"text": "a"}\n', "line 1: it lacks the key 'step'"),
        ("metrics.jsonl", '{"step": 1, "loss": "low"}\n', "line 1: loss is 'low' (should be a valid number)"),
        ("metrics.jsonl", '{"step": 1\n{"step": 2, "loss": 1}\n', "line 1: not valid JSON"),
        ("metrics.jsonl", '{"step": 2, "loss": 1}\n' * 2, "line 2: step 2 comes after step 2"),
        ("metrics.jsonl", json.dumps(line(1, mtp_losses=[1] * 300)), "limit of 256 curves"),
        ("costs.json", "Stage 0", "not valid JSON"),
        ("costs.json", '{"passed": true, "ranks": 4}', "ranks is 4 (should be a valid list)"),
        ("costs.json", '{"layouts": [{}]}', "it lacks the key 'layouts.0.memory_bytes'"),
        ("costs.json", json.dumps({"ranks": [{"memory_bytes": dict.fromkeys(map(str, range(99)), 1)}]}), "at most 32"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=f"{name}.*{re.escape(message)}"):
        write_report([name])
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize(("paths", "message"), [(["nowhere"], "neither a file"), (list("abcdefghijk"), "1 to 10")])
def test_bad_paths_are_refused(paths, message):
    with pytest.raises(UserError, match=message):
        write_report(paths)
