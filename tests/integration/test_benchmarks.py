"""The benchmarks at tiny sizes: they report every row, and refuse to time a wrong result."""

import json
from dataclasses import replace

import pytest
from support.accuracy import NORM_BOUNDS

torch = pytest.importorskip("torch")

import cuflash
from benchmarks import (
    accuracy,
    cases,
    checked,
    decoding,
    documents,
    entrants,
    first_call,
    host_time,
    memory,
    peers,
    standard,
    sweep,
    timing,
    traffic,
)
from benchmarks.report import Report


@pytest.fixture
def report(monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "PAUSE_MS", 0)
    tiny = [replace(case, batch=2, seq=160, heads=2 * case.heads // case.kv_heads, kv_heads=2) for case in cases.CASES]
    monkeypatch.setattr(cases, "CASES", [replace(case, window=case.window and 40) for case in tiny])
    torch.manual_seed(0)
    return Report("test", tmp_path / "results.json")


def saved(report, name):
    results = json.loads(report.path.read_text())
    assert results["failures"] == []
    return results[name]


def test_flops_count_visible_pairs():
    case = cases.Case("small", 2, 10, 3, 1, 8, window=3, v_dim=4)
    pairs = sum(0 <= i - j <= 3 for i in range(10) for j in range(10))
    assert case.flops("fwd") == 2 * 3 * pairs * 2 * (8 + 4)
    assert case.flops("bwd") == 2.5 * case.flops("fwd")


@pytest.mark.parametrize("name", ["gpt2-1k", "window1k", "packed", "dropout-d64", "softcap", "bias"])
def test_peers(report, monkeypatch, name):
    monkeypatch.setitem(entrants.ENTRANTS, "standard", entrants.cuflash)
    peers.run(report, "auto", name, "cuflash,standard")
    rows = saved(report, "peers")
    assert [row["stage"] for row in rows] == ["fwd", "bwd"]
    assert all(row["ratio"] == row["ms"]["standard"] / row["ms"]["cuflash"] for row in rows)
    assert [row["worst"] for row in saved(report, "summary")] == [row["ratio"] for row in rows]


def test_a_wrong_entrant_is_not_timed_and_the_run_goes_on(report, monkeypatch):
    monkeypatch.setitem(entrants.ENTRANTS, "standard", entrants.with_stored_scores)
    monkeypatch.setitem(entrants.ENTRANTS, "cuflash", lambda case: entrants.cuflash(replace(case, causal=False)))
    peers.run(report, "auto", "gpt2|vit", "cuflash,standard")
    assert [list(row["ms"]) for row in report.tables["peers"]] == [["standard"]] * 2 + [["cuflash", "standard"]] * 2
    assert len(report.failures) == 1
    assert "WRONG RESULT" in report.failures[0]


def test_skipping_dropout_counts_as_wrong(report):
    (case,) = cases.select("dropout-d64")
    truth = checked.expected(case, case.inputs())
    with pytest.raises(AssertionError, match="WRONG RESULT"):
        checked.check(case, truth, truth)


def test_standard(report):
    standard.run(report, "auto")
    assert [row["case"] for row in saved(report, "standard")] == ["d64-causal-4k", "d128-causal-4k"]


def test_documents(report):
    documents.run(report, "auto", tokens=256, heads=2, dim=64)
    assert [row["spelling"] for row in saved(report, "documents")] == ["full", "key_range", "mask"] * 2


def test_decoding(report, monkeypatch):
    def shrink(batch):
        lengths = tuple(256 if length < 8192 else 512 for length in batch.lengths[-3:])
        tokens = (1, 40, 40) if isinstance(batch.tokens, tuple) else min(batch.tokens, 40)
        heads, window = batch.heads // batch.kv_heads, batch.window and 100
        return replace(batch, lengths=lengths, tokens=tokens, heads=heads, kv_heads=1, window=window)

    monkeypatch.setattr(decoding, "ROTATED_BYTES", 1)
    monkeypatch.setattr(decoding, "BESIDE_PEERS", [shrink(batch) for batch in decoding.BESIDE_PEERS])
    compared = [(shrink(batch), other and shrink(other)) for batch, other in decoding.COMPARED]
    monkeypatch.setattr(decoding, "COMPARED", compared)
    decoding.run(report, "auto")
    assert [row["case"] for row in saved(report, "decoding")] == [batch.name for batch in decoding.BESIDE_PEERS]
    assert [row["case"] for row in saved(report, "caches")] == [batch.name for batch, _ in compared]


def test_memory(report):
    memory.run(report, "auto", lengths=(200, 700))
    assert [row["tokens"] for row in saved(report, "memory")] == [200, 700]


@pytest.mark.parametrize("name", ["dq", "dk", "dv"])
def test_memory_notices_one_wrong_row(report, monkeypatch, name):
    def spoiled(*arrays, backward=cuflash.attention_backward, **options):
        gradients = backward(*arrays, **options)
        getattr(gradients, name)[0, -1, 1] *= 1.1
        return gradients

    monkeypatch.setattr(cuflash, "attention_backward", spoiled)
    memory.run(report, "auto", lengths=(200,))
    assert "WRONG RESULT" in report.failures[0]


def test_the_plots_show_every_result(report, monkeypatch, tmp_path):
    plot = pytest.importorskip("benchmarks.plot")
    peers.run(report, "auto", "gpt2|vit", "cuflash")
    report.table("memory", "", {})
    report.row(tokens=1024, peak_mib=2.0, standard_mib=9.0)
    report.row(tokens=2048, peak_mib=4.0)
    results = json.loads(report.path.read_text())
    bars = [bar.get_height() for panel in plot.throughput(results).axes for bar in panel.patches]
    assert sorted(bars) == sorted(row["cuflash"] for row in results["peers"])
    assert [list(line.get_ydata()) for line in plot.memory(results).axes[0].lines] == [[9], [2, 4]]
    monkeypatch.setattr("sys.argv", ["plot", str(report.path), str(tmp_path / "plots")])
    plot.main()
    assert sorted(path.name for path in (tmp_path / "plots").iterdir()) == ["memory.png", "throughput.png"]


def test_traffic_is_added_up_between_the_marks():
    kernels = ["at::spin_kernel(long)", "prepare", "main", "at::spin_kernel(long)", "main"]
    lines = ["==PROF== Connected", '"ID","Kernel Name","Metric Name","Metric Value"']
    for number, kernel in enumerate(kernels):
        lines += [f'"{number}","{kernel}","dram__bytes_read.sum","{number},000,000"']
        lines += [f'"{number}","{kernel}","dram__bytes_write.sum","500000"']
    assert traffic.totals_by_call("\n".join(lines)) == [
        {"kernels": 2, "read_mb": 3, "written_mb": 1},
        {"kernels": 1, "read_mb": 4, "written_mb": 0.5},
    ]


def test_host_time(report):
    host_time.run(report, "auto", burst=1)
    assert len(saved(report, "host_time")) == (5 if timing.DEVICE == "cuda" else 4)


@pytest.fixture
def llama(monkeypatch):
    if timing.DEVICE == "cuda":
        pytest.skip("the benchmark itself covers the GPU")
    pytest.importorskip("transformers")
    from benchmarks import llama

    for name, value in {"LAYERS": 1, "NEW_TOKENS": 3, "MOST_SECONDS": 1000}.items():
        monkeypatch.setattr(llama, name, value)
    return llama


def test_accuracy(report):
    accuracy.run(report, "auto", tokens=160)
    rows = {row["dtype"]: row for row in saved(report, "accuracy") if row["entrant"] == "cuflash"}
    for dtype, bound in NORM_BOUNDS.items():
        assert all(bound / 1e4 < rows[dtype][f"{name}_norm"] < bound for name in accuracy.RESULTS), rows[dtype]


def test_llama(report, llama):
    llama.run(report, "auto", tokens=32, context=48, heads=1)
    assert [row["task"].split()[0] for row in saved(report, "llama")] == ["training", "prompt", "token", "token"]


def test_llama_notices_a_wrong_mask(report, llama, monkeypatch):
    attention, decode = cuflash.attention, cuflash.decode
    monkeypatch.setattr(cuflash, "attention", lambda *x, **options: attention(*x, **options, window=(36, None)))
    monkeypatch.setattr(cuflash, "decode", lambda *x, **options: decode(*x, **options, window=(4, None)))
    llama.run(report, "auto", tokens=128, context=40, heads=1)
    assert ["WRONG RESULT" in failure for failure in report.failures] == [True, True]


@pytest.mark.gpu
def test_a_second_process_compiles_nothing(report):
    first_call.run(report, "auto")
    assert [row["compiled"] > 0 for row in saved(report, "first_call")] == [True, True, False, False]


@pytest.mark.gpu
@pytest.mark.parametrize("stage", ["fwd", "bwd"])
def test_a_sweep_runs_the_kernels_of_each_variant(report, stage):
    device, variants = cuflash._gpu.device(0), ["default", "outbox_columns=0"]
    if device.architecture != 90:
        pytest.skip("needs a Hopper card")
    sweep.sweep(report, "gpt2", "hopper", stage, variants)
    assert [list(row) for row in saved(report, "sweep")] == [["case", *variants]]
    name = {"fwd": "forward_hopper", "bwd": "backward_hopper"}[stage]
    assert any(name in program and "'outbox_columns': 0" in program for program in device._kernels)
