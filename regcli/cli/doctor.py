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

    Runs a small alignment on the CPU and on the GPU. Exits with 1 only if the device asked for does
    not work, or if --warm cannot keep what it compiles.

    \b
    Examples:
      regcli doctor --device cuda
      regcli doctor --warm
    """
    from regcli.companions import warm_up
    from regcli.jobs.doctor import check_and_warm, check_machine
    from regcli.report.progress import Progress

    with Progress(quiet) as progress:
        if warm:
            report = check_and_warm(device, progress, warm_up.jobs)
        else:
            report = check_machine(device, progress)
    if json:
        print_json(report)
    else:
        print_facts(_facts(report))
    if not report["ok"]:
        raise Exit(1)


def _facts(report: dict[str, Any]) -> list[tuple[str, str]]:
    facts = []
    for name, check in report["checks"].items():
        state = "works" if check["ok"] else "unusable"
        facts.append((name, f"{state}: {check['detail']}"))
    facts.append(("auto", f"large jobs run on {report['auto']}"))
    for package, version in report["versions"].items():
        facts.append((package, version or "not installed"))
    if "warm" in report:
        facts.append(("warm", _describe_warm_up(report["warm"])))
    return facts


def _describe_warm_up(warm: dict[str, Any]) -> str:
    if warm["problems"]:
        return "failed: " + "; ".join(warm["problems"])
    kernels = len(warm["compiled"])
    work = f"compiled {kernels} kernels" if kernels else "nothing was left to compile"
    devices = " and ".join(warm["devices"])
    return f"{work} for {devices} ({warm['jobs']} small jobs, {warm['seconds']:.1f} s)"
