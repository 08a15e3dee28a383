"""Fit the weights of the unpaired verdict, and check them on scenes that were left out.

    python tools/fit_verdict.py collect FOLDER... -o trials.npz [--jobs N] [--device D]
    python tools/fit_verdict.py fit trials.npz

The folders are in the layout of 3DMatch. `collect` runs the search on their pairs, on spoiled
versions of them, on pairs that have no answer and on simulated scenes, and records the evidence of
the leading hypotheses. `fit` prints the weights for regcli/registration/unpaired/verdict.py.
The weights also steer the search, so collect again after a large change.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("REGCLI_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
from scipy.optimize import minimize

from regcli import Sim3, read_cloud
from regcli.backends import device as devices
from regcli.bench import scenes
from regcli.bench.threedmatch import read_pairs
from regcli.core.options import MIN_CONFIDENCE
from regcli.core.procrustes import Model
from regcli.core.sim3 import rotation_about
from regcli.core.stages import Stages
from regcli.registration.unpaired import verdict
from regcli.registration.unpaired.degeneracy import slide_back
from regcli.registration.unpaired.hypotheses import Search
from regcli.registration.unpaired.pyramid import Scan
from regcli.registration.unpaired.register import to_local

# A pose's error is the RMS by which it misplaces the source, over the source's radius. Between
# these two, the references are too rough to tell.
RIGHT, GROSS = 0.15, 0.4
# The weight of a trial that has no answer, which sets how often such pairs are expected.
NO_ANSWER = 0.2
STRANGERS = 2  # clouds of other scenes that each real cloud is tried against
SEEDS = 32  # of each simulated scene
# Each pair is tried as it is, and one pair in so many in each of these ways too.
VARIANTS = {
    "scaled": 5,
    "good start": 7,
    "bad start": 11,
    "mirrored": 13,
    "cluttered": 29,
    "cluttered start": 23,
}
# A corridor without a start is refused for its degeneracy, whatever the weights.
SIMULATED = {
    "room": ("plain", "scaled", "mirrored", "good start"),
    "street": ("plain", "bad start"),
    "car_park": ("plain", "bad start", "good start"),
    "corridor": ("good start",),
    "warehouse": ("plain", "good start"),
    "offices": ("plain", "good start"),
    "part": ("plain", "scaled", "good start"),
    "terrain": ("plain", "scaled", "good start"),
    "map": ("plain", "scaled", "bad start"),
    "figurine": ("plain", "plain", "scaled"),
    "roof": ("plain", "scaled"),
    "bare_room": ("plain", "plain"),
}


class Trial(NamedTuple):
    scene: str
    variant: str
    source: Path | tuple[str, int]  # a file, or a simulated scene and its seed
    target: Path | tuple[str, int]
    truth: Sim3 | None  # of files; None if there is no answer


@functools.lru_cache(256)
def load(path):
    return read_cloud(path).points.astype(float)


def real_trials(folders, rng):
    by_scene = defaultdict(list)
    for pair in itertools.chain.from_iterable(map(read_pairs, folders)):
        by_scene[pair.scene].append(pair)
    clouds = [
        (scene, path) for scene, pairs in by_scene.items() for path in {p.source: 0 for p in pairs}
    ]
    for scene, pairs in by_scene.items():
        for number, pair in enumerate(pairs):
            variants = [name for name, every in VARIANTS.items() if number % every == 0]
            for variant in ("plain", *variants):
                yield Trial(scene, variant, pair.source, pair.target, pair.truth)
        for source, target in disjoint_pairs(pairs, rng):
            yield Trial(
                scene, rng.choice(["plain"] * 6 + ["scaled", "bad start"]), source, target, None
            )
    sizes = {scene: radius_of(load(pairs[0].target)) for scene, pairs in by_scene.items()}
    for scene, path in clouds:  # only clouds of like size can be mistaken for each other
        alike = {name for name in sizes if name != scene and 1 / 3 < sizes[name] / sizes[scene] < 3}
        others = [other for other_scene, other in clouds if other_scene in alike]
        for _ in range(STRANGERS if others else 0):
            variant = rng.choice(["plain", "plain", "scaled"])
            yield Trial(scene, variant, path, others[rng.integers(len(others))], None)


def disjoint_pairs(pairs, rng):
    """Clouds of one scene that share no space, once the truths are chained into one frame."""
    poses = {pairs[0].target: Sim3()}
    for _ in pairs:
        link = next((p for p in pairs if (p.source in poses) != (p.target in poses)), None)
        if link is None:
            break
        if link.target in poses:
            poses[link.source] = poses[link.target] @ link.truth
        else:
            poses[link.target] = poses[link.source] @ link.truth.inverse()
    size = radius_of(load(pairs[0].target)) / 4
    cells = {
        path: set(np.floor(pose.apply(load(path)[::9]) / size).astype(int) @ [1, 10**4, 10**8])
        for path, pose in poses.items()
    }
    disjoint = [(a, b) for a, b in itertools.combinations(cells, 2) if not cells[a] & cells[b]]
    return [disjoint[k] for k in rng.permutation(len(disjoint))[: 3 * len(cells)]]


def simulated_trials():
    for seed in range(100, 100 + SEEDS):  # the tests use lower seeds
        for name, variants in SIMULATED.items():
            for variant in variants:
                yield Trial(f"simulated {name}", variant, (name, seed), (name, seed), None)
        for name in ("room", "street", "car_park", "map", "part", "terrain", "figurine", "roof"):
            yield Trial(f"simulated {name}", "plain", (name, seed), (name, seed + SEEDS), None)


def mixed_trials(folders, rng):
    """Unrelated clouds of any two kinds, real or simulated, brought to one size."""
    real = defaultdict(list)
    for pair in itertools.chain.from_iterable(map(read_pairs, folders)):
        real[pair.scene].append(pair.source)
    kinds = [paths for paths in real.values() if len(paths) > SEEDS]
    kinds += [[(name, seed) for seed in range(100, 100 + SEEDS)] for name in SIMULATED]
    for one, other in itertools.permutations(kinds, 2):
        for _ in range(2):
            source, target = (kind[rng.integers(len(kind))] for kind in (one, other))
            yield Trial("mixed", "resized", source, target, None)


def radius_of(points):
    return np.median(np.linalg.norm(points - np.median(points, axis=0), axis=1))


def terrain_pair(seed):
    """A small, perhaps noisy survey within a larger one. Each seed has its own part of the land."""
    rng = np.random.default_rng(seed)
    size, noise = rng.uniform(0.3, 0.7), rng.uniform(2e-4, 3e-3)
    corner = 3 * seed + rng.uniform(0, 1.2 - size, 2)
    small = scenes.terrain(int(rng.uniform(2000, 9000)), seed, corner, (size, size), noise)
    return small, scenes.terrain(40_000, seed + 1, (3 * seed, 3 * seed), (1.2, 1.2)), Sim3()


def simulate(name, seed):
    make = terrain_pair if name == "terrain" else getattr(scenes, f"{name}_pair")
    *clouds, truth = make(seed)
    return *(p[np.isfinite(p).all(axis=1) & p.any(axis=1)] for p in clouds), truth


def clouds_of(trial):
    if trial.source == trial.target:
        return simulate(*trial.source)
    source, target = (
        load(name) if isinstance(name, Path) else simulate(*name)[side]
        for side, name in enumerate((trial.source, trial.target))
    )
    return source, target, trial.truth


def spoiled(trial, rng):
    """The clouds in new frames, the truth between those, and the start."""
    source, target, truth = clouds_of(trial)
    if trial.variant == "mirrored":
        source, truth = source * (-1, 1, 1), None
    if trial.variant == "resized":
        source = source * (radius_of(target) / radius_of(source) * 1.5 ** rng.uniform(-1, 1))
    if trial.variant.startswith("cluttered"):
        share = rng.uniform(0.05, 1)
        source, target = (
            np.vstack([p, rng.uniform(p.min(axis=0), p.max(axis=0), (int(share * len(p)), 3))])
            for p in (source, target)
        )
    # A cloud keeps its sensor at the origin (0), gets a false one nearby (1), or loses it (100).
    shifts = [(0, 0), (0, 0), (0, 0), (1, 0), (1, 0), (1, 1), (100, 0), (100, 100), (100, 100)]
    source_shift, target_shift = shifts[rng.integers(len(shifts))]
    scale = 4 ** rng.uniform(-1, 1) if trial.variant == "scaled" else 1.0
    source_shift *= scale * radius_of(source)
    source_move = scenes.random_pose(rng.integers(10**6), scale, source_shift)
    target_move = scenes.random_pose(rng.integers(10**6), 1.0, target_shift * radius_of(target))
    source, target = source_move.apply(source), target_move.apply(target)
    if truth:
        truth = target_move @ truth @ source_move.inverse()
    start = None
    if trial.variant == "cluttered start":  # lays the boxes of clutter on each other
        turn = target_move.rotation @ source_move.rotation.T
        start = Sim3.through(1.0, turn, source.mean(axis=0), target.mean(axis=0))
    elif trial.variant.endswith("start"):
        spread = 0.04 if trial.variant == "good start" else rng.uniform(0.15, 0.6)
        centre = np.median(source, axis=0)
        shifted = centre + rng.normal(0, spread, 3) * radius_of(source)
        error = Sim3.through(1.0, rotation_about(rng.normal(0, spread, 3)), centre, shifted)
        start = (truth or Sim3(translation=np.median(target, axis=0) - centre)) @ error
    return source, target, truth, start


def rankings(device, numbered):
    """For each level of the search: the table of evidence, and each hypothesis's error."""
    number, trial = numbered
    rng = np.random.default_rng(number)
    source_points, target_points, truth, start = spoiled(trial, rng)

    def work(chosen):
        backend = chosen.scans()
        source, target = Scan(backend, source_points), Scan(backend, target_points)
        units = source.unit / target.unit
        model = Model() if trial.variant == "scaled" else Model(units, units)
        search = Search(source, target, model, rng, Stages())
        if start:
            search.begin_at(to_local(start, source, target, model))
        true_pose = truth and target.to_world.inverse() @ truth @ source.to_world
        found = []
        for _ in search.steps():
            errors = np.full(verdict.HYPOTHESES, np.inf)
            for rank, one in enumerate(search.ranked if truth else []):
                pose = one.pose
                if one.has_prior:  # as `register` does
                    loose = verdict.degenerate_motions(search.motions_of(one), model)
                    pose = slide_back(one.level, pose, search.start, loose) if loose else pose
                gaps = pose.transform.apply(source.sample) - true_pose.apply(source.sample)
                error = np.sqrt(np.square(gaps).sum(axis=1).mean()) / true_pose.scale
                errors[rank] = np.inf if one.mirrored else error
            found.append((search.table, errors))
            # A pair that is plainly solved has nothing more to teach.
            if search.sure and (errors[0] <= RIGHT or not model.holds_scale):
                break
        return found if model.holds_scale else found[-1:]

    return devices.run(work, devices.Request.parse(device), True, lambda _: None, print)


