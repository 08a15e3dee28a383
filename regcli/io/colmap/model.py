"""A whole model, through pycolmap, which knows its rigs, frames and camera types."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from regcli.core.arrays import Array, finite_rows
from regcli.core.errors import InputError, MachineError
from regcli.core.sim3 import Sim3
from regcli.core.trajectory import Trajectory
from regcli.io import colmap, text
from regcli.io.colmap import images, points, records
from regcli.io.files import (
    PathLike,
    about,
    check_outputs,
    read_bytes,
    reading_errors,
    suffix,
    writing_folder,
)
from regcli.io.hints import Hints

_FRAME_HEAD_BYTES = 64  # its id, its rig's id and its pose
_FRAME_ITEM_BYTES = 16
_PYCOLMAP_ERRORS = (ValueError, IndexError, RuntimeError, OverflowError)


def _pycolmap() -> Any:
    try:
        import pycolmap
    except ImportError:
        raise InputError(
            "a whole COLMAP model needs an optional package; run `pip install 'regcli[colmap]'`"
        ) from None
    pycolmap.logging.minloglevel = 3  # it would log each error that it also raises
    return pycolmap


class Model:
    def __init__(self, folder: PathLike) -> None:
        pycolmap = _pycolmap()
        self.folder = folder
        self.files = colmap.model_files(folder)
        self.is_binary = suffix(self.files["images"]) == ".bin"
        self.notes: list[str] = []
        self._listed, self._points = self._check_files()
        try:
            self._model = pycolmap.Reconstruction(os.fspath(folder))
        except _PYCOLMAP_ERRORS as error:
            cause = " ".join(str(error).split())[:200]
            raise InputError(
                f"COLMAP cannot load this model ({cause}); copy all its files again"
            ) from None
        for image in self._listed.images:  # COLMAP's text reader ends a name at its first space
            if " " in image.name and self._model.exists_image(int(image.id)):
                self._model.image(int(image.id)).name = image.name

    def _check_files(self) -> tuple[Trajectory, Array]:
        """The images and points as their files list them. COLMAP reads past a file's end."""
        with self._part("images") as data:
            is_binary = self.is_binary
            listed = (
                images.parse_binary(data) if is_binary else images.parse_text(text.decode(data))
            )
            self.notes += [f"{self.files['images']}: {note}" for note in listed.notes]
        positions = np.empty((0, 3))
        if self.is_binary or os.path.getsize(self.files["points3D"]):  # known poses, no points yet
            with self._part("points3D") as data:
                cloud = points.read(data, Hints(name=self.files["points3D"]))
                self.notes += [f"{self.files['points3D']}: {note}" for note in cloud.notes]
                positions = cloud.points
        if not self.is_binary:
            return listed, positions
        if "frames" in self.files:
            with self._part("frames") as data:
                length = struct.Struct("<I")
                records.record_starts(data, _FRAME_HEAD_BYTES, length, _FRAME_ITEM_BYTES)
        for part in self.files.keys() & {"cameras", "rigs"}:
            with self._part(part) as data:
                if not records.count_fits(data, 8):
                    raise records.damaged()
        return listed, positions

    @contextmanager
    def _part(self, part: str) -> Iterator[Any]:
        with about(os.path.basename(self.files[part])):
            yield read_bytes(self.files[part])

    @property
    def counts(self) -> dict[str, int]:
        return {"points": self._model.num_points3D(), "poses": self._model.num_reg_images()}

    def trajectory(self) -> Trajectory:
        """The poses that COLMAP uses: its frames' and rigs', and not those in the images file."""
        entries = []
        for listed in self._listed.images:
            image = self._model.image(int(listed.id))
            if image.has_pose:
                pose = image.cam_from_world()
                x, y, z, w = pose.rotation.quat
                entries.append(images.Entry(listed, [w, x, y, z, *pose.translation]))
        found = images.trajectory_of(entries)
        return replace(found, unread=self._listed.unread, notes=self._listed.notes)

    def move(self, transform: Sim3) -> None:
        """Cameras and points need one exact similarity, or the points would project elsewhere."""
        known = np.vstack([self._listed.positions, self._points])
        exact = transform.exact_at(np.median(known[finite_rows(known)], axis=0))
        pycolmap = _pycolmap()
        rotation = pycolmap.Rotation3d(exact.quaternion_xyzw)
        self._model.transform(pycolmap.Sim3d(exact.scale, rotation, exact.translation))

    def write(self, folder: str, binary: bool) -> list[str]:
        """Writes all of the folder or nothing. Returns warnings."""
        read = set(map(os.path.basename, self.files.values()))
        others = sorted(set(os.listdir(self.folder)) - read)
        with writing_folder(folder) as temporary:
            try:
                (self._model.write_binary if binary else self._model.write_text)(temporary)
            except _PYCOLMAP_ERRORS as error:
                raise MachineError(f"{folder}: cannot be written: {error}") from None
            self._check_copy(temporary, folder)
        if not others:
            return []
        listed = ", ".join(others[:8]) + (f" and {len(others) - 8} more" if others[8:] else "")
        return [f"{folder}: not part of the model, so neither moved nor copied: {listed}"]

    def _check_copy(self, temporary: str, folder: str) -> None:
        """COLMAP reports neither a full disk, nor a camera or a rig that was cut short."""
        try:
            copy = Model(temporary)
        except InputError:
            copy = None
        if copy is None or copy.counts != self.counts:
            raise MachineError(f"{folder}: cannot be written whole; check the disk's free space")
        if self.is_binary and copy.is_binary:
            for part in self.files.keys() & {"cameras", "rigs"}:
                if os.path.getsize(copy.files[part]) > os.path.getsize(self.files[part]):
                    raise InputError(f"{self.files[part]}: {records.damaged()}")


def check_model_output(folder: str, inputs: Sequence[PathLike]) -> None:
    """Refuse, before any work, to replace anything but an earlier run's model."""
    target = os.path.realpath(folder)  # of "" and of "missing/.." too, which do not exist as typed
    if not os.path.exists(target):
        return
    with about(folder or target), reading_errors():
        if not os.path.isdir(target):
            raise InputError("this is a file, and a COLMAP model needs a folder; choose another")
        if os.path.samefile(target, os.curdir):
            raise InputError("the current folder cannot be replaced; name a new folder in it")
        names = sorted(os.listdir(target))
        for name in names:
            if name not in colmap.FILE_NAMES or not os.path.isfile(os.path.join(target, name)):
                raise InputError(
                    f"this folder would be replaced, and it holds more than a model ({name}); "
                    "name a new folder"
                )
    check_outputs([os.path.join(target, name) for name in names], inputs)
