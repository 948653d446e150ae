"""The judges are judged: the reference by other means, and the accuracy rule by planted faults."""

import dataclasses

import numpy as np
import pytest
from support.accuracy import Truth, results
from support.backends import CPU
from support.cases import Case
from support.variants import ALL_DENSE, ALL_PACKED, CAUSAL, DOUBLE, FULL, SINGLE

from cuflash import reference


def test_the_reference_agrees_with_torch():
    torch = pytest.importorskip("torch")
    arrays = [x.swapaxes(1, 2) for x in DOUBLE.inputs(9, 13, batch=(2,), heads=(6, 2))]
    bias = np.random.default_rng(0).standard_normal((1, 6, 9, 13))
    found = results(reference.attention, reference.attention_backward, *arrays, layout="bhsd", causal=True, bias=bias)

    q, k, v, dout, bias = (torch.tensor(x, requires_grad=True) for x in (*arrays, bias))
    masked = bias.masked_fill(~torch.ones(9, 13, dtype=torch.bool).tril(4), -torch.inf)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, masked, enable_gqa=True)
    out.backward(dout)
    for name, expected in {"out": out, "dq": q.grad, "dk": k.grad, "dv": v.grad, "dbias": bias.grad}.items():
        np.testing.assert_allclose(found[name], expected.detach().numpy(), atol=1e-12, err_msg=name)


@pytest.mark.parametrize("variant", [ALL_DENSE, ALL_PACKED])
@pytest.mark.parametrize("seed", range(4))
def test_the_reference_gradients_are_its_derivatives(variant, seed):
    variant = dataclasses.replace(variant, dtype="float64", bias_dtype="float64")
    q, k, v, dout, dlse, options = Case(variant, 40, 50, kv_heads=2, sinks=True, dlse=True, seed=seed).build()
    options |= {"q": q, "k": k, "v": v, "sinks": options["sinks"].astype(np.float64), "scale": 0.2}
    found = results(reference.attention, reference.attention_backward, dout=dout, dlse=dlse, **options)

    def loss(**changed):
        out, lse = reference.attention(**options | changed, return_lse=True)
        return np.nansum(out * dout) + np.nansum(lse * dlse)

    for name in {"q", "k", "v", "bias", "sinks"} & options.keys():
        step = 1e-6 * np.random.default_rng(seed).standard_normal(options[name].shape)
        difference = (loss(**{name: options[name] + step}) - loss(**{name: options[name] - step})) / 2
        assert difference == pytest.approx((found[f"d{name}"] * step).sum(), rel=1e-5, abs=1e-12), name


@pytest.mark.parametrize(("function", "count"), [(reference.attention, 3), (reference.attention_backward, 6)])
def test_the_reference_refuses_misspellings(function, count):
    arrays = [np.ones((1, 2, 2, 2))] * count
    with pytest.raises(TypeError, match=rf"^{function.__name__}\(\) got an unexpected keyword argument 'casual'"):
        function(*arrays, casual=True)
    with pytest.raises(ValueError, match="layout must be one of 'bshd', 'bhsd', got 'BSHD'"):
        function(*arrays, layout="BSHD")


@pytest.mark.parametrize("variant", [CAUSAL, FULL, SINGLE, DOUBLE])
@pytest.mark.parametrize("fault", ["a tenth too large", "a row lost", "a nan"])
def test_the_accuracy_rule_catches(variant, fault):
    *arrays, options = Case(variant, 150, 200, sinks=True, dlse=True).build()
    truth, found = Truth(*arrays, **options), CPU.results(*arrays, **options)
    truth.check(found)
    for name, result in found.items():
        if fault == "a tenth too large":
            result *= result.dtype.type(1.1)
        else:
            result[(-1,) * max(result.ndim - 1, 1)] = np.nan if fault == "a nan" else 0
        with pytest.raises(AssertionError, match=name):
            truth.check({name: result})
