"""Estimating the rotation and the lever arm between two sensors on one rig (hand-eye calibration).

Each motion of the estimate must give the reference's: `v = Y (s u + M l)`, where u and v are the
translations, s is the scale, and l is the reference's origin in the estimate's sensor frame.

- If both have rotations, u and v are in their sensors' frames, M is the motion's rotation less the
  identity, and Y is the rotation between the sensors. It also turns one's axes into the other's.
- If the reference has none, u and v are in their worlds' frames, M is the difference between the
  estimate's two rotations, and Y is the rotation between the worlds.

Only a turn shows a lever arm, and only its part across the turn's axis. So a car's motion leaves
the height open. Such directions are held at zero, and reported.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from regcli.core.arrays import Array, lengths
from regcli.core.sim3 import Sim3, rotation_about
from regcli.jobs.traj import motions, rotations
from regcli.jobs.traj.association import PosePairs
from regcli.jobs.traj.motions import Motions

_STRIDES_PER_RUN = (200, 50, 12, 4)  # short motions suit drift, and long ones jitter
_MIN_MOTIONS = 4
_MAX_STEPS = 30
_BLOCKS = 10  # stretches of the run, whose disagreement gives the standard error
_EXACT = 1e-4  # smaller errors count as equal: in radians, and as a share of a motion
_RIDGE = 1e-2  # keeps what the motions leave open at its start
_MIN_TURNING = np.radians(1.5)  # the RMS turn that shows a direction of the lever arm
_MIN_SIGNAL = 2.0  # over the noise
_SIGNIFICANT = 3.0  # standard errors

# The unknowns: a small rotation, the scale's logarithm, and the lever arm's free components.
_ROTATION = slice(0, 3)
_LEVER = slice(4, None)


@dataclass(frozen=True, eq=False)
class Extrinsic:
    """`transform` maps the estimate's sensor to the reference's, in the reference's units."""

    transform: Sim3
    scale: float = 1.0  # of the estimate, as the motions have it
    estimated: bool = False
    standard_error: float | None = None  # of the lever arm, in its worst determined direction
    # Directions in the estimate's sensor frame along which the lever arm is held at zero.
    undetermined: Array = field(default_factory=lambda: np.zeros((0, 3)))
    rotation_determined: bool = True

    @property
    def lever_arm(self) -> Array:
        """The reference's origin, in the estimate's sensor frame."""
        return self.transform.inverse().translation

    def to_sensor(self, scale: float) -> Sim3:
        """The inverse, for `Trajectory.mounted` on an estimate that has yet to be scaled."""
        return Sim3(1.0, self.transform.rotation.T, self.lever_arm / scale)

    def as_dict(self) -> dict[str, Any]:
        return {
            "matrix": self.transform.matrix.tolist(),
            "lever_arm": self.lever_arm.tolist(),
            "estimated": self.estimated,
            "standard_error": self.standard_error,
            "undetermined": self.undetermined.tolist(),
            "rotation_determined": self.rotation_determined,
        }

    def warnings(self, pairs: PosePairs) -> list[str]:
        found = []
        if len(self.undetermined):
            along = " or ".join(map(vector_words, self.undetermined.round(2)))
            where = f" along {along} in the estimate's frame" if len(self.undetermined) < 3 else ""
            found.append(
                f"the motion does not determine the lever arm{where}, so that is taken as 0, and "
                "the transform may be off by as much; measure it, and give --extrinsic T"
            )
        if not self.rotation_determined and rotations.turns(pairs.reference):
            found.append(
                "the motion does not determine the rotation between the sensors; give --extrinsic T"
            )
        return found


def vector_words(vector: Array) -> str:
    """To four digits of its largest component."""
    decimals = 3 - int(np.floor(np.log10(max(np.abs(vector).max(), 1e-6))))
    return f"({', '.join(f'{value + 0.0:g}' for value in vector.round(decimals))})"


