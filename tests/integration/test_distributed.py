"""Ring attention in real processes, which talk over the loopback interface, against one process."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.frameworks import BFLOAT16, assert_accurate, convert, normal, torch_device

torch = pytest.importorskip("torch")
from cuflash import distributed

HERE = Path(__file__).parent
ON_THE_GPU = {"causal": (BFLOAT16, {"causal": True}), "full": (BFLOAT16, {})}
CASES = {
    **ON_THE_GPU,
    "exact": (np.float64, {"causal": True, "layout": "bhsd", "softcap": 3.0, "scale": 0.3, "sinks": [1, 0, -1, 2]}),
    "contiguous": (np.float64, {"causal": True, "zigzag": False}),
    "window": (np.float64, {"window": (41, 1), "sinks": [1, 0, -1, 2]}),
    "alibi": (np.float32, {"causal": True, "alibi_slopes": [0.5, 0.1, 0.02, 0]}),
}


def tensors_of(dtype, options):
    q, k, v, dout = normal((2, 160, 4, 64), (2, 160, 2, 64), (2, 160, 2, 64), (2, 160, 4, 64), dtype=dtype)
    arrays = {"q": q, "k": k, "v": v, "dout": dout}
    if options.get("layout") == "bhsd":
        arrays = {name: array.swapaxes(1, 2) for name, array in arrays.items()}
    (arrays["dlse"],) = normal((2, 4, 160), dtype=np.float64 if dtype == np.float64 else np.float32, seed=1)
    return {name: convert("torch-cpu", array) for name, array in arrays.items()}


def run_ranks(size, backend, device, folder):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join([str(HERE.parents[1]), *sys.path])
    command = [sys.executable, HERE / "ring_worker.py"]
    ranks = [
        subprocess.Popen([*command, str(rank), str(size), backend, device, folder], env=environment)
        for rank in range(size)
    ]
    try:
        assert [rank.wait(timeout=150) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(size)]


@pytest.mark.parametrize(
    ("size", "backend", "device"),
    [
        (2, "gloo", "cpu"),
        (4, "gloo", "cpu"),
        *(pytest.param(*ring, "gpu", marks=pytest.mark.gpu) for ring in ((2, "gloo"), (1, "nccl"), (2, "nccl"))),
    ],
)
def test_ranks_together_compute_what_one_process_does(size, backend, device, tmp_path):
    device = torch_device(device)
    if backend == "nccl" and size > torch.cuda.device_count():
        pytest.skip("NCCL needs a GPU for each rank")
    chosen = CASES if device == "cpu" else ON_THE_GPU
    cases = {name: (tensors_of(dtype, options), options) for name, (dtype, options) in chosen.items()}
    torch.save(cases, tmp_path / "cases.pt")
    ranks = run_ranks(size, backend, device, tmp_path)

    for name, (tensors, options) in (cases | ({"subgroup": cases["causal"]} if size == 4 else {})).items():
        print(name)
        assert_accurate(ranks[-1][name], *tensors.values(), **{k: v for k, v in options.items() if k != "zigzag"})
        torch.testing.assert_close(ranks[0][name], ranks[-1][name], atol=0, rtol=0)
    causes = ["same head size", "must be even", "of one length", "must have batch", "multiple of", "no gradient"]
    assert all(cause in message for cause, message in zip(causes, ranks[0]["refusals"], strict=True))
    assert ranks[0]["positions"] == [*range(8 // size), *range(16 - 8 // size, 16)]
    if backend == "nccl":
        assert (ranks[0]["received"] == size - 1).all()


def plan(rank, size, window):
    return distributed._Plan(distributed._Ring(None, rank, size, True), -3, window, True, {"alibi_slopes": None})


def test_causal_work_is_the_same_on_every_rank_at_every_step():
    rows = range(10)
    for rank in range(4):
        for source in set(range(4)) - {rank}:
            (block,) = plan(rank, 4, (None, 0)).blocks(source, len(rows))
            assert len(rows[block.queries]) * len(rows[block.keys]) == 50


def test_chunks_outside_the_window_are_skipped():
    assert [len(list(plan(0, 4, (5, 0)).blocks(source, 10))) for source in range(4)] == [2, 1, 0, 0]


def test_each_shard_is_worked_on_while_the_next_one_travels(monkeypatch):
    events = []

    class Transfer:
        def __init__(self, ring, tensors, tag):
            events.append("send")

        def wait(self):
            events.append("wait")

    monkeypatch.setattr(distributed, "_Transfer", Transfer)
    for source, _ in distributed._Ring(None, 1, 3, True).circulate():
        events.append(source)
    assert events == ["send", 1, "wait", "send", 0, "wait", 2]
