"""Shortening the start of `regcli align`. Call this before NumPy is imported."""

from __future__ import annotations

import os
import re


def wake_gpu(device: str | None, source: str) -> None:
    """CUDA takes longer to start than anything else here, so it starts while NumPy loads."""
    device = device or os.environ.get("REGCLI_DEVICE") or "auto"
    forced = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device)
    if forced or (
        device == "auto" and os.path.isfile(source) and os.path.getsize(source) > 32 << 20
    ):
        from regcli_kernels.runtime.driver import wake

        wake(int(forced[1] or 0) if forced else 0)
