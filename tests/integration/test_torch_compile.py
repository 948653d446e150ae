"""torch.compile, export, the registered operators and selective checkpointing."""

import functools
import subprocess
import sys

import numpy as np
import pytest
from support.cache_cases import CacheCase
from support.frameworks import DEVICES, assert_accurate, assert_identical, convert, inputs, normal, torch_device
from support.variants import ALL_PAGED, FP8_CACHE, PAGED

import cuflash

torch = pytest.importorskip("torch")
from torch._inductor import config as inductor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

on_each_device = pytest.mark.parametrize("device", DEVICES)
whole = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with inductor.patch(compile_threads=1):
        yield


def leaves(*shapes):
    return [torch.tensor(x, requires_grad=True) for x in normal(*shapes, dtype=np.float64)]


def on(device, arrays, options=None):
    kind = f"torch-{device}"
    return convert(kind, tuple(arrays)), {name: convert(kind, value) for name, value in (options or {}).items()}


def with_gradients(function, arrays):
    results = function(*arrays)
    return results, torch.autograd.grad(sum(result.sin().sum() for result in results), arrays)


def generate(k_cache, v_cache, q, k, v, start, **options):
    cuflash.append(k_cache, v_cache, k, v, start, **options)
    out, lse = cuflash.decode(q, k_cache, v_cache, start + k.shape[1], return_lse=True, **options)
    return cuflash.merge([out, out], [lse, lse])[0]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "softcap": 2.0, "alibi_slopes": [0.5, 0.25], "dropout": 0.3, "seed": 2**63 + 1},
        {"window": (2, 2**70), "q_offset": -1, "kv_lens": np.array([4, 2]), "key_range": (1, None), "scale": -0.7},
    ],
    ids=lambda options: "+".join(options),
)
def test_options_and_gradients_are_the_eager_ones(options, dynamic):
    def function(q, k, v, bias, sinks):
        return cuflash.attention(q, k, v, bias=bias, sinks=sinks, return_lse=True, **options)

    arrays = leaves((2, 3, 2, 2), (2, 4, 1, 2), (2, 4, 1, 3), (1, 2, 3, 4), (2,))
    torch.testing.assert_close(*(with_gradients(f, arrays) for f in (whole(function, dynamic=dynamic), function)))


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_size_and_offset():
    def function(q, k, v, offset):
        options = {"causal": True, "layout": "bhsd", "return_lse": True, "scale": q.shape[-1] ** -0.5}
        parts = [cuflash.attention(q.transpose(1, 2), k, v, q_offset=at, **options) for at in (offset, 1)]
        return cuflash.merge(*zip(*parts, strict=True), layout="bhsd")

    compiled = whole(function, dynamic=True)
    for batch, queries, keys, offset in ((3, 5, 7, 9), (5, 11, 6, 2), (2, 4, 30, 12)):
        arrays = leaves((batch, queries, 4, 8), (batch, 2, keys, 8), (batch, 2, keys, 8))
        found, expected = (with_gradients(functools.partial(f, offset=offset), arrays) for f in (compiled, function))
        torch.testing.assert_close(found, expected)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_step_of_generation():
    q, k, v = (x.detach() for x in leaves(*[(3, 9, 2, 8)] * 3))
    interleaved = torch.zeros(3, 2, 16, 2, 8, dtype=q.dtype)
    step = whole(lambda both, *others: generate(both[:, 0], both[:, 1], *others), dynamic=True)
    outs = [step(interleaved, *(x[:, i : i + 1].clone() for x in (q, k, v)), i) for i in range(9)]
    torch.testing.assert_close(torch.cat(outs, 1), cuflash.attention(q, k, v, causal=True))


def test_packed_input_out_and_the_explicit_backward_pass():
    def function(q, k, v, out):
        _, lse = cuflash.attention(q, k, v, cu_seqlens_q=[0, 2, 5], return_lse=True, out=out)
        dq, dk, dv = cuflash.attention_backward(q, q, k, v, out, lse, cu_seqlens_q=[0, 2, 5])
        return dq, dk, dv

    q, k, v, first, second = (x.detach() for x in leaves(*[(6, 2, 4)] * 5))
    torch.testing.assert_close((whole(function)(q, k, v, first), first), (function(q, k, v, second), second))


def test_autocast_and_a_drawn_seed():
    def function(attend, q, k, v):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16):
            return attend(q.float(), k.float(), v.bfloat16(), dropout=0.5)

    arrays = leaves(*[(1, 9, 2, 4)] * 3)
    assert_identical(function(whole(cuflash.attention), *arrays), function(cuflash.attention, *arrays))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda q: cuflash.attention(q, q[..., :2], q), "same head size"),
        (lambda q: cuflash.attention(q, q, q, layout="hbsd"), "layout must be one of"),
        (lambda q: cuflash.attention(q, q, q, kv_lens=1.5), "kv_lens must have dtype int32 or int64"),
        (lambda q: cuflash.decode(q, q, q), "decode has no gradient"),
    ],
)
def test_bad_arguments_are_named(function, message):
    with pytest.raises(Exception, match=message):
        torch.compile(function, backend="aot_eager")(*leaves((1, 3, 2, 4)))


