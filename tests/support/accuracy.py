"""The accuracy that cuflash promises, against float64 on the same inputs.

1. In 16 bits, the largest error is at most 2 times (gradients: 3 times) that of standard attention in the same dtype.
   The floor is 4 epsilons times the same sum taken over absolute values.
2. On normal random input, the norm of the error over the norm of the result is under `NORM_BOUNDS`.
3. What nothing visible contributes to is exactly zero.
"""

from functools import cached_property

import ml_dtypes
import numpy as np
from numpy.linalg import norm

from cuflash import reference

NORM_BOUNDS = {"bfloat16": 8e-3, "float16": 1e-3, "float32": 1e-5, "float64": 1e-12}
GRADIENTS = ("dq", "dk", "dv", "dbias", "dsinks")


def results(attend, differentiate, q, k, v, dout=None, dlse=None, **options):
    """By name: out, lse and, given `dout`, every gradient."""
    out, lse = attend(q, k, v, return_lse=True, **options)
    found = {"out": out, "lse": lse}
    if dout is not None:
        bias_grad = options.get("bias") is not None
        gradients = differentiate(dout, q, k, v, out, lse, dlse=dlse, bias_grad=bias_grad, **options)
        found |= {name: getattr(gradients, name) for name in GRADIENTS if getattr(gradients, name) is not None}
    return found


def check(backend, q, k, v, dout=None, dlse=None, *, normal=True, floor=True, truth=None, **options):
    """Hold the backend's results to the rule, and return them. The call's `truth` may be known already."""
    found, truth = backend.results(q, k, v, dout, dlse, **options), truth or Truth(q, k, v, dout, dlse, **options)
    assert found.keys() == truth.exact.keys()
    for name, like in {"out": q, "dq": q, "dk": k, "dv": v, "dbias": options.get("bias")}.items():
        assert name not in found or found[name].dtype == like.dtype, f"{name} is {found[name].dtype}"
    assert found["lse"].dtype == (np.float64 if q.dtype == np.float64 else np.float32)
    truth.check(found, normal=normal, floor=floor)
    return found


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert first[name].shape == second[name].shape, name
        assert first[name].tobytes() == second[name].tobytes(), f"{name} differs"


