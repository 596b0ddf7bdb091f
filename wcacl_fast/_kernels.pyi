from typing import Protocol

# After its leading arguments, a kernel takes the parameters declared in csrc/ops/cpu/kernels.h or
# csrc/ops/cuda/kernels.h: a pointer as an integer, and a struct as a tuple.
class CpuKernel(Protocol):
    def __call__(self, dtype: int, threads: int, /, *arguments: object) -> None: ...

class CudaKernel(Protocol):
    def __call__(self, dtype: int, device: int, stream: int, /, *arguments: object) -> None: ...

def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def set_instruction_set(name: str, /) -> None: ...
def lanes() -> int: ...
def uses_vnni() -> bool: ...
def allow_vnni(allowed: bool, /) -> None: ...

dropout: CpuKernel
gelu: CpuKernel
gelu_backward: CpuKernel
geglu: CpuKernel
geglu_backward: CpuKernel
layer_norm: CpuKernel
layer_norm_backward: CpuKernel
stream_layer_norm: CpuKernel
stream_layer_norm_backward: CpuKernel
attention: CpuKernel
attention_backward: CpuKernel
column_peaks: CpuKernel
quantise_rows: CpuKernel
rotate_columns: CpuKernel
quantise_columns: CpuKernel
int8_product: CpuKernel
low_rank: CpuKernel
low_rank_gradient: CpuKernel
optimizer_step: CpuKernel
squared_norm: CpuKernel
reptile: CpuKernel
int16_product: CpuKernel
blend_logits: CpuKernel
blend_spans: CpuKernel

has_cuda: bool  # the names below exist only if it is true
cuda_optimizer_step: CudaKernel
cuda_reptile: CudaKernel
cuda_blend_logits: CudaKernel
cuda_blend_spans: CudaKernel
