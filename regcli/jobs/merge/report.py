"""A merge as JSON, and in one line. docs/merge.md describes every key."""

from __future__ import annotations

from typing import Any

from regcli.jobs.merge.links import Link
from regcli.jobs.merge.run import Merged, Plan
from regcli.report.document import SCHEMA

_NAMED = 8  # scans in one line


def as_dict(plan: Plan, merged: Merged) -> dict[str, Any]:
    loose, reason = (
        [k for k, pose in enumerate(merged.poses) if pose is None],
        _reason(plan, merged),
    )
    scans = [
        {
            "path": path,
            "points": size.rows,
            "attached": pose is not None,
            "reason": None if pose else _why(merged, k),
        }
        for k, (path, size, pose) in enumerate(
            zip(plan.paths, merged.sizes, merged.poses, strict=True)
        )
    ]
    return {
        "schema": SCHEMA,
        "status": "failed" if reason else "ok",
        "reason": reason,
        "warnings": list(dict.fromkeys(merged.warnings)),
        "poses": [pose.matrix if pose else None for pose in merged.poses],
        "model": plan.options.model,
        "backend": merged.sizes[0].backend,
        "device": merged.sizes[0].device,
        "scans": scans,
        "unattached": [plan.paths[k] for k in loose],
        "groups": merged.groups,
        "edges": [_edge(merged, link) for link in merged.links],
        "pairs_tried": len(merged.links),
        "descriptor_sets": merged.described,
    }


def _edge(merged: Merged, link: Link) -> dict[str, Any]:
    weight, residual = merged.outcomes.get(link, (None, None))
    return {
        **{key: getattr(link.attempt, key) for key in ("source", "target", "kind")},
        "status": "refused" if weight is None else "kept" if weight else "dropped",
        "reason": "the other links contradict it" if weight == 0 else link.reason,
        "matrix": link.transform.matrix if link.transform else None,
        "weight": weight,
        "residual": residual,
        **{key: link.figures.get(key) for key in ("fitness", "inlier_rmse", "purity", "overlap")},
    }


def _why(merged: Merged, scan: int) -> str:
    if fault := merged.sizes[scan].fault:
        return fault
    group = next(group for group in merged.groups if scan in group)
    if len(group) > 1:
        return f"it is in a group of {len(group)} scans, none of which was joined to scan 0"
    tried = [link for link in merged.links if scan in (link.attempt.source, link.attempt.target)]
    return f"no fit in {len(tried)} tried" + (f"; in the first, {tried[0].reason}" if tried else "")


def _reason(plan: Plan, merged: Merged) -> str | None:
    loose = [plan.paths[k] for k, pose in enumerate(merged.poses) if pose is None]
    if not loose:
        return None
    if len(merged.groups[0]) == 1 and max(map(len, merged.groups)) > 1:
        return f"{plan.paths[0]} sets the frame and fits no other scan ({_why(merged, 0)}); put another scan first"
    named = ", ".join(loose[:_NAMED]) + (
        f" and {len(loose) - _NAMED} more" if len(loose) > _NAMED else ""
    )
    advice = "check --poses" if plan.start else "give rough --poses"
    advice += ", use --model sim3 if their scales differ" if plan.options.model == "se3" else ""
    return f"could not attach {named} to {plan.paths[0]}; {advice}, or leave them out (--force writes the rest)"


def summary(report: dict[str, Any]) -> str:
    kept = [edge for edge in report["edges"] if edge["status"] == "kept"]
    count, loops = len(report["scans"]), len(kept) - len(report["scans"]) + len(report["groups"])
    text = f"{count - len(report['unattached'])} of {count} scans attached; "
    text += f"{len(kept)} of {report['pairs_tried']} pairs kept, closing {loops} loops"
    return text + (
        f"; largest residual {max(edge['residual'] for edge in kept):.3g}" if loops else ""
    )
