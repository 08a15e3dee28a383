"""What a LAS header says of place and time: the coordinate system, and the kind of GPS time."""

from __future__ import annotations

import struct
from dataclasses import replace

from regcli.core.cloud import Cloud
from regcli.core.crs import CRS_PART, Crs, GeoKeys
from regcli.io.crs import as_keys, from_definition
from regcli.io.las.header import PROJECTION, Layout, Record

_WKT = 2112
_GEOKEYS = (34735, 34736, 34737)  # in the order of `GeoKeys`
_LONGEST_VLR = 65535

_GLOBAL_ENCODING = 6  # a byte of the header, and two of its bits
_STANDARD_TIME_BIT = 0b1
_WKT_BIT = 0b10000


def read_crs(layout: Layout) -> Crs | None:
    payloads = {record.id[1]: record.payload for record in layout.records if record.is_crs}
    if not payloads:
        return None
    wkt = payloads.get(_WKT, b"").split(b"\0")[0].decode(errors="replace")
    keys = GeoKeys(*(payloads.get(number, b"") for number in _GEOKEYS))
    return from_definition(wkt, keys if keys.directory else None)


def with_crs(layout: Layout, cloud: Cloud) -> tuple[Layout, list[str]]:
    """The layout with the cloud's system in place of its own, and what could not be stored."""
    crs = cloud.crs
    # Records that were not understood give no `crs`, and stay until `Cloud.with_crs` voids them.
    voided = CRS_PART not in cloud.native_parts and any(each.is_crs for each in layout.records)
    if crs == read_crs(layout) and not voided:
        return layout, []
    modern = layout.header.version.minor >= 4
    payloads = {}
    lost = []
    if crs and crs.wkt:  # also before LAS 1.4, as keys cannot say all that WKT can
        payloads[_WKT] = crs.wkt.encode() + b"\0"
    if crs and crs.defined and not (modern and crs.wkt):
        payloads |= zip(_GEOKEYS, as_keys(crs) or (), strict=False)
        if layout.format_id >= 6:
            lost.append(f"{CRS_PART} as WKT (its GeoTIFF keys are kept, which some programs skip)")
    if any(len(payload) > _LONGEST_VLR for payload in payloads.values()):
        payloads, lost = {}, [CRS_PART]

    vlrs = [record for record in layout.vlrs if not record.is_crs]
    vlrs += [_record(number, payload) for number, payload in payloads.items() if payload]
    evlrs = [record for record in layout.evlrs if not record.is_crs]
    layout = replace(layout, vlrs=vlrs, evlrs=evlrs)
    uses_wkt = layout.format_id >= 6 or (modern and _WKT in payloads)
    return _with_bit(layout, _WKT_BIT, uses_wkt), lost


def has_standard_time(layout: Layout) -> bool:
    return bool(layout.stored_header[_GLOBAL_ENCODING] & _STANDARD_TIME_BIT)


def with_standard_time(layout: Layout, standard: bool) -> Layout:
    return _with_bit(layout, _STANDARD_TIME_BIT, standard)


def _with_bit(layout: Layout, bit: int, value: bool) -> Layout:
    stored = bytearray(layout.stored_header)
    stored[_GLOBAL_ENCODING] = stored[_GLOBAL_ENCODING] & ~bit | bit * value
    return replace(layout, stored_header=bytes(stored))


def _record(number: int, payload: bytes) -> Record:
    return Record(struct.pack("<H16sHH32x", 0, PROJECTION, number, len(payload)), payload)