def collect(given):
    rng = np.random.default_rng(0)
    trials = [*real_trials(given.folders, rng), *simulated_trials()]
    trials += mixed_trials(given.folders, rng)
    numbered = list(enumerate(trials))[:: given.every]
    with multiprocessing.get_context("spawn").Pool(given.jobs) as pool:
        results = pool.map(functools.partial(rankings, given.device), numbered, 8)
    rows = [
        (table, errors, trial.scene, trial.variant, has_answer(trial), level == len(found))
        for (_, trial), found in zip(numbered, results, strict=True)
        for level, (table, errors) in enumerate(found, 1)
    ]
    names = "table", "errors", "scene", "variant", "answer", "last"
    np.savez_compressed(given.output, **dict(zip(names, zip(*rows, strict=True), strict=True)))
    print(f"{len(numbered):,} trials, {len(rows):,} rankings")


def has_answer(trial):
    paired = trial.truth is not None or trial.source == trial.target
    return paired and trial.variant != "mirrored"


def reranked(rows, weights):
    odds = verdict.log_odds(verdict.Evidence(*np.moveaxis(rows["table"], -1, 0)), weights)
    order = np.argsort(-odds, axis=1)
    table = np.take_along_axis(rows["table"], order[..., None], 1)
    return rows | {"table": table, "errors": np.take_along_axis(rows["errors"], order, 1)}