def estimate(pairs: PosePairs, scale: float | None = None) -> Extrinsic:
    """The best over motions of several lengths. `scale` holds the estimate's scale."""
    found = [problem.extrinsic() for problem in _problems(pairs, scale)]
    if not found:
        return Extrinsic(Sim3(), 1.0, True, None, np.eye(3), rotation_determined=False)
    best = min(found, key=lambda each: (len(each.undetermined), each.standard_error or 0.0))
    # A bias, as of a camera that mistakes a turn for a shift, shows only between the lengths.
    gaps = [
        float(lengths(each.lever_arm - best.lever_arm))
        for each in found
        if each is not best and len(each.undetermined) == len(best.undetermined)
    ]
    if best.standard_error is None or not gaps:
        return best
    return replace(best, standard_error=max(best.standard_error, min(gaps)))


def given(pairs: PosePairs, transform: Sim3) -> Extrinsic:
    """`transform`, and the scale that goes with it."""
    extrinsic = Extrinsic(transform)
    problems = _problems(pairs, None)
    if not problems:
        return extrinsic
    return replace(extrinsic, scale=problems[-1].scale_with(extrinsic.lever_arm))


def _problems(pairs: PosePairs, scale: float | None) -> list[_Problem]:
    in_sensor_frames = rotations.turns(pairs.reference)
    usable = pairs.estimate.has_rotation
    if in_sensor_frames:
        usable = usable & pairs.reference.has_rotation
    source, target = pairs.estimate.rows(usable), pairs.reference.rows(usable)
    if len(source) <= _MIN_MOTIONS:
        return []

    problems = []
    for stride in sorted({len(source) // count + 1 for count in _STRIDES_PER_RUN}):
        ends = motions.sample(source, target, stride)
        if ends.shape[1] < _MIN_MOTIONS:
            continue
        first, second = (
            Motions.between(
                poses.positions[ends], poses.rotations[ends] if in_sensor_frames else None
            )
            for poses in (source, target)
        )
        if first.rotations is None:
            lever_terms = source.rotations[ends[1]] - source.rotations[ends[0]]
        else:
            lever_terms = first.rotations - np.eye(3)
        problems.append(_Problem(first, second, lever_terms, scale))
    return problems


class _Solution(NamedTuple):
    rotation: Array
    scale: float
    lever: Array


class _System(NamedTuple):
    """The motions' errors and Jacobians, in units of their noise and with their robust weights."""

    errors: Array  # (n, 3 or 6)
    jacobians: Array  # (n, 3 or 6, unknowns)
    weight: float  # of all translations
    noise: float  # the median error of a translation
    turn_noise: float  # and of a rotation, in radians

    @property
    def information(self) -> Array:
        rows = self.jacobians.reshape(-1, self.jacobians.shape[2])
        return rows.T @ rows + _RIDGE * np.eye(rows.shape[1])

    @property
    def gradients(self) -> Array:
        return np.einsum("nij,ni->nj", self.jacobians, self.errors)

    def variances(self, unknowns: slice) -> tuple[Array, Array]:
        """Along the principal directions of these unknowns, which are the second's columns."""
        values, vectors = np.linalg.eigh(np.linalg.inv(self.information)[unknowns, unknowns])
        return np.abs(values), vectors

    def standard_errors(self) -> Array:
        """Of the lever arm's components. Drift correlates the motions, so blocks are compared."""
        covariance = np.linalg.inv(self.information)
        blocks = np.array([block.sum(axis=0) for block in np.array_split(self.gradients, _BLOCKS)])
        between_blocks = np.square(blocks @ covariance).sum(axis=0)
        return np.sqrt(np.maximum(between_blocks, covariance.diagonal()))[_LEVER]


class _Problem:
    """Lengths are in units of the reference's median motion."""

    def __init__(
        self, source: Motions, target: Motions, lever_terms: Array, scale: float | None
    ) -> None:
        self.unit = float(np.median(lengths(target.translations)))
        self.source = source.translations / self.unit
        self.target = target.translations / self.unit
        self.lever_terms = lever_terms
        self.holds_scale = scale is not None
        vectors = [motions.directions(self.source), motions.directions(self.target)]
        self.axes = None
        if source.rotations is not None and target.rotations is not None:
            self.axes = motions.axes(source.rotations) / 2, motions.axes(target.rotations) / 2
            turning = motions.large(lengths(self.axes[0]))
            for side, axes in enumerate(self.axes):
                vectors[side] = np.vstack([vectors[side], motions.directions(axes[turning])])
        free_scale = float(np.median(lengths(self.target) / lengths(self.source)))
        self.start = _Solution(motions.rotation_onto(*vectors), scale or free_scale, np.zeros(3))

    def scale_with(self, lever_arm: Array) -> float:
        start = self.start._replace(lever=lever_arm / self.unit)
        return self._solve(start, np.zeros((3, 0)))[0].scale

    def extrinsic(self) -> Extrinsic:
        # Fit the directions that the turns show, and again if some of them drown in the errors.
        system = self._linearise(self.start, np.eye(3))
        variances, basis = system.variances(_LEVER)
        turning = system.noise / np.sqrt(variances * system.weight)
        free = turning > max(_MIN_TURNING, _MIN_SIGNAL * system.turn_noise)
        solution, system = self._solve(self.start, basis[:, free])
        errors = system.standard_errors()
        significant = np.abs(solution.lever @ basis[:, free]) > _SIGNIFICANT * errors
        clear = significant | (errors < system.noise)
        if not clear.all():
            free[free] = clear
            solution, system = self._solve(self.start, basis[:, free])

        rotation, rotation_determined = np.eye(3), False
        if self.axes:
            rotation = solution.rotation
            # With the whole lever arm free, since a part that is held may pass for a rotation.
            worst_variance = self._linearise(solution, np.eye(3)).variances(_ROTATION)[0].max()
            rotation_determined = bool(worst_variance * system.weight < 1 / _MIN_SIGNAL)
        held = basis[:, ~free].T
        held *= np.sign(held[np.arange(len(held)), np.abs(held).argmax(axis=1)])[:, None]
        return Extrinsic(
            Sim3.through(1.0, rotation, self.unit * solution.lever, np.zeros(3)),
            solution.scale,
            estimated=True,
            standard_error=self.unit * float(system.standard_errors().max())
            if free.any()
            else None,
            undetermined=held,
            rotation_determined=rotation_determined,
        )

    def _solve(self, solution: _Solution, basis: Array) -> tuple[_Solution, _System]:
        """Gauss-Newton. The lever arm moves along the columns of `basis` only."""
        for _ in range(_MAX_STEPS):
            system = self._linearise(solution, basis)
            step = -np.linalg.solve(system.information, system.gradients.sum(axis=0))
            step /= max(1.0, np.abs(step[:4]).max())
            solution = _Solution(
                rotation_about(step[_ROTATION]) @ solution.rotation,
                solution.scale * float(np.exp(step[3])),
                solution.lever + basis @ step[_LEVER],
            )
            if np.abs(step).max() < 1e-3 * system.noise:
                break
        return solution, system

    def _linearise(self, solution: _Solution, basis: Array) -> _System:
        rotation, scale, lever = solution
        travel = scale * self.source @ rotation.T
        lever_terms = rotation @ self.lever_terms
        predicted = travel + lever_terms @ lever
        of_scale = travel[:, :, None] * (not self.holds_scale)
        jacobians = np.concatenate([_turned(predicted), of_scale, lever_terms @ basis], axis=2)
        system = _weighted(predicted - self.target, jacobians)
        if not self.axes:
            return system

        predicted = self.axes[0] @ rotation.T
        jacobians = np.zeros_like(jacobians)
        jacobians[:, :, _ROTATION] = _turned(predicted)
        of_axes = _weighted(predicted - self.axes[1], jacobians)
        return system._replace(
            errors=np.hstack([system.errors, of_axes.errors]),
            jacobians=np.hstack([system.jacobians, of_axes.jacobians]),
            turn_noise=of_axes.noise,
        )


def _turned(vectors: Array) -> Array:
    """How (n, 3) vectors change under a small rotation."""
    return np.cross(vectors[:, None], np.eye(3))


def _weighted(errors: Array, jacobians: Array) -> _System:
    """Under Tukey's loss, so that a jump, with its large Jacobian, has no say at all."""
    sizes = lengths(errors)
    noise = max(float(np.median(sizes)), _EXACT)
    roots = np.maximum(1 - (sizes / (8 * noise)) ** 2, 0)
    factors = roots[:, None] / noise
    weight = float(np.square(roots).sum())
    return _System(errors * factors, jacobians * factors[:, :, None], weight, noise, 0.0)
