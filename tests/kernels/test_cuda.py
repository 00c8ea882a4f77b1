"""What only the CUDA back end must show, and proof that the emulator can catch it out."""

import functools
import shutil

import llvmlite.binding
import numpy as np
import pytest
import torch

from calsweep.kernels import check, cpu, cuda
from calsweep.kernels.cuda import driver, program
from calsweep.kernels.interface import Summands
from calsweep.kernels.rows import Predictions, RowKeys
from calsweep.kernels.tables import DerivativeTables, Layout, ScoreTables
from emulator import card
from emulator.host import FromHost, summed

GPU = torch.device("cuda", 0)
BETAS = torch.tensor([[1.0, 0.5]], dtype=torch.float64)


def summands_of(rows, columns=2):
    torch.manual_seed(0)
    cuts = torch.tensor([0.01, 0.02, 0.6], dtype=torch.float64)
    return Summands(
        [torch.rand(rows) for _ in range(columns)], torch.rand(rows).double().mul(20).exp(), cuts
    )


@pytest.mark.skipif(
    not llvmlite.binding.get_host_cpu_features().get("fma", True), reason="needs a CPU with FMA"
)
def test_draws_are_the_cpus_to_the_bit(gpu):
    arguments = torch.eye(50, dtype=torch.float64), torch.arange(-25, 25) * 3**35, 2**62 + 1, 1000
    assert torch.equal(FromHost().resample(*arguments), cpu.resample(*arguments))


def test_sums_over_many_tiles_and_columns_are_as_accurate_as_the_cpus(gpu):
    summands, keys = summands_of(3001, columns=7), torch.arange(3001)
    torch.testing.assert_close(
        FromHost().resample_rows(summands, keys, 0, 130),
        cpu.resample_rows(summands, keys, 0, 130),
        rtol=1e-6,
        atol=0,
    )


def test_results_repeat_to_the_bit_in_any_order_of_threads(gpu):
    summands, kernels = summands_of(2000), FromHost()
    labels, keys = torch.zeros(2000, dtype=torch.int32), torch.arange(2000)
    batches = [torch.randn(rows, classes) for rows, classes in ((2000, 3), (40, 300), (3, 40_000))]

    layout = Layout((1,), 2, 0, (1, 5e8))
    tables = {
        "sum_scores": functools.partial(ScoreTables.empty, layout, cuts=[np.array([0.5])] * 2),
        "sum_derivatives": functools.partial(DerivativeTables.empty, layout, groups=1, betas=2),
    }

    def everything(order):
        if gpu:
            gpu.order = order
        found = [
            kernels.sum_rows(summands.weights[:, None], (keys % 2).int(), 2),
            kernels.resample_rows(summands, keys, 0, 10),
        ]
        for logits in batches:
            some = RowKeys(labels[: len(logits)], weights=summands.weights[: len(logits)])
            for name, empty in tables.items():
                sums = summed(kernels, name, empty, Predictions(logits), some, BETAS)
                found.append(sums[1:-1])
        return found

    first = everything(card.ASCENDING)
    for order in card.DESCENDING, card.SHUFFLED:
        torch.testing.assert_close(everything(order), first, rtol=0, atol=0)


@pytest.mark.parametrize("classes", [32, 1000, 4100])
def test_offsets_beyond_32_bits(gpu, classes):
    """Only the last row is set and looked at. The emulator runs only the last blocks."""
    if gpu:
        gpu.last_blocks = 4
    elif driver.free_memory(GPU) < 16e9:
        pytest.skip("needs 16 GB of GPU memory")
    rows, last = 2**32 // classes + 200, torch.randn(1, classes).half()
    logits = torch.empty((rows, classes), dtype=torch.float16, device=GPU)
    logits[-1:] = last.to(GPU)
    zeros = torch.zeros(rows, dtype=torch.int32, device=GPU)
    found = cuda.score(Predictions(logits), RowKeys(zeros), BETAS[:, :1].to(GPU)).nll[:, -1:].cpu()
    expected = cpu.score(Predictions(last), RowKeys(zeros[:1].cpu()), BETAS).nll[:1]
    torch.testing.assert_close(found, expected)


