"""What a call hands to the launch layer, and what it remembers, seen through a plan that only takes notes."""

from types import SimpleNamespace

import numpy as np
import pytest

import cuflash
from cuflash import _arrays, _call, _gpu
from cuflash._arrays._numpy import NumPyAdapter


class DeviceArray(np.ndarray):
    pass


class Recorder(NumPyAdapter):
    array_type = DeviceArray

    def __init__(self):
        self.problems, self.launches, self.allocated = [], [], []
        self.is_capturing, self.workspace_bytes = False, 0

    def on_gpu(self, array):
        return True

    def describe(self, name, signature):
        return super().describe(name, signature)[0], 0

    def allocator(self, spec, ordinal):
        return lambda: self.allocated.append(zeros(spec.shape, spec.dtype)) or self.allocated[-1]

    def device(self, ordinal):
        return SimpleNamespace(capturing=lambda stream: self.is_capturing)

    def stream(self, ordinal):
        return 77

    def plan(self, problem, device):
        def launch(values, workspace, stream):
            self.launches.append(dict(zip(problem.arrays, values, strict=True), workspace=workspace, stream=stream))

        self.problems.append(problem)
        return SimpleNamespace(workspace_bytes=self.workspace_bytes, launch=launch)


def zeros(shape, dtype=np.float16):
    return np.zeros(shape, dtype).view(DeviceArray)


Q = zeros((2, 5, 4, 8))


@pytest.fixture
def recorder(monkeypatch):
    recorder = Recorder()
    _arrays.register(DeviceArray, recorder)
    monkeypatch.setattr(_gpu, "plan", recorder.plan)
    return recorder


def test_views_are_launched_in_place_and_only_out_is_allocated(recorder):
    fused = zeros((2, 5, 3, 4, 8))
    q, k, v = (fused[:, :, part].swapaxes(1, 2) for part in range(3))
    out = cuflash.attention(q, k, v, layout="bhsd")
    addresses = {name: x.ctypes.data for name, x in {"q": q, "k": k, "v": v, "out": out}.items()}
    assert recorder.launches == [{**addresses, "workspace": 0, "stream": 77}]
    assert recorder.problems[0].arrays["k"][:2] == ((2, 5, 4, 8), (480, 96, 8, 1))
    assert len(recorder.allocated) == 1


def test_each_call_has_its_own_workspace(recorder):
    recorder.workspace_bytes = 48
    for _ in range(2):
        cuflash.attention(Q, Q, Q)
    assert [x["workspace"] for x in recorder.launches] == [x.ctypes.data for x in recorder.allocated if x.nbytes == 48]


def test_new_values_and_addresses_reuse_the_plan(recorder):
    for value in range(3):
        cuflash.attention(Q.copy(), Q, Q, kv_lens=[value, 5], q_offset=value, dropout=0.5, seed=-value)
        launch = recorder.launches[-1]
        assert [launch[name].tolist() for name in ("kv_lens", "q_offset", "seed")] == [[value, 5], [value], -value]
    assert len(recorder.problems) == 1


def test_a_new_alignment_stride_or_home_gets_its_own_plan(recorder):
    wide = zeros((2, 5, 4, 16))
    for k in (Q, wide[..., :8], wide[..., 1:9]):
        for lengths in ([0, 0], zeros(2, np.int64)):
            cuflash.attention(Q, k, Q, kv_lens=lengths)
    assert len({tuple(problem.arrays.values()) for problem in recorder.problems}) == 6


def test_the_memory_of_calls_is_bounded(recorder):
    limit = _call.prepare.cache_info().maxsize
    for scale in range(limit + 10):
        cuflash.attention(Q, Q, Q, scale=scale)
    assert _call.prepare.cache_info().currsize == limit


@pytest.mark.parametrize("options", [{"q_lens": 3}, {"q_offset": [0, 1]}, {"key_range": ([[1], [2]], None)}], ids=str)
def test_capture_refuses_host_data(recorder, options):
    cuflash.attention(Q, Q, Q, **options)
    recorder.is_capturing = True
    with pytest.raises(ValueError, match="would freeze its values"):
        cuflash.attention(Q, Q, Q, **options)
    cuflash.attention(Q, Q, Q, q_offset=0, key_range=(1, 4), alibi_slopes=[1, 2, 3, 4], q_lens=zeros(2, np.int32))
    assert len(recorder.launches) == 2


def test_device_values_are_read_only_on_request(recorder, monkeypatch):
    lengths = zeros(2, np.int32) + 6
    cuflash.attention(Q, Q, Q, kv_lens=lengths)
    monkeypatch.setenv("CUFLASH_CHECK", "1")
    with pytest.raises(ValueError, match="kv_lens must lie between 0 and k's length, 5; got 6"):
        cuflash.attention(Q, Q, Q, kv_lens=lengths)
    assert len(recorder.launches) == 1
