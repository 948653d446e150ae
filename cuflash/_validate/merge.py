"""The checks of `merge`."""

from cuflash._problem import ITEM_BYTES, ArraySpec, Merge
from cuflash._settings import Settings
from cuflash._validate.common import FLOATS, Specs, Validated, canonical_tensor, check_head_size, label


def validate(given: Specs, settings: Settings) -> Validated:
    shape = given["out0"].shape
    if len(shape) < 2:
        raise ValueError(f"outs[0] must have at least 2 axes, got shape {shape}")
    check_head_size("out0", given["out0"])
    heads_first = settings.layout == "bhsd" and len(shape) > 3
    *batch, length, heads, _ = canonical_tensor(given["out0"], heads_first).shape
    rows = (*batch, heads, length)
    outs = [name for name in given if name.startswith("out")]
    for name, spec in given.items():
        if spec.dtype not in FLOATS:
            raise TypeError(f"{label(name)} must have dtype float16, bfloat16, float32 or float64, got {spec.dtype}")
        if name in outs and spec.shape != shape:
            raise ValueError(f"{label(name)} must have the shape of outs[0], {shape}, got {spec.shape}")
        if name not in outs and spec.shape != rows:
            raise ValueError(
                f"{label(name)} must have shape (..., Hq, Lq) = {rows} for outs of shape {shape} with "
                f'layout="{settings.layout}", got {spec.shape}'
            )

    dtypes = {given[name].dtype for name in outs}
    # Neither 16-bit dtype holds the other.
    widest = max(dtypes if len(dtypes) == 1 else {*dtypes, "float32"}, key=ITEM_BYTES.__getitem__)
    double = any(spec.dtype == "float64" for spec in given.values())
    results = {
        "out": ArraySpec.compact(shape, widest),
        "lse": ArraySpec.compact(rows, "float64" if double else "float32"),
    }
    tensors = frozenset((*outs, "out"))
    arrays = {
        name: canonical_tensor(spec, heads_first) if name in tensors else spec
        for name, spec in (*given.items(), *results.items())
    }
    problem = Merge(arrays, len(outs), settings.backend)
    return Validated(problem, arrays, results, tensors if heads_first else frozenset())
