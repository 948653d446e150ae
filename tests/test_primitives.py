"""Each primitive of cuda_src/ptx against NumPy, on a GPU and on the emulator: this keeps the emulator honest."""

import emulator
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from small_kernels import launch, program, tiled

from cuflash import _gpu
from cuflash._gpu import compiler
from cuflash._gpu.driver import TensorMapLayout

DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
SCALARS = program("scalars", 64)
COPIES = program("engine_copies", 96, 4096)
WARP_PRODUCTS = [program("warp_products", 32, 1536, element=element) for element in DTYPES]
WARPGROUP_PRODUCTS = [
    program("warpgroup_products", 128, 65 * 1024 + 64, element=element, columns=columns)
    for element, columns in (("float16", 24), ("bfloat16", 176))
]
EXCHANGES = [
    program("cluster_exchange", threads, shared_bytes, cluster_blocks=2, element="float16", columns=64 * 128 // threads)
    for threads, shared_bytes in ((128, 17 * 1024), (512, 227 * 1024))
]


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "gpu":
        return _gpu.device(0)
    if not emulator.available():
        pytest.skip("needs g++, and beside a GPU CUFLASH_EMULATOR=1")
    return emulator.EmulatedDevice()


@pytest.fixture
def hopper(device):
    if device.architecture != 90:
        pytest.skip("needs a Hopper GPU")
    return device


def integers(seed, *shape):
    """So small that every product and sum is exact."""
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(np.float32)


def element_of(kernel):
    return kernel.constants["element"]


def run_scalars(device, part, values, rows, dtype=np.uint32):
    return launch(device, SCALARS, [values, np.zeros((rows, values.size), dtype)], [part], blocks=values.size // 64)[1]


@pytest.mark.parametrize(
    "kernel", [SCALARS, COPIES, *WARP_PRODUCTS, *WARPGROUP_PRODUCTS, *EXCHANGES], ids=lambda one: one.name
)
def test_kernels_compile_for_hopper(kernel):
    pytest.importorskip("cupy")
    assert "warning" not in compiler.build(kernel.source(), "sm_90a").report


def test_conversions_round_to_nearest_even(device):
    generator = np.random.default_rng(0)
    values = (generator.standard_normal(512) * 2.0 ** generator.integers(-28, 20, 512)).astype(np.float32)
    values[:9] = 0, np.inf, 65519, 65520, 1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38
    *packed, widened = run_scalars(device, 0, values, 3)
    for pairs, dtype in zip(packed, DTYPES.values(), strict=True):
        with np.errstate(over="ignore"):
            expected = np.stack([values, -values], axis=-1).astype(dtype)
        assert_array_equal(pairs, expected.view(np.uint32).ravel())
    assert_array_equal(widened.view(np.float32), values.view(np.float16)[::2].astype(np.float32))


def test_conversions_keep_nan(device):
    values = np.resize(np.array([0x7FC00000, 0x7F800001, 0xFFFFFFFF], np.uint32), 64)
    for pairs, dtype in zip(run_scalars(device, 0, values, 3)[:2], DTYPES.values(), strict=True):
        assert np.isnan(pairs.view(dtype).astype(np.float32)).all()


@pytest.mark.parametrize("architecture", [None, 75])
def test_every_fp8_value_widens_exactly(device, architecture):
    if architecture and isinstance(device, _gpu.Device):  # older cards have no instruction for it
        device = _gpu.Device(0, architecture)
    codes = np.arange(256, dtype=np.uint8)
    words = np.stack([codes, codes[::-1], codes ^ 0x55, codes ^ 0x99], axis=-1)
    _, wide = launch(device, program("widen_fp8", 256), [words, np.zeros((256, 4), np.float16)])
    assert_array_equal(wide, words.view(ml_dtypes.float8_e4m3fn).astype(np.float16))


def test_special_functions(device):
    values = np.linspace(-20, 20, 128, dtype=np.float32)
    values[:5] = -np.inf, np.inf, 0, -130, np.nan
    exp2, log2, reciprocal, tanh = run_scalars(device, 1, values, 4, np.float32)
    wide = values.astype(np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):
        assert_allclose(exp2, np.where(wide < -126, 0, np.exp2(wide)), rtol=2**-21)
        assert_allclose(log2, np.log2(wide), rtol=2**-21, atol=2**-21)
        assert_allclose(reciprocal, 1 / wide, rtol=2**-22)
        assert_allclose(tanh, np.tanh(wide), rtol=2**-11)


def test_shuffles_and_votes(device):
    values, index = np.random.default_rng(0).integers(0, 2**32, 128, np.uint32), np.arange(128)
    ballots = np.packbits(values & 1, bitorder="little").view(np.uint32)
    shuffles = [values[index ^ 5], values[index // 32 * 32 + values % 32], values[index ^ 16]]
    votes = [ballots[index // 32], index // 32 == 1, index // 32 != 1, index < 64, index >= 64]
    assert_array_equal(run_scalars(device, 2, values, 9), [*shuffles, *votes, index % 64 // 32])


def test_bit_counts(device):
    values = [0, 1, 2**31, 2**32 - 1, *np.random.default_rng(0).integers(0, 2**20, 60).tolist()]
    expected = [[(x & -x).bit_length(), 32 - x.bit_length(), x.bit_count(), x * 0x9E3779B9 >> 32] for x in values]
    assert_array_equal(run_scalars(device, 3, np.array(values, np.uint32), 4).T, expected)


def test_atomics_and_a_counter_that_wraps_for_the_next_launch(device):
    values = np.arange(192, dtype=np.float32)
    for _ in range(2):
        arrays = [values, np.zeros(192, np.uint32), np.ones(4, np.float32), np.ones(1)]
        _, tickets, sums, wide_sum = launch(device, SCALARS, arrays, [4], blocks=3)
        assert_array_equal(np.sort(tickets), values)
        assert_array_equal(sums, 1 + values.sum() * np.arange(1, 5))
        assert wide_sum == 1 + values.sum()


@pytest.mark.parametrize("kernel", WARP_PRODUCTS, ids=element_of)
def test_cp_async_ldmatrix_mma_and_stmatrix(device, kernel):
    dtype, a, b = DTYPES[element_of(kernel)], integers(0, 16, 16), integers(1, 16, 16)
    arrays = [a[:13].astype(dtype), b.astype(dtype), np.zeros((2, 16, 16), np.float32), np.zeros((16, 16), dtype)]
    _, _, products, rounded = launch(device, kernel, arrays, [13])
    a[13:] = 0
    assert_array_equal(products, [1 + a @ b, 1 + a @ b.T])
    assert_array_equal(rounded.view(np.uint16), products[1].astype(dtype).view(np.uint16))


@pytest.mark.parametrize("kernel", WARPGROUP_PRODUCTS, ids=element_of)
def test_wgmma_in_every_layout(hopper, kernel):
    dtype, columns = DTYPES[element_of(kernel)], kernel.constants["columns"]
    a, b = integers(0, 64, 64), integers(1, 64, columns)
    maps = [tiled(operand.astype(dtype, order="C"), (64, 64)) for operand in (a, a.T, b.T, b)]
    _, products = launch(hopper, kernel, [a.astype(dtype), np.zeros((6, 64, columns), np.float32)], maps=maps)
    assert_array_equal(products, [a @ b] * 6)


def load_box(device, tensor_map, corner):
    """The 16 rows of a box, with the swizzle undone."""
    (raw,) = launch(device, COPIES, [np.ones((16, 8, 8), np.uint16)], [0, *corner], [tensor_map])
    row, chunk = np.ogrid[:16, :8]
    return raw[row, chunk ^ row % 8].reshape(16, 64)


@pytest.mark.parametrize("corner", [(0, 0, 0, 0, 0), (64, 15, 2, 1, 1), (-8, -3, -1, 0, 1), (0, 0, 0, 2, 0)], ids=str)
def test_tma_swizzles_and_fills_with_zeros(hopper, corner):
    array = np.arange(1, 1 + 2 * 2 * 3 * 20 * 72, dtype=np.uint16).reshape(2, 2, 3, 20, 72)
    box = (64, 8, 2, 1, 1)
    window = [slice(start + size, start + 2 * size) for start, size in zip(corner, box, strict=True)]
    expected = np.pad(array.T, [(size, size) for size in box])[tuple(window)].T
    assert_array_equal(load_box(hopper, tiled(array, box), corner), expected.reshape(16, 64))


@pytest.mark.parametrize(("first", "limit"), [(0, 5), (7, 23), (20, 30), (30, 30)])
def test_tma_stops_at_any_row_when_two_axes_share_a_stride(hopper, first, limit):
    array, wrap = np.arange(1, 1 + 30 * 64, dtype=np.uint16).reshape(30, 64), 1 << 30
    layout = TensorMapLayout((64, 16, wrap + 31, wrap + 1, 1), (128, 128, 2**34 - 128, 128), (64, 16, 1, 1, 1))
    inner = 16 - min(limit - first, 16)
    box = load_box(hopper, (array, layout, 0), (0, inner, wrap + first - inner, wrap, 0))
    assert_array_equal(box, np.pad(array[:limit], [(0, 16), (0, 0)])[first : first + 16])


def test_bulk_copies_through_a_pipeline_of_barriers(hopper):
    values, start = integers(0, 9, 32), integers(1, 9, 32)
    _, total = launch(hopper, COPIES, [values, start], [1, 9], blocks=5)
    assert_array_equal(total, start + 5 * 2 * values)


@pytest.mark.parametrize("kernel", EXCHANGES, ids=lambda one: one.threads)
def test_the_blocks_of_a_cluster_exchange_tiles_and_numbers(hopper, kernel):
    rounds, blocks = 5, 12
    tiles, block = integers(0, rounds * blocks, 64, 64), np.arange(blocks)
    arrays = [tiles.astype(np.float16), np.zeros_like(tiles), np.zeros((blocks, 3), np.uint32)]
    _, products, facts = launch(hopper, kernel, arrays, [rounds], blocks=blocks)
    ranks, address_tops, inverted = facts.T
    assert_array_equal(ranks, block % 2)
    assert_array_equal(address_tops, block % 2)
    assert inverted.all()
    sender = np.arange(rounds * blocks) ^ 1
    assert_array_equal(products, (tiles @ tiles.swapaxes(1, 2))[sender] + sender[:, None, None])
