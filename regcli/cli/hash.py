"""`regcli hash`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument

from regcli.cli.common import Device, Json, Quiet, print_facts, print_json, share_stdout, warn
from regcli.cli.flags import flag

Keys = Annotated[
    str,
    Argument(
        metavar="KEYS.npy", help="Integers, shape (N,). Also FILE.npz:KEY, or - for standard input."
    ),
]
_OUT_HELP = "Write each row's index; -1 for an inactive row."
Out = Annotated[str | None, flag(None, "FILE.npy", _OUT_HELP, "--output", "--out", "-o")]
Lookup = Annotated[str | None, flag(None, "FILE", "Keys to look up afterwards.")]
LookupOut = Annotated[
    str | None, flag(None, "FILE.npy", "Write their indices; -1 for an absent key.")
]
Active = Annotated[str | None, flag(None, "FILE", "Booleans: the rows to insert.")]
BucketSize = Annotated[int, flag(None, "W", "Slots in a bucket, 32 at most.", min=1, max=32)]
Capacity = Annotated[
    int | None,
    flag(None, "C", "Buckets, a power of two.  [default: two slots or more a row]", min=1),
]
MaxProbes = Annotated[int, flag(None, "P", "Buckets that a key may visit.", min=1)]
Seed = Annotated[int, flag(None, "N", "Seeds the hash function.", min=0)]


def hash(
    keys: Keys,
    out: Out = None,
    lookup: Lookup = None,
    lookup_out: LookupOut = None,
    active: Active = None,
    bucket_size: BucketSize = 2,
    capacity: Capacity = None,
    max_probes: MaxProbes = 1024,
    seed: Seed = 0,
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
    from regcli.companions.hashtable import files
    from regcli.report.progress import Progress

    share_stdout(json, out, lookup_out)
    with Progress(quiet) as progress:
        report = files.run(
            keys,
            out=out,
            lookup=lookup,
            lookup_out=lookup_out,
            active=active,
            bucket_size=bucket_size,
            capacity=capacity,
            max_probes=max_probes,
            seed=seed,
            device=device,
            tell=progress,
        )
    warn(report["warnings"])
    if json:
        print_json(report)
    files.check_room(report)
    if not json and "-" not in (out, lookup_out):
        print_facts(_facts(report))


def _facts(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    keys = f"{report['rows']:,} of {report['dtype']}"
    inactive = report["rows"] - report["active"]
    if inactive:
        keys += f", {inactive:,} inactive"
    yield "keys", f"{keys}, {report['unique']:,} distinct"
    yield "table", "{capacity:,} buckets of {bucket_size}, load {load:.3f}".format(**report)
    yield "probes", "mean {mean:.3f}, longest {max}".format(**report["probes"])
    yield "insert", f"{_rate(report)} on {report['device']} ({report['backend']})"
    lookup = report["lookup"]
    if lookup:
        yield "lookup", f"{_rate(lookup)}; {lookup['found']:,} found, {lookup['missing']:,} missing"


def _rate(timed: dict[str, Any]) -> str:
    return f"{timed['keys_per_second'] / 1e6:,.2f} M keys/s"
