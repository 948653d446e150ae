"""On a GPU, a call uses its framework's stream and allocator, copies nothing, and can be captured in a graph."""

import contextlib

import numpy as np
import pytest
from support.cache_cases import CacheCase
from support.cache_truth import assert_decoded
from support.frameworks import assert_accurate, assert_identical, convert, inputs, to_numpy, torch_device
from support.variants import PAGED

import cuflash

pytestmark = pytest.mark.gpu
CYCLES = 100_000_000


class Torch:
    kind = "torch-gpu"

    def __init__(self):
        torch_device("gpu")
        self.torch = pytest.importorskip("torch")
        self.new_stream, self.use = self.torch.cuda.Stream, self.torch.cuda.stream
        self.synchronize = self.torch.cuda.synchronize

    def stall(self):
        self.torch.cuda._sleep(CYCLES)

    def copy(self, target, source):
        target.copy_(source)

    def zeros(self, shape):
        return self.torch.zeros(shape, dtype=self.torch.bfloat16, device="cuda")

    def capture(self, function):
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            result = function()
        return graph.replay, result

    def bytes_allocated_by(self, function):
        self.torch.cuda.reset_peak_memory_stats()
        before = self.torch.cuda.memory_allocated()
        function()
        return self.torch.cuda.max_memory_allocated() - before


class CuPy:
    kind = "cupy"

    def __init__(self):
        self.cupy = pytest.importorskip("cupy")
        self.synchronize = self.cupy.cuda.runtime.deviceSynchronize
        spin = f"long long start = clock64(); while (clock64() - start < {CYCLES}) {{}}"
        self.spin = self.cupy.RawKernel(f'extern "C" __global__ void spin() {{ {spin} }}', "spin")
        self.spin.compile()

    def new_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def use(self, stream):
        return stream

    def stall(self):
        self.spin((1,), (1,), ())

    def copy(self, target, source):
        target.data.copy_from_device_async(source.data, source.nbytes, self.cupy.cuda.get_current_stream())

    def zeros(self, shape):
        return self.cupy.zeros(shape, "bfloat16")

    def capture(self, function):
        self.synchronize()
        with self.new_stream() as stream:
            stream.begin_capture()
            try:
                result = function()
            finally:
                graph = stream.end_capture()
        return graph.launch, result

    def bytes_allocated_by(self, function):
        pool = self.cupy.cuda.MemoryPool()
        with self.cupy.cuda.using_allocator(pool.malloc):
            function()
        return pool.total_bytes()


@pytest.fixture(params=[Torch, CuPy], ids=["torch", "cupy"])
def gpu(request):
    return request.param()


def on(gpu, arrays):
    return [convert(gpu.kind, array) for array in arrays]


