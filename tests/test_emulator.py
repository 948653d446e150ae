"""The emulator catches planted faults, and passes the same kernels without them."""

import re

import emulator
import numpy as np
import pytest
from emulator.build import HERE
from small_kernels import Params, SmallProgram, launch, program

import cuflash
from cuflash._gpu.driver import TensorMapLayout
from cuflash._gpu.source import SOURCES

pytestmark = pytest.mark.skipif(not emulator.available(), reason="needs g++, and beside a GPU CUFLASH_EMULATOR=1")

REPORTED = {
    "missing_arrival": r"deadlock in block 0\nthreads 0 to 159 wait at an mbarrier",
    "wrong_byte_count": "deadlock",
    "abandoned_load": "ends with a load in flight",
    "wrong_thread_count": r"deadlock in block 0\nthreads 0 to 159 wait at a named barrier",
    "uninitialised_barrier": "mbarrier is not initialised",
    "absent_lane": r"divergent warp collective in block 0\nthreads 0 to 0 have returned\nthreads 1 to 31 wait at",
    "mixed_collectives": "divergent warp collective",
    "global_load": "thread 159: out-of-bounds global load: 4 bytes .* offset 640 of the nearest array",
    "global_store": "thread 0: out-of-bounds global store: 4 bytes .* offset -4 of the nearest array",
    "store_to_input": "store to a read-only array",
    "shared_store": "thread 159: out-of-bounds shared store: 4 bytes at offset 8848 of 8848",
    "global_copy": "out-of-bounds global cp_async",
    "misaligned_copy": "misaligned cp_async",
    "misaligned_vector": "misaligned access",
    "wide_shift": "a shift by 32 bits",
    "division_by_zero": "integer division by zero",
    "endless_loop": "does not end",
    "endless_barriers": "does not end",
    "missing_fence": "no fence_async_proxy",
    "registers_reused": "registers of a wgmma operand changed",
    "stage_released_early": "wgmma operand at shared offset 0 changed",
}
SPOILED = [
    "unwritten_shared_memory",
    "early_read_of_bulk_load",
    "early_read_of_cp_async",
    "early_read_of_accumulators",
    "early_reuse_after_bulk_add",
    "missing_syncthreads",
    "missing_syncwarp",
]
REPORTED_IN_CLUSTERS = {
    "copy_to_itself": "block 1, thread 0: bulk_copy_to_block to the block itself",
    "block_outside_cluster": "bulk_copy_to_block reaches block 2 of a cluster of 2",
    "short_copy": r"(?s)deadlock in block 0\nthreads 0 to 159 wait at an mbarrier.*and in block 1\n"
    "threads 0 to 159 wait at synchronize_cluster",
    "ragged_copy": "bulk_copy_to_block of 636 bytes",
    "unfenced_source": "bulk_copy_to_block reads shared offset 1024, which thread . wrote with no fence_async_proxy",
    "source_reused": "source of bulk_copy_to_block at shared offset 1024 changed",
    "sender_ends_early": "block 1, .* ends while bulk_copy_to_block still reads",
    "abandoned_store": "block 0, .* ends with a load in flight",
    "uninitialised_remote_barrier": "mbarrier of the other block is not initialised",
    "named_barrier_across_blocks": "deadlock",
    "divergent_cluster_barrier": "divergent warp collective",
    "rank_in_descriptor": "block 1, .* holds the block's rank",
    "receiver_has_ended": "reaches block 0 of the cluster, which has ended",
}
RACES_IN_CLUSTERS = {
    "no_barrier_after_start": "mbarrier of the other block is not initialised",
    "no_barrier_before_end": "reaches block 0 of the cluster, which has ended",
}
SPOILED_IN_CLUSTERS = ["early_read_of_remote_copy", "early_read_of_remote_store", "memory_of_other_block"]
CASES = {
    "faults": [*REPORTED, *SPOILED],
    "cluster_faults": [*REPORTED_IN_CLUSTERS, *RACES_IN_CLUSTERS, *SPOILED_IN_CLUSTERS],
}
INPUT = np.arange(1, 161, dtype=np.float32)
INPUT.flags.writeable = False


class Faults(SmallProgram):
    def source(self, roots):
        return super().source(roots).replace("CASES", ", ".join(f"&Case::{name}" for name in CASES[self.name]))


FAULTS = Faults("faults", Params, {}, 160, 8848)
CLUSTER_FAULTS = Faults("cluster_faults", Params, {}, 160, 2320, cluster_blocks=2)


def run(case, planted, seed=0, clusters=1):
    kernel = FAULTS if case in CASES["faults"] else CLUSTER_FAULTS
    device, numbers = emulator.EmulatedDevice(seed=seed, seconds=1), [CASES[kernel.name].index(case), planted]
    return launch(device, kernel, [INPUT, np.zeros_like(INPUT)], numbers, blocks=clusters * kernel.cluster_blocks)[1]


@pytest.mark.parametrize("case", REPORTED | REPORTED_IN_CLUSTERS)
def test_a_fault_is_reported(case):
    for seed in range(1 if case.startswith("endless") else 8):
        with pytest.raises(emulator.EmulatorError, match=(REPORTED | REPORTED_IN_CLUSTERS)[case]):
            run(case, planted=True, seed=seed)
        run(case, planted=False, seed=seed)