def test_the_first_call_of_a_process_may_be_a_compiled_one():
    code = """
import cuflash, torch
torch._dynamo.config.error_on_recompile = True
q = torch.ones(1, 2, 1, 4)
compiled = torch.compile(lambda q: cuflash.attention(q, q, q), fullgraph=True, backend="eager")
assert compiled(q).equal(cuflash.attention(q, q, q)) and compiled(q).equal(q)
k_cache, v_cache = torch.zeros(2, 1, 2, 1, 4)
append = torch.compile(lambda: cuflash.append(k_cache, v_cache, q, q, 0), fullgraph=True, backend="eager")
assert append()[0].equal(q) and append()[1].equal(q)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_export():
    class Layer(torch.nn.Module):
        def forward(self, q):
            return cuflash.attention(q, q, q, causal=True)

    short, long = (x.detach() for x in leaves((2, 5, 2, 4), (2, 9, 2, 4)))
    program = torch.export.export(Layer(), (short,), dynamic_shapes=[{1: torch.export.Dim("length")}])
    assert_identical(program.module()(long), Layer()(long))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_on_real_tensors_records_the_call_rather_than_its_result(pre_dispatch):
    first, second = (x.detach() for x in leaves(*[(2, 5, 2, 4)] * 2))
    graph = make_fx(lambda q: cuflash.attention(q, q, q), pre_dispatch=pre_dispatch)(first)
    assert_identical(graph(second), cuflash.attention(second, second, second))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compiled_forward", [False, True], ids=["eager forward", "compiled forward"])
def test_compiled_autograd(compiled_forward):
    def loss(q, k, v):
        out, lse = cuflash.attention(q, k, v, return_lse=True)
        return cuflash.merge([out, q], [lse, lse])[0].sin().sum()

    arrays = leaves(*[(1, 5, 2, 4)] * 3)
    expected = torch.autograd.grad(loss(*arrays), arrays)
    total = (whole(loss) if compiled_forward else loss)(*arrays)
    with torch._dynamo.compiled_autograd._enable(whole(fullgraph=compiled_forward)):
        total.backward()
    torch.testing.assert_close(tuple(x.grad for x in arrays), expected)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "cuflash":
            self.calls.setdefault(operator.name().removeprefix("cuflash::"), []).append((operator, arguments))
        return operator(*arguments, **keywords or {})


@on_each_device
@pytest.mark.parametrize("name", ["attention", "attention_backward", "merge", "decode", "append"])
def test_opcheck(device, name):
    (q, k, v, dout), _ = on(device, inputs(length=20))
    *arrays, options = CacheCase(PAGED, (2, 2), (70, 19)).append()
    with Recorder() as recorder:
        if name in ("decode", "append"):
            (k_cache, v_cache, k, v, start), options = on(device, arrays, options)
            generate(k_cache.nan_to_num(), v_cache.nan_to_num(), k, k, v, start, **options)
        else:
            q, k, v = (x.transpose(1, 2).requires_grad_() for x in (q, k, v))
            out, lse = cuflash.attention(q, k, v, causal=True, layout="bhsd", return_lse=True, deterministic=True)
            cuflash.merge([out, q], [lse, lse], layout="bhsd")[0].backward(dout.transpose(1, 2))
    operator, arguments = recorder.calls[name][0]
    fresh = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().clone().requires_grad_(name in ("attention", "merge")), arguments
    )
    torch.library.opcheck(operator, fresh)


@pytest.mark.parametrize(("saved", "forward_passes"), [(True, 1), (False, 2)])
def test_selective_checkpointing_decides_whether_attention_runs_again(saved, forward_passes):
    def policy(context, operator, *arguments, **keywords):
        return saved and operator.name() == "cuflash::attention"

    def layer(q, k, v):
        return cuflash.attention(q * 2, k, v, causal=True, kv_lens=[4], return_lse=True)

    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
    arrays = leaves(*[(1, 5, 2, 4)] * 3)
    with Recorder() as recorder:
        found = with_gradients(
            lambda *x: checkpoint.checkpoint(layer, *x, use_reentrant=False, context_fn=contexts), arrays
        )
    assert len(recorder.calls["attention"]) == forward_passes
    torch.testing.assert_close(found, with_gradients(layer, arrays))


@on_each_device
def test_training_under_inductor_with_cuda_graphs(device):
    compiled = torch.compile(functools.partial(cuflash.attention, causal=True), fullgraph=True, mode="reduce-overhead")
    skipped = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for seed in range(4):  # warm-up, recording and replays
        torch.compiler.cudagraph_mark_step_begin()
        (q, k, v, dout), _ = on(device, inputs(seed=seed))
        out = compiled(*(x.requires_grad_() for x in (q, k, v)))
        found = dict(zip(("dq", "dk", "dv"), torch.autograd.grad(out, (q, k, v), dout), strict=True), out=out)
        assert_accurate(found, q, k, v, dout, causal=True)
    assert device == "cpu" or torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skipped


@on_each_device
def test_generation_under_inductor_with_cuda_graphs(device):
    (q, k, v, _), _ = on(device, PAGED.inputs(5, 5, batch=(2,), heads=(4, 1)))
    table = torch.tensor([[3, 0], [1, 2]], device=torch_device(device))
    caches, eager_caches = ([k.new_zeros(4, 4, 1, 64) for _ in "kv"] for _ in range(2))
    for cache in caches:
        torch._dynamo.mark_static_address(cache)

    def step(k_cache, v_cache, q, k, v, start, length):
        cuflash.append(k_cache, v_cache, k, v, start, block_table=table)
        return cuflash.decode(q, k_cache, v_cache, length, block_table=table)

    compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    skipped = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for i in range(5):
        token = [x[:, i : i + 1].clone() for x in (q, k, v)] + [table.new_full((2,), n) for n in (i, i + 1)]
        assert_identical(compiled(*caches, *token), step(*eager_caches, *token))
    torch.testing.assert_close(caches, eager_caches, atol=0, rtol=0)
    assert device == "cpu" or torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skipped


def test_inductor_appends_to_views_whose_offset_depends_on_a_dynamic_size():
    def step(caches, k, v, start):
        cuflash.append(caches[1], caches[2], k, v, start)

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for batch in (4, 5):
        caches, rest = torch.randn(3, batch, 6, 2, 8), (*torch.randn(2, batch, 1, 2, 8), torch.full((batch,), 3))
        expected = caches.clone()
        step(expected, *rest)
        compiled(caches, *rest)
        assert torch.equal(caches, expected)


@pytest.mark.parametrize(
    ("backend", "dynamic"),
    [
        ("inductor", False),
        ("inductor", True),
        pytest.param("aot_eager", False, marks=pytest.mark.xfail(reason="it reuses the first input's offset")),
    ],
)
def test_append_to_a_slice_of_an_input_that_is_itself_a_view(backend, dynamic):
    def step(k_cache, v_cache, k, start):
        cuflash.append(k_cache[: len(k)], v_cache[: len(k)], k, k, start)

    compiled = torch.compile(step, fullgraph=True, backend=backend, dynamic=dynamic)
    found, expected = ([torch.zeros(3, 5, 6, 2, 8) for _ in "kv"] for _ in range(2))
    for layer in (1, 2, 0):
        rest = torch.randn(3, 1, 2, 8), torch.full((3,), 4)
        compiled(*(caches[layer] for caches in found), *rest)
        step(*(caches[layer] for caches in expected), *rest)
        torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["k_cache", "v_cache"])
@pytest.mark.parametrize(
    "trace",
    [
        functools.partial(torch.compile, backend="aot_eager"),
        functools.partial(torch.compile, backend="aot_eager", dynamic=True),
        make_fx,
    ],
    ids=["compile", "dynamic", "make_fx"],
)
def test_append_refuses_a_cache_with_a_fifth_axis_of_one(trace, name):
    def step(k_cache, v_cache, k):
        cuflash.append(k_cache, v_cache, k, k, 0)

    caches = {"k_cache": torch.zeros(3, 6, 2, 8), "v_cache": torch.zeros(3, 6, 2, 8)}
    caches[name] = torch.zeros(1, 3, 6, 2, 8)
    with pytest.raises(ValueError, match=f"{name} must have 4 axes"):
        trace(step)(*caches.values(), torch.ones(3, 1, 2, 8))
    assert not any(cache.any() for cache in caches.values())


def test_importing_the_stand_in_registers_the_operators_and_loads_no_compiler():
    code = "import sys, torch, cuflash.compat.torch; print(torch.ops.cuflash.decode, 'torch._dynamo' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "cuflash.decode False\n"


@pytest.mark.parametrize("variant", [ALL_PAGED, FP8_CACHE])
@pytest.mark.parametrize("on_host", [False, True], ids=["arrays", "lists"])
def test_the_options_of_the_cache(variant, on_host):
    case = CacheCase(variant, (2, 2), (70, 19), on_host=on_host)
    for function, (*arrays, options) in ((cuflash.append, case.append()), (cuflash.decode, case.decode())):
        (given, given_options), (again, _) = on("cpu", arrays, options), on("cpu", arrays)
        found, expected = whole(function)(*given, **given_options), function(*again, **given_options)
        torch.testing.assert_close((found, given), (expected, again), atol=0, rtol=0, equal_nan=True)
