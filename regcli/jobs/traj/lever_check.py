"""Warning of a lever arm between the sensors that the user left out, or gave wrongly."""

from __future__ import annotations

import numpy as np

from regcli.core import procrustes
from regcli.core.arrays import Array, lengths
from regcli.core.sim3 import Sim3
from regcli.jobs.traj import extrinsic, rotations
from regcli.jobs.traj.association import PosePairs
from regcli.jobs.traj.extrinsic import Extrinsic, vector_words

_EXACT = 1e-4  # an error under this share of the path's radius needs no explanation
_MIN_CHANGE = 5.0  # of the lever arm, in its standard errors
_MIN_GAIN = 2.0  # the factor by which that change must lower the median error


def warnings(pairs: PosePairs, mount: Extrinsic | None, errors: Array) -> list[str]:
    """Whether another lever arm than that of `mount`, or than none, explains most of `errors`."""
    if (mount and mount.estimated) or not rotations.turns(pairs.estimate):
        return []
    usable = pairs.estimate.has_rotation
    target = _centred(pairs.reference.positions[usable])
    exact = _EXACT * float(np.median(lengths(target)))
    if exact == 0 or np.nanmedian(errors) <= exact:
        return []
    found = extrinsic.estimate(pairs)
    current = mount or Extrinsic(Sim3())
    change = float(lengths(found.lever_arm - current.lever_arm))
    if found.standard_error is None or change < _MIN_CHANGE * found.standard_error:
        return []

    def median_error(candidate: Extrinsic) -> float:
        """Of a similarity by least absolute errors, whatever model and loss were asked for."""
        mounted = pairs.estimate.mounted(candidate.to_sensor(found.scale))
        source = _centred(mounted.positions[usable])
        left = np.ones(len(source))
        for _ in range(6):
            fit = procrustes.fit(source, target, 1 / left, procrustes.Model()).sim3()
            left = np.maximum(lengths(fit.apply(source) - target), exact)
        return float(np.median(left))

    if not median_error(current) > _MIN_GAIN * median_error(found):
        return []
    advice = "give --extrinsic T, or --extrinsic auto"
    if mount:
        advice = f"--extrinsic gives {vector_words(mount.lever_arm)}, so check it"
    return [
        "most of the error comes from a lever arm: the reference's sensor seems to lie at "
        f"{vector_words(found.lever_arm)} in the estimate's frame; {advice}"
    ]


def _centred(points: Array) -> Array:
    return points - np.median(points, axis=0)
