"""torch: autograd, autocast, checkpointing and the random generator."""

import functools
import subprocess
import sys

import numpy as np
import pytest
from support.frameworks import DEVICES, assert_accurate, assert_identical, convert, inputs, normal

import cuflash

torch = pytest.importorskip("torch")
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from cuflash._arrays import _torch, _torch_autograd, _torch_memory, _torch_ops

on_each_device = pytest.mark.parametrize("device", DEVICES)


def leaves(device, arrays):
    return [convert(f"torch-{device}", array).requires_grad_() for array in arrays]


def small(count=3):
    return leaves("cpu", normal(*[(1, 5, 2, 4)] * count, dtype=np.float64))


@pytest.fixture
def settings_seen(monkeypatch):
    seen, run = [], _torch_memory.run
    for module in (_torch, _torch_autograd):
        monkeypatch.setattr(module, "run", lambda *arguments: seen.append(arguments[-1]) or run(*arguments))
    return seen


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "softcap": 2.0, "alibi_slopes": [0.5, 0.25], "dropout": 0.3, "seed": 1},
        {"window": (2, 1), "q_offset": [0, 1], "kv_lens": torch.tensor([4, 2]), "scale": -0.7},
    ],
    ids=lambda options: "+".join(options),
)
def test_gradcheck(options):
    def function(q, k, v, bias, sinks):
        return cuflash.attention(q, k, v, bias=bias, sinks=sinks, return_lse=True, **options)

    arrays = normal((2, 3, 2, 2), (2, 4, 1, 2), (2, 4, 1, 3), (1, 2, 3, 4), (2,), dtype=np.float64)
    assert torch.autograd.gradcheck(function, leaves("cpu", arrays))


def test_gradcheck_of_packed_input():
    def function(q, k, v):
        return cuflash.attention(q, k, v, cu_seqlens_q=[0, 2, 5], causal=True)

    assert torch.autograd.gradcheck(function, leaves("cpu", normal(*[(6, 1, 2)] * 3, dtype=np.float64)))


@on_each_device
def test_autograd_reaches_every_input_through_out_and_lse(device):
    q, k, v, dout = leaves(device, inputs())
    bias, sinks, dlse = arrays = normal((1, 4, 150, 150), (4,), (2, 4, 150), dtype=np.float32, seed=1)
    options = {"kv_lens": [150, 70], "dropout": 0.25, "seed": 7}
    *learned, dlse = leaves(device, arrays)
    out, lse = cuflash.attention(q, k, v, bias=learned[0], sinks=learned[1], return_lse=True, **options)
    gradients = torch.autograd.grad((out, lse), (q, k, v, *learned), (dout, dlse))
    found = dict(zip(("dq", "dk", "dv", "dbias", "dsinks"), gradients, strict=True), out=out, lse=lse)
    assert_accurate(found, q, k, v, dout, dlse, bias=bias, sinks=sinks, **options)


@on_each_device
def test_the_gradient_of_a_sum_whose_strides_are_all_zero(device):
    q, k, v, _ = leaves(device, inputs())
    cuflash.attention(q, k, v, causal=True).sum().backward()
    assert_accurate({"dq": q.grad, "dk": k.grad, "dv": v.grad}, q, k, v, torch.ones_like(q), causal=True)


@on_each_device
def test_autograd_keeps_the_gradients_without_copying_them(device):
    q, k, v, dout = (x.detach().transpose(1, 2).requires_grad_() for x in leaves(device, inputs()))
    addresses = []
    q.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    cuflash.attention(q, k, v, causal=True, layout="bhsd").backward(dout)
    assert addresses == [q.grad.data_ptr()]
    assert_accurate({"dq": q.grad, "dk": k.grad, "dv": v.grad}, q, k, v, dout, causal=True, layout="bhsd")