def test_host_and_device_tensors_are_not_mixed(gpu):
    zeros = torch.zeros(3, dtype=torch.int32)
    arguments = [torch.ones(3, 4), zeros, BETAS, zeros]

    def call(kernel, logits, labels, betas, models):
        return kernel(Predictions(logits), RowKeys(labels, models=models), betas)

    for stray in range(len(arguments)):
        mixed = [each if place == stray else each.to(GPU) for place, each in enumerate(arguments)]
        with pytest.raises(ValueError, match="on one GPU"):
            call(cuda.differentiate, *mixed)
    with pytest.raises(ValueError, match="on one GPU"):
        cuda.sum_rows(torch.ones(3, 1).double(), zeros, 1)
    with pytest.raises(TypeError, match="numpy"):
        call(cpu.score, *(each.to(GPU) for each in arguments))
    with pytest.raises(RuntimeError, match="same device"):
        zeros.to(GPU) + zeros


def test_kernels_go_to_the_current_stream_of_their_tensors_card(emulator):
    second = torch.device("cuda", 1)
    with torch.cuda.stream(stream := torch.cuda.Stream(second)):
        cuda.resample(
            torch.ones((1, 2), dtype=torch.float64, device=second),
            torch.arange(2, device=second),
            0,
            5,
        )
    assert [launch.stream for launch in emulator.launches] == [stream]


def test_all_temperatures_share_one_walk_over_the_logits(emulator):
    betas, zeros = torch.ones((1, 50), dtype=torch.float64), torch.zeros(2, dtype=torch.int32)
    for classes in 2, 32, 33, 1024, 1025:
        FromHost().score(Predictions(torch.ones(2, classes)), RowKeys(zeros), betas)
    mappings = [dict(launch.program.macros)["MAPPING"] for launch in emulator.launches]
    assert mappings == ["narrow_rows"] * 2 + ["team_rows"] * 2 + ["row_chunks", "merged_chunks"]


WRONG = "wrong answers"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "right", "broken", "classes", "caught_as"),
    [
        pytest.param(
            "softmax.cuh", "    __syncthreads();\n", "", 31, WRONG, id="no barrier after the loads"
        ),
        pytest.param(
            "resample.cu",
            "__syncthreads();  // and all",
            "//",
            2,
            WRONG,
            id="no barrier before reuse",
        ),
        pytest.param(
            "softmax.cuh",
            "    __syncthreads();\n    if (!input.has(number)) return;",
            "if (!input.has(number)) return; __syncthreads();",
            2,
            "never come",
            id="a barrier that some skip",
        ),
        pytest.param(
            "load.cuh",
            "first + WINDOW <= size) bytes",
            "first < size) bytes",
            31,
            "heap-buffer-overflow",
            id="a load past the end",
        ),
        pytest.param(
            "softmax.cuh",
            "tile[THREADS * (ITEMS + 1)]",
            "tile[THREADS * 30]",
            31,
            "out of bounds",
            id="too little shared memory",
        ),
        pytest.param(
            "load.cuh", "% 16 / sizeof", "% 8 / sizeof", 401, "misaligned", id="a misaligned load"
        ),
        pytest.param(
            "temperature.cu",
            "used[row.number] = of_row.used, invalid",
            "invalid",
            2,
            WRONG,
            id="an output left unwritten",
        ),
        pytest.param(
            "common.cuh",
            "distance = LANES / 2",
            "distance = LANES",
            100,
            "outside its mask",
            id="a shuffle beyond the team",
        ),
        pytest.param(
            "sketch.cu",
            "if (team.lane >= NODES) return;",
            "if (team.lane > NODES) return;",
            100,
            "heap-buffer-overflow",
            id="a node too many",
        ),
        pytest.param(
            "tables.cuh", "bits < 0 ? -part : part", "part", 2, WRONG, id="a sum with no sign"
        ),
        pytest.param(
            "tables.cuh",
            "(limbs + 2) * width * copies;",
            "(limbs + 3) * width * copies;",
            2,
            "heap-buffer-overflow",
            id="slots too far apart",
        ),
        pytest.param(
            "keys.cuh", "first + row", "int(first + row)", 2, WRONG, id="row numbers in 32 bits"
        ),
        pytest.param(
            "segments.cuh",
            "last * tile_rows, stop",
            "last * tile_rows + 1, stop",
            2,
            WRONG,
            id="a row lost after the tiles",
        ),
    ],
)
def test_planted_faults_are_caught(emulator, tmp_path, file, right, broken, classes, caught_as):
    def verdict():
        try:
            return all(each.holds for each in check.check(GPU, [torch.float32], [classes])) or WRONG
        except card.KernelFault as fault:
            return str(fault)

    assert verdict() is True
    emulator.sources = shutil.copytree(program.SOURCES, tmp_path / "cuda")
    text = (emulator.sources / file).read_text()
    assert text.count(right) == 1
    (emulator.sources / file).write_text(text.replace(right, broken))
    assert caught_as in str(verdict())
