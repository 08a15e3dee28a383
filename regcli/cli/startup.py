"""Shortening the start of the commands that align clouds. Call these before NumPy is imported."""

from __future__ import annotations

import os
import re
import sys

from typer import Context


def wake_gpu(device: str | None, source: str) -> None:
    """CUDA takes longer to start than anything else here, so it starts while NumPy loads."""
    device = device or os.environ.get("REGCLI_DEVICE") or "auto"
    forced = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device)
    if forced or (device == "auto" and os.path.isfile(source) and os.path.getsize(source) > 32 << 20):
        from regcli_kernels.driver import wake

        wake(int(forced[1] or 0) if forced else 0)


def hide_blas(context: Context) -> None:
    """Numba would import all of scipy.linalg, for a quarter of a second, to look for a BLAS that we do not use."""
    if (name := "scipy.linalg.cython_blas") not in sys.modules:
        sys.modules[name] = None  # type: ignore[assignment]
        context.call_on_close(lambda: sys.modules.pop(name))
