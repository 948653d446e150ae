"""The same values with other strides and alignments. The gaps hold NaN, so that reading one shows."""

import numpy as np

STORAGES = ("compact", "transposed", "fused", "padded", "shifted", "flipped", "spaced", "reversed axes")


def poisoned(shape, dtype, shift=0):
    """An array of set bits, NaN in every float dtype, that starts `shift` elements past a multiple of 256 bytes."""
    dtype = np.dtype(dtype)
    size = int(np.prod(shape)) * dtype.itemsize
    buffer = np.full(size + 512, 0xFF, np.uint8)
    start = -buffer.ctypes.data % 256 + shift * dtype.itemsize
    return buffer[start : start + size].view(dtype).reshape(shape)


def stored(values, storage, shift=1):
    """`storage` may also be "repeated", which keeps only the first slice of one or all axes."""
    *outer, rows, channels = values.shape
    if storage == "repeated":
        first = tuple(
            slice(1 if shift == 3 or axis == values.ndim - 1 - shift else None) for axis in range(values.ndim)
        )
        return np.broadcast_to(stored(values[first], "compact"), values.shape)

    def new(*shape, shift=0):
        return poisoned(shape, values.dtype, shift)

    array = {
        "compact": lambda: new(*values.shape),
        "transposed": lambda: new(*values.swapaxes(-2, -2 - bool(outer)).shape).swapaxes(-2, -2 - bool(outer)),
        "fused": lambda: new(*outer, 3, rows, channels)[..., 1, :, :],
        "padded": lambda: new(*outer, rows, channels + 1)[..., :channels],
        "shifted": lambda: new(*values.shape, shift=shift),
        "flipped": lambda: np.flip(new(*values.shape)),
        "spaced": lambda: new(*outer, rows, 2 * channels)[..., ::2],
        "reversed axes": lambda: new(*values.shape[::-1]).T,
    }[storage]()
    array[...] = values
    array.flags.writeable = False
    return array