@on_each_device
def test_autocast_gives_mixed_inputs_one_dtype(device):
    q, k, v, dout = leaves(device, inputs())
    wide_q, wide_k = (x.detach().float().requires_grad_() for x in (q, k))
    with torch.autocast(q.device.type, dtype=torch.bfloat16):
        out = cuflash.attention(wide_q, wide_k, v, causal=True)
    out.backward(dout)
    assert (out.dtype, wide_q.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_accurate({"out": out, "dq": wide_q.grad.bfloat16(), "dv": v.grad}, q, k, v, dout, causal=True)


@on_each_device
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_redraws_the_same_seed(device, reentrant):
    from torch.utils.checkpoint import checkpoint

    def layer(q, k, v):
        return cuflash.attention(q, k, v, causal=True, dropout=0.5, deterministic=True)

    def step(function):
        q, k, v, dout = leaves(device, inputs())
        torch.manual_seed(0)
        out = function(q, k, v)
        out.backward(dout)
        return out, q.grad, k.grad, v.grad

    for plain, again in zip(step(layer), step(lambda *x: checkpoint(layer, *x, use_reentrant=reentrant)), strict=True):
        assert_identical(plain, again)


@on_each_device
def test_an_omitted_seed_follows_torchs_generator(device):
    q, k, v, _ = leaves(device, inputs())
    torch.manual_seed(1)
    first, second = (cuflash.attention(q, k, v, causal=True, dropout=0.5) for _ in range(2))
    torch.manual_seed(1)
    assert_identical(cuflash.attention(q, k, v, causal=True, dropout=0.5), first)
    assert not torch.equal(first, second)


def test_deterministic_mode_reaches_the_backward_pass(settings_seen):
    cuflash.attention(*small()).sum().backward()
    assert not settings_seen[-1].deterministic
    torch.use_deterministic_algorithms(True)
    try:
        cuflash.attention(*small()).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert settings_seen[-1].deterministic


def test_only_what_is_needed_is_computed(settings_seen):
    cuflash.attention(*small(), bias=torch.zeros(5, 5)).sum().backward()
    assert not settings_seen[-1].bias_grad
    with torch.no_grad():
        cuflash.attention(*small())
    assert not settings_seen[-1].return_lse


def test_a_second_derivative_is_an_error_even_inside_a_larger_loss():
    q, k, v = small()
    (dq,) = torch.autograd.grad(cuflash.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (dq.square().sum() + q.sum()).backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_forward_mode_derivative_is_an_error():
    q, k, v = (x.detach() for x in small())
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
        cuflash.attention(torch.autograd.forward_ad.make_dual(q, v), k, v)


@pytest.mark.filterwarnings("ignore")
def test_tracing_is_an_error_rather_than_a_constant():
    with pytest.raises(NotImplementedError, match="cannot record"):
        torch.jit.trace(lambda q: cuflash.attention(q, q, q), small()[0].detach())


def test_slopes_that_want_a_gradient_are_refused():
    with pytest.raises(ValueError, match="alibi_slopes gets no gradient"):
        cuflash.attention(*small(), alibi_slopes=torch.ones(2, requires_grad=True))


def test_out_is_refused_while_gradients_are_recorded_and_is_a_visible_change_otherwise():
    q, k, v, weight = small(4)
    out = torch.ones_like(q)
    loss = (weight * out).sum()
    with pytest.raises(ValueError, match="while torch records gradients"):
        cuflash.attention(q, k, v, out=out)
    with torch.no_grad():
        cuflash.attention(q, k, v, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_list_may_change_between_the_passes():
    q, k, v = small()
    lengths = [2]
    out = cuflash.attention(q, k, v, kv_lens=lengths)
    lengths[0] = 5
    out.sum().backward()
    assert v.grad[:, :2].all() and not v.grad[:, 2:].any()


def test_calls_that_differ_in_one_attribute_do_not_share_a_preparation():
    (wide,) = (x.detach() for x in leaves("cpu", normal((1, 5, 2, 8), dtype=np.float32)))
    q, k = wide[..., 4:], wide[..., :4]
    for v in (k, wide[..., 1:5], wide[..., ::2], k.contiguous(), wide):
        for causal in (False, True, False):
            assert_accurate({"out": cuflash.attention(q, k, v, causal=causal)}, q, k, v, causal=causal)
    with pytest.raises(TypeError, match="one dtype"):
        cuflash.attention(q, k, wide.double())
    with pytest.raises(ValueError, match="got meta"):
        cuflash.attention(q, k, wide.to("meta"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "change",
    [lambda x: torch.nested.nested_tensor(list(x)), lambda x: x.to_sparse_csr(), lambda x: x._neg_view()],
    ids=["nested", "sparse", "negated"],
)
def test_a_remembered_call_does_not_take_an_unusual_tensor_for_a_plain_one(change):
    q, k, v = (x.detach() for x in small())
    cuflash.attention(q, k, v)
    with pytest.raises((TypeError, ValueError), match=r"must be dense|resolve_neg"):
        cuflash.attention(q, k, change(v))


def test_inference_mode():
    with torch.inference_mode():
        q, k, v, out = (x.detach().clone() for x in small(4))
        assert_accurate({"out": cuflash.attention(q, k, v, out=out)}, q, k, v)


class Wrapper(torch.Tensor):
    """Has no memory, and knows no operator."""

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        return NotImplemented


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: x.to("meta"), ValueError, "must be on the CPU or a CUDA device, got meta"),
        (lambda x: torch.Tensor._make_wrapper_subclass(Wrapper, x.shape), TypeError, "failed for .*cuflash.attention"),
        (lambda x: x.to_sparse(), TypeError, "must be dense"),
        (lambda x: torch.complex(x, x).conj().imag, ValueError, "resolve_neg"),
        (lambda x: x.to(torch.float8_e4m3fn), TypeError, "got float8_e4m3fn"),
    ],
)
def test_unusual_tensors_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        cuflash.attention(*(change(x.detach()) for x in small()))


def with_lse(q, k, v):
    return cuflash.attention(q, k, v, return_lse=True, kv_lens=[4], dropout=0.25, seed=2**63 + 1)


def merged(q, k, v):
    return cuflash.merge([q, k], [v[..., 0].mT, v[..., 1].mT])


def wrapped(tensor):
    return AsyncCollectiveTensor(tensor.detach())


def wrapped_view(tensor):
    """A view into a collective's result, as when q, k and v are exchanged together. Its offset is not 0."""
    return AsyncCollectiveTensor(torch.stack([torch.zeros_like(tensor), tensor.detach()]))[1]


@pytest.mark.parametrize("function", [with_lse, merged])
@pytest.mark.parametrize("operators", [False, True], ids=["eager", "operators"])
@pytest.mark.parametrize(
    ("change", "factor"),
    [
        (lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype), 0),
        (lambda x: torch._efficientzerotensor((2, *x.shape), dtype=x.dtype)[1], 0),
        (torch.Tensor.to_sparse, 1),
        (wrapped, 1),
        (wrapped_view, 1),
    ],
    ids=["zero", "view of zero", "sparse", "wrapped", "view of wrapped"],
)
def test_gradients_without_memory_of_their_own(function, operators, change, factor, monkeypatch):
    monkeypatch.setattr(_torch, "_dispatch_modes", lambda: operators)
    arrays = small()
    results = function(*arrays)
    gradients = functools.partial(torch.autograd.grad, results, arrays, retain_graph=True)
    dout, dlse = (result.detach().cos() for result in results)
    torch.testing.assert_close(gradients((change(dout), dlse)), gradients((factor * dout, dlse)))
    torch.testing.assert_close(gradients((dout, change(dlse))), gradients((dout, factor * dlse)))