def fitted(rows, weights):
    """Maximum likelihood. Where no hypothesis is right, a near miss counts as one."""
    importance = np.where(rows["answer"], 1, NO_ANSWER)
    for _ in range(2):
        rows = reranked(rows, weights)
        true = rows["errors"] <= RIGHT
        true |= ~true.any(axis=1, keepdims=True) & (rows["errors"] <= GROSS)
        # In a mirrored trial, whether the reflection that was found is the right one is not known.
        reflections = verdict.Evidence(*np.moveaxis(rows["table"], -1, 0)).mirrored > 0
        none = ~true.any(axis=1)
        true |= reflections & (rows["variant"] == "mirrored")[:, None]

        def loss(values, rows=rows, true=true, none=none):
            chances = verdict.chances(rows["table"], verdict.Weights(*values))
            likelihood = (chances * true).sum(axis=1) + none * (1 - chances.sum(axis=1))
            return -importance @ np.log(likelihood + 1e-6) + 0.01 * values @ values

        weights = verdict.Weights(*minimize(loss, weights, method="BFGS", tol=0.1).x)
    return weights


def summary(name, rows, weights):
    rows = reranked(subset(rows, rows["last"]), weights)
    chances = verdict.chances(rows["table"], weights)
    chances[verdict.Evidence(*np.moveaxis(rows["table"], -1, 0)).mirrored > 0] = 0
    trusted = chances.max(axis=1) >= MIN_CONFIDENCE
    error = rows["errors"][np.arange(len(chances)), chances.argmax(axis=1)]
    answer = rows["answer"]
    print(
        f"{name:22}{answer.sum():6}{(trusted & (error <= RIGHT))[answer].sum():7}"
        f"{(trusted & (error > GROSS))[answer].sum():7}"
        f"{(~answer).sum():11}{trusted[~answer].sum():9}"
    )


