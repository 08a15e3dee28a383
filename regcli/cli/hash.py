"""`regcli hash`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

from regcli.cli.common import Device, Json, Quiet, print_facts, print_json, share_stdout, warn


def hash(
    keys: Annotated[
        str,
        Argument(
            metavar="KEYS.npy",
            help="Integers, shape (N,). Also FILE.npz:KEY, or - for standard input.",
        ),
    ],
    out: Annotated[
        str | None,
        Option(
            "--output",
            "--out",
            "-o",
            metavar="FILE.npy",
            help="Write each row's index; -1 for an inactive row.",
        ),
    ] = None,
    lookup: Annotated[
        str | None, Option(metavar="FILE", help="Keys to look up afterwards.")
    ] = None,
    lookup_out: Annotated[
        str | None, Option(metavar="FILE.npy", help="Write their indices; -1 for an absent key.")
    ] = None,
    active: Annotated[
        str | None, Option(metavar="FILE", help="Booleans: the rows to insert.")
    ] = None,
    bucket_size: Annotated[
        int, Option(metavar="W", min=1, max=32, help="Slots in a bucket, 32 at most.")
    ] = 2,
    capacity: Annotated[
        int | None,
        Option(
            metavar="C", min=1, help="Buckets, a power of two.  [default: two slots or more a row]"
        ),
    ] = None,
    max_probes: Annotated[
        int, Option(metavar="P", min=1, help="Buckets that a key may visit.")
    ] = 1024,
    seed: Annotated[int, Option(metavar="N", min=0, help="Seeds the hash function.")] = 0,
    device: Device = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Put integer keys in a hash table, and look keys up.

    Equal keys share an index. A table that fills up is an error, and nothing is written.

    \b
    Example:
      regcli hash keys.npy --lookup keys_lookup.npy -o index.npy
    """
    from regcli.companions.hashtable.files import hash_files
    from regcli.core.errors import InputError
    from regcli.report.plain import Progress

    share_stdout(json, out, lookup_out)
    settings = {
        "bucket_size": bucket_size,
        "capacity": capacity,
        "max_probes": max_probes,
        "seed": seed,
    }
    with Progress(quiet) as progress:
        report = hash_files(keys, lookup, active, out, lookup_out, device, progress, **settings)
    warn(report["warnings"])
    if json:
        print_json(report)
    if report["failed"]:
        cause, cure = "the table is full", "--capacity"
        if report["unique"] <= report["slots"]:
            cause, cure = "the table is full within the probe limit", "--max-probes or --capacity"
        raise InputError(
            f"{cause}: {report['unique'] - report['stored']:,} of {report['unique']:,} distinct keys found no room in "
            f"its {report['slots']:,} slots; raise {cure}"
        )
    if not (json or "-" in (out, lookup_out)):
        print_facts(_facts(report))


def _facts(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    def speed(part: dict[str, Any]) -> str:
        return f"{part['keys_per_second'] / 1e6:,.2f} M keys/s"

    inactive = f", {report['rows'] - report['active']:,} inactive" * (
        report["active"] < report["rows"]
    )
    yield "keys", "{rows:,} of {dtype}{0}, {unique:,} distinct".format(inactive, **report)
    yield "table", "{capacity:,} buckets of {bucket_size}, load {load:.3f}".format(**report)
    yield "probes", "mean {mean:.3f}, longest {max}".format(**report["probes"])
    yield "insert", "{0} on {device} ({backend})".format(speed(report), **report)
    if looked := report["lookup"]:
        yield "lookup", "{0}; {found:,} found, {missing:,} missing".format(speed(looked), **looked)