@pytest.mark.parametrize("case", RACES_IN_CLUSTERS)
def test_a_race_between_blocks_shows_in_some_cluster(case):
    for seed in range(8):
        with pytest.raises(emulator.EmulatorError, match=RACES_IN_CLUSTERS[case]):
            run(case, planted=True, seed=seed, clusters=16)
        run(case, planted=False, seed=seed, clusters=16)


@pytest.mark.parametrize("case", SPOILED + SPOILED_IN_CLUSTERS)
def test_a_race_spoils_the_result(case):
    for seed in range(8):
        assert np.array_equal(run(case, planted=False, seed=seed), INPUT)
        assert not np.array_equal(run(case, planted=True, seed=seed), INPUT)


@pytest.mark.parametrize(
    ("case", "text"), [("global_load", "input[thread + planted]"), ("missing_arrival", "shared.full.wait(0)")]
)
def test_a_report_names_the_line(case, text):
    with pytest.raises(emulator.EmulatorError) as raised:
        run(case, planted=True)
    number = int(re.search(r"kernels/faults\.cu:(\d+)", str(raised.value))[1])
    assert text in (HERE.parent / "small_kernels/kernels/faults.cu").read_text().splitlines()[number - 1]


def test_a_tensor_map_cannot_reach_past_its_array():
    layout = TensorMapLayout((64, 17, 1, 1, 1), (128, 128, 128, 128), (64, 16, 1, 1, 1))
    box, kernel = np.zeros((16, 64), np.uint16), program("engine_copies", 96, 4096)
    with pytest.raises(emulator.EmulatorError, match="out-of-bounds global tma_load"):
        launch(emulator.EmulatedDevice(), kernel, [box], [0, 0, 1, 0, 0, 0], [(box, layout, 0)])


@pytest.mark.parametrize(
    ("change", "offset", "rule"),
    [
        ({"extents": (64, 0, 1, 1, 1)}, 0, "extents are 1 to"),
        ({"strides": (136, 128, 128, 128)}, 0, "multiples of 16"),
        ({"strides": (128, -128, 128, 128)}, 0, "strides are 0 to"),
        ({"box": (64, 264, 1, 1, 1)}, 0, "1 to 256"),
        ({}, 8, "base is a multiple of 16"),
    ],
)
def test_the_limits_of_tensor_maps_hold(change, offset, rule):
    layout = TensorMapLayout((64, 16, 1, 1, 1), (128, 128, 128, 128), (64, 16, 1, 1, 1))._replace(**change)
    memory = emulator.allocate(128)
    with pytest.raises(emulator.EmulatorError, match=rule):
        emulator.EmulatedDevice().tensor_map(memory.ctypes.data, layout)(memory.ctypes.data + offset)


def test_the_limit_of_shared_memory_holds():
    with pytest.raises(emulator.EmulatorError, match="65536 shared bytes"):
        emulator.EmulatedDevice(75).load(program("scalars", 64, 65537))


@pytest.mark.parametrize(
    ("architecture", "cluster_blocks", "threads", "blocks", "rule"),
    [
        (89, 2, 64, 2, "clusters need architecture 90"),
        (90, 2, 64, 3, "whole clusters of 2 blocks"),
        (90, 4, 64, 4, "2 blocks of at most 512 threads, not 4 of 64"),
        (90, 2, 544, 2, "2 blocks of at most 512 threads, not 2 of 544"),
    ],
)
def test_the_limits_of_clusters_hold(architecture, cluster_blocks, threads, blocks, rule):
    kernel = program("scalars", threads, cluster_blocks=cluster_blocks)
    with pytest.raises(emulator.EmulatorError, match=rule):
        launch(emulator.EmulatedDevice(architecture), kernel, [], blocks=blocks)


def test_every_header_of_primitives_has_a_twin():
    real, twins = ({path.name for path in (root / "ptx").iterdir()} for root in (SOURCES, HERE))
    assert real - twins == {"types.cuh"}


def test_the_public_functions_run_on_emulated_memory():
    generator = np.random.default_rng(0)
    dout, q, k, v = generator.standard_normal((4, 2, 150, 2, 64)).astype(np.float16)
    options = {"causal": True, "kv_lens": np.array([150, 97], np.int32)}
    expected, lse = cuflash.attention(q, k, v, return_lse=True, backend="cpu", **options)
    out = np.zeros_like(q)
    assert emulator.attention(q, k, v, out=out, backend="hopper", **options) is out
    np.testing.assert_allclose(out, expected, rtol=2**-9, atol=2**-9)
    found = emulator.attention_backward(dout, q, k, v, expected, lse, backend="hopper", **options)
    wanted = cuflash.attention_backward(dout, q, k, v, expected, lse, backend="cpu", **options)
    for name in ("dq", "dk", "dv"):
        np.testing.assert_allclose(getattr(found, name), getattr(wanted, name), rtol=2**-8, atol=2**-8)
