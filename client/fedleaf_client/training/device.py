"""Where training runs, and in which precision."""

import gc
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedleaf_common.errors import FedleafError


@dataclass(frozen=True)
class Hardware:
    """`dtype` is bfloat16 only where the hardware computes it natively: emulated, it is slower than float32."""

    device: torch.device
    dtype: torch.dtype

    def autocast(self, *, exact: bool) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16 and not exact)

    def repeatable_attention(self) -> AbstractContextManager[object]:
        """CUDA's fused attention adds up its gradients in no fixed order."""
        return sdpa_kernel(SDPBackend.MATH) if self.device.type == "cuda" else nullcontext()

    def cache_bytes(self) -> int:
        """Half of what a GPU has free. On a CPU, the system's own cache of the disk does that job."""
        if self.device.type != "cuda":
            return 0
        gc.collect()  # An earlier run of a comparison may still hold its cache.
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0] // 2

    def __str__(self) -> str:
        return f"{self.device.type} in {str(self.dtype).removeprefix('torch.')}"


def pick_hardware(wanted: str, *, bfloat16: bool) -> Hardware:
    if wanted != "cpu" and torch.cuda.is_available():
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.allow_tf32 = False
        device, native = "cuda", torch.cuda.is_bf16_supported(including_emulation=False)
    elif wanted == "cuda":
        raise FedleafError('PyTorch finds no CUDA device. Check the driver, or set device = "cpu".')
    else:
        device, native = "cpu", torch.cpu._is_avx512_bf16_supported()
    return Hardware(torch.device(device), torch.bfloat16 if bfloat16 and native else torch.float32)
