"""The launchers and caches that run the kernels without importing their compilers.

GPU: `device` is the interface, which `gpu` implements on CUDA and `interpreter` on host memory.
Under `gpu` lie `card`, `launch`, `staging` and `driver`. `gpu_compiler` calls Triton.
CPU: `cpu_loop` loads and calls machine code, which `cpu_compiler` gets from Numba. `cpu_code` is
their calling convention.
Both keep what they compile in `cache`, keyed on what `toolchain` finds installed.
"""
