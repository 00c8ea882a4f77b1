"""`calsweep doctor`: versions, devices, and whether each device's kernels can be trusted."""

import torch

from calsweep.core import machine
from calsweep.core.errors import DeviceError
from calsweep.data import devices
from calsweep.kernels import cache, check
from calsweep.kernels.cuda import driver, program
from calsweep.kernels.cuda.softmax import DTYPES


def examine() -> int:
    """Print the report, and give the exit status: 1 if a device failed."""
    print("Versions")
    for name, version in {**machine.versions(), "NVRTC": _nvrtc_version()}.items():
        print(f"  {name:<14} {version}")
    kept = f"in {cache.folder()}" if cache.folder() else "nowhere: set NUMBA_CACHE_DIR"
    print(f"Compiled kernels are kept {kept}")

    free = machine.available_memory() / 1e9
    print(f"\ncpu: {torch.get_num_threads()} threads, {free:.1f} GB free; against plain torch")
    sound = [_examine_kernels(torch.device("cpu"))]
    sound += [_examine_kernels(torch.device("cuda", index)) for index in range(driver.gpu_count())]
    if not driver.gpu_count():
        print(f"\nNo GPU: {devices.why_no_gpu()}.")
    if all(sound):
        print("\nEvery kernel is sound.")
        return 0
    print("\nSome kernels FAILED. Do not use those devices.")
    return 1


def _nvrtc_version() -> str:
    try:
        return program.nvrtc_version()
    except DeviceError:
        return "none (only a GPU needs it)"


def _examine_kernels(device: torch.device) -> bool:
    try:
        if device.type == "cuda":
            card = f"{driver.card_name(device)}, {driver.architecture(device)}"
            free = driver.free_memory(device) / 1e9
            print(f"\n{device}: {card}, {free:.1f} GB free; against plain torch")
            if why := devices.obstacle(device):
                raise DeviceError(f"{why}.")
        findings = list(check.check(device, DTYPES))
    except RuntimeError as error:  # DeviceError, or torch's own CUDA errors
        print(f"  FAILED on {device}: {error}")
        return False
    for kernel in dict.fromkeys(finding.kernel for finding in findings):
        of_kernel = [finding for finding in findings if finding.kernel == kernel]
        faults = [finding.case for finding in of_kernel if not finding.holds]
        verdict = f"FAILED on {'; '.join(faults)}" if faults else "ok"
        largest = max(finding.error for finding in of_kernel)
        print(f"  {kernel:<15} largest difference {largest:.1e}  {verdict}")
    return all(finding.holds for finding in findings)
