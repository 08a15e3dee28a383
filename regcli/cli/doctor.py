"""`regcli doctor`."""

from __future__ import annotations

from regcli.cli.common import Device, Json, print_facts, print_json


def doctor(device: Device = None, json: Json = False) -> None:
    """Say what this machine can run, and why not.

    Runs a small alignment on the CPU and on the GPU. Exits with 1 only if the device asked for does not work.

    \b
    Example:
      regcli doctor --device cuda
    """
    import typer

    from regcli.pipelines.checkup import check_machine
    from regcli.report.plain import Progress

    with Progress() as progress:
        found = check_machine(device, progress)
    if json:
        print_json(found)
    else:
        checks = [(name, ("works: " if c["ok"] else "unusable: ") + c["detail"]) for name, c in found["checks"].items()]
        versions = [(name, version or "not installed") for name, version in found["versions"].items()]
        print_facts([*checks, ("auto", f"large jobs run on {found['auto']}"), *versions])
    if not found["ok"]:
        raise typer.Exit(1)
