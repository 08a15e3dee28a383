"""`regcli doctor`."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Exit, Option

from regcli.cli.common import Device, Json, Quiet, print_facts, print_json


def doctor(
    warm: Annotated[
        bool,
        Option("--warm", help="Also compile now what the commands would compile on first use."),
    ] = False,
    device: Device = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Say what this machine can run, and why not.

    Runs a small alignment on the CPU and on the GPU. Exits with 1 only if the device asked for does not work, or if
    --warm cannot keep what it compiles.

    \b
    Examples:
      regcli doctor --device cuda
      regcli doctor --warm
    """
    from regcli.companions import warm_up
    from regcli.jobs.doctor import check_and_warm, check_machine
    from regcli.report.plain import Progress

    with Progress(quiet) as progress:
        found = (
            check_and_warm(device, progress, warm_up.jobs)
            if warm
            else check_machine(device, progress)
        )
    if json:
        print_json(found)
    else:
        checks = [
            (name, ("works: " if c["ok"] else "unusable: ") + c["detail"])
            for name, c in found["checks"].items()
        ]
        versions = [
            (name, version or "not installed") for name, version in found["versions"].items()
        ]
        warmed = [("warm", _in_words(found["warm"]))] if warm else []
        print_facts([*checks, ("auto", f"large jobs run on {found['auto']}"), *versions, *warmed])
    if not found["ok"]:
        raise Exit(1)


def _in_words(warm: dict[str, Any]) -> str:
    if warm["problems"]:
        return "failed: " + "; ".join(warm["problems"])
    work = (
        f"compiled {len(warm['compiled'])} kernels"
        if warm["compiled"]
        else "nothing was left to compile"
    )
    return f"{work} for {' and '.join(warm['devices'])} ({warm['jobs']} small jobs, {warm['seconds']:.1f} s)"
