"""The latest keyframes as one surface, which never leaves the backend's memory."""

from __future__ import annotations

from collections import deque

import numpy as np

from regcli.backends.unpaired.base import ScanBackend
from regcli.core.arrays import Array
from regcli.jobs.merge.sequence.matching import Part, Patch

_KEYFRAMES = 16
_KEYFRAMES_PER_REBUILD = 3


class LocalMap:
    def __init__(self, backend: ScanBackend) -> None:
        self._backend = backend
        self._keyframes: deque[Part] = deque(maxlen=_KEYFRAMES)
        self._viewpoints: deque[Array] = deque(maxlen=_KEYFRAMES)
        self._centre = np.zeros(3)
        self._patch: Patch | None = None
        self._voxel = 0.0
        self.pending = 0  # keyframes that the surface lacks

    def add(self, keyframe: Part, centre: Array, viewpoint: Array) -> None:
        """All are in the track's frame."""
        self._keyframes.append(keyframe)
        self._viewpoints.append(viewpoint)
        self._centre = centre
        self.pending += 1

    def refresh(self) -> None:
        """The next patch has every keyframe."""
        if self.pending:
            self._patch = None

    def patch(self, voxel: float) -> Patch:
        held = len(self._keyframes) - self.pending
        due = 1 if held < _KEYFRAMES_PER_REBUILD else _KEYFRAMES_PER_REBUILD
        if self._patch is None or self.pending >= due or voxel != self._voxel:
            self._patch = Patch(self._backend, self._keyframes, self._centre, voxel)
            self._patch.viewpoints = np.array(self._viewpoints)
            self._voxel, self.pending = voxel, 0
        return self._patch
