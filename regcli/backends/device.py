"""Which device does a job, and the fallback to the CPU when the GPU fails."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from regcli.backends import blas
from regcli.backends.paired.base import PairBackend, Pairs
from regcli.core.arrays import Array
from regcli.core.errors import InputError, MachineError
from regcli.core.stages import Listener
from regcli_kernels.runtime import cache, compiling
from regcli_kernels.runtime.device import KernelDevice, LendableDevice
from regcli_kernels.runtime.driver import GpuError, NoGpuError

if TYPE_CHECKING:
    from regcli.backends.nearest.base import PointTree
    from regcli.backends.unpaired.base import ScanBackend

R = TypeVar("R")

# Starting CUDA takes about as long as NumPy needs for this many pairs. Smaller jobs stay in NumPy,
# which also spares them any compiling.
LARGE_ROWS = 500_000
_KINDS = ("auto", "cuda", "cpu", "numba", "numpy")

_borrow: Callable[[Request], KernelDevice] | None = None


@dataclass(frozen=True)
class Device:
    """Where a job runs: on `gpu`, or else on the CPU, with Numba's loops if `compiled`."""

    gpu: KernelDevice | None = None
    compiled: bool = False

    @property
    def name(self) -> str:
        return self.gpu.name if self.gpu else "cpu"

    def pairs(self, pairs: Pairs) -> PairBackend:
        if self.gpu:
            from regcli.backends.paired.gpu import TritonPairs

            return TritonPairs(pairs, self.gpu)
        if self.compiled:
            from regcli.backends.paired.cpu import NumbaPairs

            return NumbaPairs(pairs)
        from regcli.backends.paired.reference import NumpyPairs

        return NumpyPairs(pairs)

    def scans(self) -> ScanBackend:
        """There is no NumPy path: neighbour searches in it would be far too slow."""
        if self.gpu:
            from regcli.backends.unpaired.gpu import TritonScans

            return TritonScans(self.gpu)
        from regcli.backends.unpaired.cpu import NumbaScans

        return NumbaScans()

    def tree(self, points: Array) -> PointTree:
        if self.gpu:
            from regcli.backends.nearest.gpu import TritonTree

            return TritonTree(points, self.gpu)
        from regcli.backends.nearest.cpu import NumbaTree

        return NumbaTree(points)


@dataclass(frozen=True)
class Request:
    """A parsed `--device`. `stream` is the caller's CUDA stream, if the data is on a GPU."""

    kind: str
    ordinal: int | None = None
    stream: int | None = None

    @classmethod
    def parse(cls, text: object) -> Request:
        name = str(text).strip().lower()
        if name in _KINDS:
            return cls(name)
        if match := re.fullmatch(r"cuda:([0-9]{1,4})", name):
            return cls("cuda", int(match[1]))
        raise InputError(
            f"--device (or REGCLI_DEVICE) cannot be {str(text)!r}; "
            "choose from auto, cuda[:N], cpu, numba, numpy"
        )


def run(
    job: Callable[[Device], R], request: Request, large: bool, tell: Listener, warn: Listener
) -> R:
    """Run `job` where `request` says. `tell` gets progress messages.

    Under `auto`, a `large` job tries the GPU. If that fails, `warn` gets the cause and the CPU does
    the job.
    """
    with compiling.on_compile(_compilation_listener(tell, warn)):
        if request.kind == "cuda" or (request.kind == "auto" and large):
            try:
                with (_borrow or open_gpu)(request) as gpu:
                    return job(Device(gpu))
            except GpuError as error:
                if request.kind == "cuda":
                    advice = "see `regcli doctor`, or use --device cpu"
                    raise MachineError(f"cannot use the GPU: {error}; {advice}") from error
                if not isinstance(error, NoGpuError):
                    warn(f"the GPU is unusable, so the CPU did the work: {error}")
        use_numba = request.kind == "numba" or (large and request.kind != "numpy")
        with blas.single_threaded() if large else nullcontext():
            return job(Device(compiled=use_numba))


def _compilation_listener(tell: Listener, warn: Listener) -> Listener:
    """Reports each compilation, and warns at the first if the cache cannot keep it."""
    is_first = True

    def on_compile(kernel: str) -> None:
        nonlocal is_first
        tell(compiling.message(kernel))
        problem = cache.why_unwritable() if is_first else None
        is_first = False
        if problem:
            warn(f"every run compiles anew, because {problem}")

    return on_compile


def borrow_gpus(borrow: Callable[[Request], KernelDevice]) -> None:
    """From now on, this process gets its GPUs from `borrow`."""
    global _borrow
    _borrow = borrow


def open_gpu(request: Request) -> LendableDevice:
    from regcli_kernels.runtime.gpu import Gpu

    def before_compiling(kernel: str) -> None:
        problem = cache.why_unwritable() if request.kind == "auto" else None
        if problem:
            raise GpuError(problem)  # compiling on every run would be slower than the CPU
        compiling.announce(kernel)

    return Gpu(request.ordinal or 0, request.stream, before_compiling)
