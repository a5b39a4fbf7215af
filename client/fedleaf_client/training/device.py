"""Where training runs, and in which precision."""

import gc
import os
import warnings
from dataclasses import dataclass

import torch

from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress

_CPU_CACHE_BYTES = 500 * 10**6
_MAX_THREADS_FOR_GPU = 16


@dataclass(frozen=True)
class Hardware:
    """A device and its precision. That is bfloat16 only where it is native: emulated, it is slower than float32."""

    device: torch.device
    dtype: torch.dtype

    def autocast(self, *, exact: bool) -> torch.autocast:
        """A scope that computes in this precision, or in float32 if `exact`."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16 and not exact)

    def cache_bytes(self) -> int:
        """The room for trunk output on the device: half of what a GPU has free, or a fixed part of a CPU's memory."""
        if self.device.type != "cuda":
            return _CPU_CACHE_BYTES
        gc.collect()  # An earlier run of a comparison may still hold its cache.
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0] // 2

    @property
    def threads(self) -> int:
        """How many photos to work on at once: as many as PyTorch has threads, or for a GPU one on each core."""
        if self.device.type == "cuda":
            return min(os.cpu_count() or 1, _MAX_THREADS_FOR_GPU)
        return torch.get_num_threads()

    def __str__(self) -> str:
        return f"{self.device.type} in {str(self.dtype).removeprefix('torch.')}"


def pick_hardware(wanted: str, progress: Progress, *, bfloat16: bool) -> Hardware:
    """The hardware to train on. `wanted` is cpu, cuda, or auto for a GPU if there is one that works."""
    if wanted != "cpu" and torch.cuda.is_available():
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.allow_tf32 = False
        try:
            _try_kernels()
        except RuntimeError as error:
            problem = f"PyTorch cannot compute on this GPU ({str(error).strip().splitlines()[0]})."
            if wanted == "cuda":
                raise FedleafError(f"{problem} Install a build of PyTorch for it, or give --device cpu.") from error
            progress.warn(f"{problem} Using the CPU.")
        else:
            native = torch.cuda.is_bf16_supported(including_emulation=False)
            return Hardware(torch.device("cuda"), torch.bfloat16 if bfloat16 and native else torch.float32)
    elif wanted == "cuda":
        if torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
            raise FedleafError("PyTorch finds no CUDA device. Check the driver, or give --device cpu.")
        raise FedleafError("This build of PyTorch has no CUDA. Install one that has, or give --device cpu.")
    native = torch.cpu._is_avx512_bf16_supported()
    return Hardware(torch.device("cpu"), torch.bfloat16 if bfloat16 and native else torch.float32)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Whether a GPU's memory ran out. Only PyTorch's own allocator has an error type for that."""
    signs = (
        "CUDA error: out of memory",
        "_ALLOC_FAILED",
        "CUBLAS_STATUS_NOT_INITIALIZED",
        "CUDNN_STATUS_INTERNAL_ERROR",
    )
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def _try_kernels() -> None:
    """Run a first kernel. A GPU that is too old for this PyTorch, or full, counts as available until then."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch's own words on an old GPU fill a screen.
        ones = torch.ones(1, 1, 2, 2, device="cuda")
        (torch.nn.functional.conv2d(ones, ones) @ ones[:, :, :1]).sum().item()