def test_layers_that_send_back_such_gradients():
    arrays = leaves("cpu", normal(*[(5, 4)] * 3, dtype=np.float64))
    assert not torch.autograd.grad(cuflash.attention(*arrays).sgn().sum(), arrays)[0].any()
    embed = functools.partial(torch.nn.functional.embedding, torch.tensor([1, 3, 1]))
    losses = (embed(cuflash.attention(*arrays), sparse=sparse).sum() for sparse in (True, False))
    torch.testing.assert_close(*(torch.autograd.grad(loss, arrays) for loss in losses))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks", "kv_lens"])
def test_any_argument_may_be_a_wrapper(name, training):
    bias, sinks = leaves("cpu", normal((5, 5), (2,), dtype=np.float64))
    plain = dict(zip("qkv", small(), strict=True), bias=bias, sinks=sinks, kv_lens=torch.tensor([4]))

    def step(arrays):
        with torch.set_grad_enabled(training):
            out = cuflash.attention(**arrays, q_offset=1, causal=True)
        return out, training and torch.autograd.grad(out.sin().sum(), [x for x in arrays.values() if x.requires_grad])

    expected = step(plain)
    torch.testing.assert_close(step(plain | {name: wrapped(plain[name]).requires_grad_(name != "kv_lens")}), expected)


@pytest.mark.parametrize("wrap", [wrapped, wrapped_view])
def test_every_function_takes_wrappers(wrap):
    def function(change):
        q, k, v, k_cache, v_cache, out = (change(x.detach()) for x in small(6))
        cuflash.append(k_cache, v_cache, k[:, :2], v[:, :2], 1)
        _, lse = cuflash.attention(q, k, v, return_lse=True, out=out)
        dq, dk, dv = cuflash.attention_backward(q, q, k, v, out, lse)
        return k_cache, out, dq, dk, dv, cuflash.decode(q[:, :1], k_cache, v_cache, 3), merged(q, k, v)

    torch.testing.assert_close(function(wrap), function(torch.clone), atol=0, rtol=0)


def test_the_kernels_never_get_a_wrappers_offset_as_an_address():
    """On the CPU the address goes unused, so a result cannot show this."""
    with pytest.raises(TypeError, match="memory of their own"):
        _torch_memory.ADAPTER.locate(wrapped_view(torch.ones(8)))


def test_parameters_are_spared_the_operators(monkeypatch):
    monkeypatch.delattr(_torch_ops, "call")
    q, k, v = (torch.nn.Parameter(x.detach()[:, 1:]) for x in small())
    cuflash.attention(q, k, v).sum().backward()
    assert_accurate({"dq": q.grad}, q, k, v, torch.ones_like(q))


def test_a_dtensor_is_refused():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        q, k, v = small()
        sharded = DTensor.from_local(torch.stack([q, k]), init_device_mesh("cpu", (2,)), [Shard(2)])[1]
        for arrays in ([sharded] * 3, [sharded.detach()] * 3, [q, sharded, wrapped(v)]):
            with pytest.raises(TypeError, match="distributed"):
                cuflash.attention(*arrays)
    finally:
        torch.distributed.destroy_process_group()


def test_a_torch_that_is_too_old_is_named():
    code = """
import cuflash, torch
torch.Tag = object
cuflash.attention(*torch.ones(3, 2, 4))
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "ImportError: cuflash needs torch 2.8 or newer" in ended.stderr