def subset(rows, mask):
    return {name: column[mask] for name, column in rows.items()}


def fit(given):
    rows = dict(np.load(given.trials))
    weights = fitted(rows, verdict.WEIGHTS)
    for name, value in weights._asdict().items():
        print(f"    {name}: float = {value:.2f}")
    print(f"{'':22}trials  right  gross  no answer  trusted")
    for variant in np.unique(rows["variant"]):
        summary(variant, subset(rows, rows["variant"] == variant), weights)
    print("Each scene, by weights fitted without it:")
    for scene in np.unique(rows["scene"]):
        own = rows["scene"] == scene
        summary(scene, subset(rows, own), fitted(subset(rows, ~own), weights))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    collecting = commands.add_parser("collect")
    collecting.add_argument("folders", nargs="*", type=Path)
    collecting.add_argument("-o", "--output", required=True)
    collecting.add_argument("--jobs", type=int, default=1)
    collecting.add_argument("--every", type=int, default=1, help="take every Nth trial")
    collecting.add_argument("--device", default="auto")
    collecting.set_defaults(run=collect)
    fitting = commands.add_parser("fit")
    fitting.add_argument("trials")
    fitting.set_defaults(run=fit)
    given = parser.parse_args()
    given.run(given)


if __name__ == "__main__":
    main()