def step(q, k, v, dout, **options):
    out, lse = cuflash.attention(q, k, v, causal=True, return_lse=True, **options)
    dq, dk, dv = cuflash.attention_backward(dout, q, k, v, out, lse, causal=True, **options)
    return {"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}


@pytest.mark.parametrize("side", [False, True], ids=["default", "side"])
def test_a_call_is_ordered_after_slow_work_on_its_stream(gpu, side):
    q, k, v, dout = on(gpu, inputs())
    late = gpu.zeros(q.shape)
    with gpu.use(gpu.new_stream()) if side else contextlib.nullcontext():
        gpu.synchronize()
        step(late, k, v, dout)  # Neither compiling nor growing the pool may hide a race.
        gpu.stall()
        gpu.copy(late, q)
        found = step(late, k, v, dout)
    gpu.synchronize()
    assert_accurate(found, q, k, v, dout, causal=True)


def test_two_streams_at_once_share_no_scratch(gpu):
    problems, streams = [on(gpu, inputs(seed=seed)) for seed in range(2)], [gpu.new_stream() for _ in range(2)]
    step(*problems[0])
    gpu.synchronize()
    found = []
    for arrays, stream in zip(problems, streams, strict=True):
        with gpu.use(stream):
            gpu.stall()
            found.append([step(*arrays) for _ in range(10)])
    gpu.synchronize()
    for arrays, repeats in zip(problems, found, strict=True):
        for results in repeats[::3]:
            assert_accurate(results, *arrays, causal=True)


def test_a_replayed_graph_reads_new_inputs_lengths_and_seed(gpu):
    arrays, small = on(gpu, inputs()), on(gpu, [np.array([150, 150]), np.array([0])])
    step(*arrays, kv_lens=small[0], dropout=0.5, seed=small[1])
    replay, found = gpu.capture(lambda: step(*arrays, kv_lens=small[0], dropout=0.5, seed=small[1]))
    for seed in (1, 2):
        fresh = on(gpu, [*inputs(seed=seed), np.array([40 * seed, 150]), np.array([seed])])
        for target, source in zip((*arrays, *small), fresh, strict=True):
            gpu.copy(target, source)
        replay()
        gpu.synchronize()
        assert_accurate(found, *arrays, causal=True, kv_lens=[40 * seed, 150], dropout=0.5, seed=seed)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_host_lengths_are_refused_during_capture_and_a_single_offset_is_not(gpu):
    q, k, v, _ = on(gpu, inputs())
    expected = cuflash.attention(q, k, v, causal=True, q_offset=3)
    cuflash.attention(q, k, v, kv_lens=[1, 2])

    def record():
        with pytest.raises(ValueError, match="kv_lens is on the host"):
            cuflash.attention(q, k, v, kv_lens=[1, 2])
        return cuflash.attention(q, k, v, causal=True, q_offset=3)

    replay, out = gpu.capture(record)
    replay()
    gpu.synchronize()
    assert_identical(out, expected)


def test_each_replay_of_a_training_step_draws_a_mask_that_its_backward_pass_shares():
    gpu = Torch()
    q, k, v, dout = on(gpu, inputs(length=64))
    # With v the identity, out is the kept weights themselves; with dout the identity, dv is their transpose.
    identity = gpu.torch.eye(64, dtype=q.dtype, device=q.device)[:, None].repeat(2, 1, 2, 1)
    q, v, dout = q[:, :, :2], identity.clone(), identity

    def train():
        leaf = v.detach().requires_grad_()
        out = cuflash.attention(q, k, leaf, causal=True, dropout=0.5)
        return out.detach(), *gpu.torch.autograd.grad(out, leaf, dout)

    train()
    replay, (out, dv) = gpu.capture(train)
    masks = []
    for _ in range(2):
        replay()
        masks.append(to_numpy(out != 0))
        np.testing.assert_array_equal(masks[-1], to_numpy(dv != 0).transpose(0, 3, 2, 1))
    assert (masks[0] != masks[1]).mean() > 0.2, "the replay has reused its mask"


def test_64k_tokens_of_a_fused_qkv_need_no_memory_beyond_out_and_lse(gpu):
    fused = gpu.zeros((1, 65536, 3, 4, 64))
    q, k, v = (fused[:, :, part].swapaxes(1, 2) for part in range(3))
    used = gpu.bytes_allocated_by(lambda: cuflash.attention(q, k, v, causal=True, layout="bhsd", return_lse=True))
    needed = 65536 * 4 * (64 * 2 + 4)
    assert needed <= used <= needed + 2**20, f"{used} bytes were allocated for results of {needed}"


def test_one_graph_of_append_and_decode_stays_right_as_the_lengths_grow(gpu):
    q, k, v, _ = PAGED.inputs(3000, 3000, batch=(2,), heads=(4, 1))
    table = np.random.default_rng(0).permutation(400).reshape(2, 200).astype(np.int32)
    *caches, table = on(gpu, [*np.full((2, 400, 16, 1, 64), np.nan, np.float16), table])

    def token(slots):
        return on(gpu, [*(x[[0, 1], slots][:, None] for x in (q, k, v)), np.array(slots), np.array(slots) + 1])

    held = new_q, new_k, new_v, start, lengths = token([0, 0])

    def generate():
        cuflash.append(*caches, new_k, new_v, start, block_table=table)
        return cuflash.decode(new_q, *caches, lengths, block_table=table, return_lse=True)

    generate()
    replay, found = gpu.capture(generate)
    done = [0, 0]
    for slots in ([0, 0], [1, 1], [15, 2], [16, 3], [17, 700], [2998, 701], [2999, 2000]):
        # The tokens in between arrive outside the graph, as a prompt would.
        spans = list(map(slice, done, slots))
        between = on(gpu, [np.concatenate([x[0, spans[0]], x[1, spans[1]]]) for x in (k, v)])
        cuflash.append(*caches, *between, done, block_table=table, cu_seqlens=np.cumsum([0, *np.subtract(slots, done)]))
        for target, source in zip(held, token(slots), strict=True):
            gpu.copy(target, source)
        gpu.synchronize()
        replay()
        gpu.synchronize()
        done = [slot + 1 for slot in slots]
        assert_decoded(*map(to_numpy, found), to_numpy(new_q), k, v, done)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_host_tables_are_refused_during_capture(gpu):
    *arrays, options = CacheCase(PAGED, (1, 1), (40, 9)).decode()
    q, k_cache, v_cache, lengths = on(gpu, arrays)
    new, table = q[:, :, :2], options["block_table"]
    (device_table,) = on(gpu, [table])
    calls = {
        "block_table": lambda: cuflash.decode(q, k_cache, v_cache, lengths, block_table=table),
        "cache_lens": lambda: cuflash.decode(q, k_cache, v_cache, 9, block_table=device_table),
        "start": lambda: cuflash.append(k_cache, v_cache, new, new, 3, block_table=device_table),
    }

    def record():
        for name, call in calls.items():
            with pytest.raises(ValueError, match=f"{name} is on the host"):
                call()

    for call in calls.values():
        call()
    gpu.capture(record)
