"""A merge as JSON, and in one line. docs/merge.md describes every key."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from regcli.core.errors import Refusal
from regcli.jobs.merge.links import Link
from regcli.jobs.merge.plan import Merged, Plan
from regcli.report.document import SCHEMA, of_crs

_MAX_NAMED_SCANS = 8  # in one message
_LINK_FIGURES = ("fitness", "inlier_rmse", "purity", "overlap")


def as_dict(plan: Plan, merged: Merged) -> dict[str, Any]:
    refused = refusal(plan, merged)
    return {
        "schema": SCHEMA,
        "status": "failed" if refused else "ok",
        "code": refused.code if refused else None,
        "reason": str(refused) if refused else None,
        "warnings": list(dict.fromkeys(merged.warnings)),
        "poses": [pose.matrix if pose else None for pose in merged.poses],
        "crs": of_crs(merged.sizes[0].crs),
        "model": plan.options.model,
        "backend": merged.sizes[0].backend,
        "device": merged.sizes[0].device,
        "scans": _scans(plan, merged),
        "unattached": [plan.paths[scan] for scan in merged.unattached],
        "groups": merged.groups,
        "group_poses": [pose.matrix for pose in merged.group_poses],
        "edges": [_edge(merged, link) for link in merged.links],
        "pairs_tried": len(merged.links),
        "descriptor_sets": merged.descriptor_sets,
        "tracking": merged.tracking,
    }


def _scans(plan: Plan, merged: Merged) -> list[dict[str, Any]]:
    reasons = _why_unattached(merged)
    return [
        {
            "path": path,
            "points": merged.sizes[scan].rows,
            "attached": merged.poses[scan] is not None,
            "reason": None if merged.poses[scan] else reasons[scan],
            "time": plan.stamps[scan] if plan.stamps else None,
        }
        for scan, path in enumerate(plan.paths)
    ]


def _edge(merged: Merged, link: Link) -> dict[str, Any]:
    outcome = merged.outcomes.get(link)
    reason = link.reason
    if outcome is None:
        status = "refused"
    elif outcome.weight:
        status = "kept"
    else:
        status = "dropped"
        reason = "the other links contradict it"
    return {
        "source": link.attempt.source,
        "target": link.attempt.target,
        "kind": link.attempt.kind,
        "status": status,
        "code": link.code,
        "reason": reason,
        "confidence": link.confidence,
        "matrix": link.transform.matrix if link.transform else None,
        "weight": outcome.weight if outcome else None,
        "residual": outcome.residual if outcome else None,
        **{key: link.figures.get(key) for key in _LINK_FIGURES},
    }


def refusal(plan: Plan, merged: Merged) -> Refusal | None:
    """Why the merge failed; None if every scan is attached."""
    unattached = [plan.paths[scan] for scan in merged.unattached]
    if not unattached:
        return None
    first = plan.paths[0]
    if len(merged.groups[0]) == 1 and any(len(group) > 1 for group in merged.groups):
        cause = f"{first} sets the frame and fits no other scan ({_why_unattached(merged)[0]})"
        return Refusal(
            "first_scan_isolated", cause, "put another scan first; --force writes every group"
        )

    named = ", ".join(unattached[:_MAX_NAMED_SCANS])
    if len(unattached) > _MAX_NAMED_SCANS:
        named += f" and {len(unattached) - _MAX_NAMED_SCANS} more"
    advice = ["check --poses" if plan.start else "give rough --poses"]
    cause = f"could not attach {named} to {first}"
    if merged.tracking:
        cause += _first_break(plan, merged)
    elif plan.options.model == "se3":
        advice.append("use --model sim3 if their scales differ")
    advice.append("or leave them out (--force writes every group)")
    return Refusal("unattached_scans", cause, ", ".join(advice))


def _first_break(plan: Plan, merged: Merged) -> str:
    for link in merged.links:
        ends = merged.poses[link.attempt.source], merged.poses[link.attempt.target]
        if link.reason and ends.count(None) == 1:
            return f": the track breaks at {plan.paths[link.attempt.source]}, as {link.reason}"
    return ""


def _why_unattached(merged: Merged) -> dict[int, str]:
    """For each scan that is alone, or in another group than scan 0."""
    tried = defaultdict(list)
    for link in merged.links:
        tried[link.attempt.source].append(link)
        tried[link.attempt.target].append(link)
    reasons = {}
    for group in merged.groups:
        scan = group[0]
        if len(group) == 1:
            why = f"no fit in {len(tried[scan])} tried"
            if tried[scan]:
                why += f"; in the first, {tried[scan][0].reason}"
            reasons[scan] = merged.sizes[scan].fault or why
        elif scan:
            why = f"it is in a group of {len(group)} scans, none of which was joined to scan 0"
            reasons |= dict.fromkeys(group, why)
    return reasons


def summary(merged: Merged) -> str:
    scans = len(merged.poses)
    kept = [outcome for outcome in merged.outcomes.values() if outcome.weight]
    spanning_edges = scans - len(merged.groups)
    loops = len(kept) - spanning_edges
    text = (
        f"{len(merged.attached)} of {scans} scans attached; "
        f"{len(kept)} of {len(merged.links)} pairs kept, closing {loops} loops"
    )
    if loops:
        text += f"; largest residual {max(outcome.residual for outcome in kept):.3g}"
    return text