class Truth:
    """The exact results of one call, and how far from them a backend may be."""

    def __init__(self, q, k, v, dout=None, dlse=None, **options):
        self.exact = results(reference.attention, reference.attention_backward, q, k, v, dout, dlse, **options)
        self._dtype, self._ndim, self._layout = q.dtype, q.ndim, options.pop("layout", "bshd")
        q, k, v = (reference._heads_first(x, self._layout) for x in (q, k, v))
        self._kv_heads, self._terms = k.shape[-3], reference._terms(q, k, **options)
        dout = np.zeros(v.shape[-1]) if dout is None else reference._heads_first(dout, self._layout)
        dlse = 0.0 if dlse is None else np.asarray(dlse, np.float64)[..., None]
        q, dout, dlse = (np.where(self._terms.real_queries, x, 0) for x in (q, dout, dlse))
        self._inputs = q, *(reference._per_query_head(x, self._terms) for x in (k, v)), dout, dlse

    def check(self, found, *, normal=True, floor=True):
        """`normal`: the inputs are normal random numbers. `floor=False` holds to standard attention's error alone."""
        failures = []
        for name, result in found.items():
            assert result.shape == self.exact[name].shape, f"{name} has shape {result.shape}"
            failures += [f"{name}: {failure}" for failure in self._failures(name, result, normal, floor)]
        if failures:
            raise AssertionError("\n".join(failures))

    def _failures(self, name, result, normal, floor):
        dtype = max(self._dtype, result.dtype, key=lambda dtype: float(ml_dtypes.finfo(dtype).eps))
        limits, exact, result = ml_dtypes.finfo(dtype), self.exact[name], result.astype(np.float64)
        finite = np.isfinite(exact)
        wrong = np.where(finite, ~np.isfinite(result), (result != exact) & ~(np.isnan(result) & np.isnan(exact)))
        if name in self._untouched:
            wrong |= self._untouched[name] & (result != 0)
        if wrong.any():
            yield _describe("must be exact, or finite", wrong, result, exact)
            return
        exact = np.where(finite, exact, 0)
        error = abs(np.where(finite, result, 0) - exact)
        underflow = max(4 * float(limits.smallest_subnormal), 1e-36 if dtype.itemsize < 8 else 1e-300)

        if self._dtype.itemsize == 2 and error.size:
            lowest = 4 * float(limits.eps) * self._absolute_sums[name] + underflow if floor else 0
            if (error > lowest).any():
                standard = abs(np.where(finite, self._standard[name], 0) - exact).max()
                wrong = error > np.maximum((3 if name in GRADIENTS else 2) * standard, lowest)
                if wrong.any():
                    yield _describe(f"error {error.max():.3g}, standard's {standard:.3g}", wrong, result, exact)

        if normal or self._dtype.itemsize > 2:
            # No figure is promised for wide dtypes on other input. There a score's rounding grows with its size.
            bound = NORM_BOUNDS[dtype.name] * (1 if normal else max(1, self._largest_score))
            excess = norm(error) - underflow * error.size**0.5
            if excess > bound * norm(exact) and excess > bound * self._typical_norm(name, norm(exact)):
                wrong = error >= error.max() / 4
                yield _describe(f"norm of error {norm(error):.3g}, of result {norm(exact):.3g}", wrong, result, exact)

    def _typical_norm(self, name, actual):
        """The result's norm, or where that is an accident, the norm that its terms would sum to with random signs.

        A ratio of norms is a statistic. It means nothing if the terms cancel, as dq's do with one key, or if the result
        is a few numbers that may be near 0 by chance, as dsinks is.
        """
        squares = self._sums_of_powers(2)[name]
        rows = squares if name in ("lse", "dbias", "dsinks") else squares.sum(-1)
        typical = squares.sum() ** 0.5
        many = typical > 0 and ((rows / typical**2) ** 2).sum() <= 1 / 16
        return max(actual, typical / 2 if many else 2 * typical)

    @cached_property
    def _untouched(self):
        queries, keys = (self._terms.visible.any(axis)[..., None] for axis in (-1, -2))
        queries, keys = (
            reference._as_given(x, self._ndim, self._layout) == 0
            for x in (queries, reference._per_kv_head(keys, self._kv_heads))
        )
        return {"out": queries, "dq": queries, "dk": keys, "dv": keys}

    @cached_property
    def _largest_score(self):
        scores, _ = reference._scores(*self._inputs[:2], self._terms)
        return abs(scores[np.isfinite(scores)]).max(initial=0)

    @cached_property
    def _absolute_sums(self):
        return self._sums_of_powers(1)

    def _sums_of_powers(self, power):
        """Each result with every factor of every term replaced by a power of its absolute value."""
        terms, lse = self._terms, self.exact["lse"][..., None]
        scores, _ = reference._scores(*self._inputs[:2], terms)
        weights, sink_weights = (reference._exp(x, lse) ** power for x in (scores, terms.sinks))
        q, k, v, dout, dlse, keep, scale = (abs(x) ** power for x in (*self._inputs, terms.keep, terms.scale))
        kept = weights * keep
        out = kept @ v
        delta = (dout * out).sum(-1, keepdims=True) + dlse
        dscores = kept * (dout @ _transposed(v)) + weights * delta
        lse = 1 + scale * (q * (weights @ k)).sum(-1, keepdims=True) + abs(np.where(np.isfinite(lse), lse, 0)) ** power
        dq, dk = scale * (dscores @ k), scale * (_transposed(dscores) @ q)
        return self._named(out, lse, dq, dk, _transposed(kept) @ dout, dscores, sink_weights * delta)

    @cached_property
    def _standard(self):
        with np.errstate(all="ignore"):
            found = self._standard_in(self._dtype)
            overflows = any((np.isfinite(found[name]) != np.isfinite(self.exact[name])).any() for name in found)
            return self._standard_in(np.float32) if overflows else found

    def _standard_in(self, dtype):
        """Attention as a framework's separate operations compute it: each exact within, and its result rounded."""

        def rounded(x):
            return np.asarray(x, np.float32).astype(dtype).astype(np.float64)

        terms, (q, k, v, dout, dlse) = self._terms, self._inputs
        scores, slope = rounded(rounded(q @ _transposed(k)) * terms.scale), 1
        if terms.softcap is not None:
            tanh = rounded(np.tanh(rounded(scores / terms.softcap)))
            scores, slope = rounded(terms.softcap * tanh), 1 - tanh**2
        scores = np.where(terms.visible, rounded(scores + terms.added), -np.inf)
        top = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), terms.sinks)
        lse = top + np.log(reference._exp(terms.sinks, top) + reference._exp(scores, top).sum(-1, keepdims=True))
        weights, sink_weights = (rounded(reference._exp(x, lse)) for x in (scores, terms.sinks))
        kept = rounded(weights * terms.keep)
        dweights = rounded(rounded(dout @ _transposed(v)) * terms.keep)
        delta = (weights * dweights).sum(-1, keepdims=True) - dlse
        dscores = rounded(weights * (dweights - delta))
        dproducts = rounded(rounded(dscores * slope) * terms.scale)
        dk, dv = rounded(_transposed(dproducts) @ q), rounded(_transposed(kept) @ dout)
        found = self._named(kept @ v, lse, dproducts @ k, dk, dv, dscores, rounded(-sink_weights * delta))
        return {name: x if name == "lse" else rounded(x) for name, x in found.items()}

    def _named(self, out, lse, dq, dk, dv, dscores, dsinks):
        arrays = {"out": out, "dq": dq}
        arrays |= {"dk": reference._per_kv_head(dk, self._kv_heads), "dv": reference._per_kv_head(dv, self._kv_heads)}
        found = {name: reference._as_given(x, self._ndim, self._layout) for name, x in arrays.items()}
        found["lse"] = lse.reshape(self.exact["lse"].shape)
        found["dsinks"] = reference._sum_to(dsinks, self._terms.sinks.shape).ravel()
        if "dbias" in self.exact:
            found["dbias"] = reference._sum_to(dscores, self.exact["dbias"].shape)
        return {name: found[name] for name in self.exact}


def _transposed(x):
    return x.swapaxes(-1, -2)


def _describe(what, wrong, result, exact):
    """Says where the wrong elements lie, which usually names the tile or the row at fault."""
    where = np.argwhere(wrong)
    first = tuple(where[0].tolist())
    return (
        f"{what}; {len(where)} of {wrong.shape} between {where.min(0).tolist()} and {where.max(0).tolist()}, "
        f"first at {first}: {result[first]:.6g} for {exact[first]:.6g}"
    )
