"""The list: each line is `SOURCE TARGET`, or a JSON object of `regcli.align`'s keywords."""

from __future__ import annotations

import codecs
import difflib
import hashlib
import json
import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, NamedTuple

from regcli.core.errors import InputError
from regcli.core.options import NAMED_STARTS
from regcli.io.files import DESCRIPTORS, about, input_files, reading_errors

# The keys that can name a file which a line reads, or which it writes.
INPUT_KEYS = ("source", "target", "weights", "source_conf", "target_conf", "init", "intrinsics")
OUTPUT_KEYS = ("output", "report", "residuals", "aligned", "plot")


class _Type(NamedTuple):
    """What JSON a key takes. The types are exact, so that `true` is not a number."""

    types: tuple[type, ...]
    in_words: str


_STRING = _Type((str,), "a string")
_NUMBER = _Type((int, float), "a number")
_INTEGER = _Type((int,), "a whole number")
_BOOLEAN = _Type((bool,), "true or false")
_NUMBER_OR_AUTO = _Type((int, float, str), 'a number or "auto"')
_STRING_OR_ARRAY = _Type((str, list), "a string or an array of numbers")

KEY_TYPES = {
    **dict.fromkeys(INPUT_KEYS + OUTPUT_KEYS, _STRING),
    **dict.fromkeys(("pairing", "model", "scale_rule", "up", "loss", "method"), _STRING),
    **dict.fromkeys(("device", "format", "columns", "decimal"), _STRING),
    **dict.fromkeys(("init", "intrinsics"), _STRING_OR_ARRAY),
    **dict.fromkeys(("scale", "tol", "depth_scale", "min_confidence"), _NUMBER),
    **dict.fromkeys(("delta", "voxel", "max_distance"), _NUMBER_OR_AUTO),
    **dict.fromkeys(("max_iters", "seed", "bin_columns"), _INTEGER),
    **dict.fromkeys(("yaw_only", "force"), _BOOLEAN),
    "scale_range": _Type((list,), "[LO, HI]"),
    "crop": _Type((list,), "[XMIN, YMIN, ZMIN, XMAX, YMAX, ZMAX]"),
    "range": _Type((list,), "[MIN, MAX]"),
    "id": _Type((str, int), "a string or a whole number"),
}


@dataclass(frozen=True)
class Line:
    number: int
    digest: str  # of the text and the command's flags; `--resume` recognises a line by it
    keywords: dict[str, Any] = field(default_factory=dict)
    id: str | int | None = None
    problem: str | None = None  # why it cannot be run
    warnings: tuple[str, ...] = ()  # for its report

    def paths(self, keys: tuple[str, ...]) -> list[str]:
        """The values of those keys that are given as strings."""
        return [self.keywords[key] for key in keys if isinstance(self.keywords.get(key), str)]


class FileUse(NamedTuple):
    """The real paths of the files that a line uses."""

    reads: set[str]
    writes: set[str]

    @classmethod
    def of(cls, line: Line) -> FileUse:
        inputs = line.paths(INPUT_KEYS)
        if line.keywords.get("init") in NAMED_STARTS:
            inputs.remove(line.keywords["init"])
        # The file of a FILE:KEY may not exist yet, so a name with a colon counts both ways.
        inputs += [name.rpartition(":")[0] for name in inputs if ":" in name]
        reads = {os.path.realpath(file) for path in inputs for file in input_files(path)}
        writes = {os.path.realpath(path) for path in line.paths(OUTPUT_KEYS)}
        return cls(reads, writes)


def open_list(path: str) -> BinaryIO:
    with about(path):
        if path == "-" and sys.stdin is None:
            raise InputError("it is closed; pipe a list in, or name one")
        with reading_errors():
            # Not sys.stdin itself: Python aborts on exit if a thread is still waiting on that.
            file = open(os.dup(0) if path == "-" else path, "rb")  # noqa: SIM115
        if file.seekable() and _looks_like_a_cloud(file.peek()):
            file.close()
            raise InputError(
                "this is not a list; give UTF-8 text with `SOURCE TARGET` on each line"
            )
        return file


def _looks_like_a_cloud(head: bytes) -> bool:
    return b"\0" in head or head.startswith((b"ply\n", b"ply\r\n"))


def read_lines(file: BinaryIO, defaults: dict[str, Any]) -> Iterator[Line]:
    """Every line but blanks and comments, each as soon as it arrives. Closes `file` at its end."""
    # Stored results hold these digests, so what is hashed must never change. The device is left
    # out, so that a run can be resumed on another.
    hashed = {key: value for key, value in defaults.items() if key != "device"}
    flags = json.dumps(hashed, sort_keys=True).encode()
    with file:
        for number, raw in enumerate(file, 1):
            text = raw.removeprefix(codecs.BOM_UTF8).lstrip().rstrip(b"\r\n")
            if text and not text.startswith(b"#"):
                digest = hashlib.sha256(flags + text).hexdigest()[:16]
                yield _parse(Line(number, digest), os.fsdecode(text), defaults)


def _parse(line: Line, text: str, defaults: dict[str, Any]) -> Line:
    """`line` filled in from `text`. A bad one keeps what was understood, for its report."""
    try:
        given = _from_json(text) if text.startswith("{") else _from_words(text)
        if type(given.get("id")) in KEY_TYPES["id"].types:
            line = replace(line, id=given.pop("id"))
        for key, value in given.items():
            _check(key, value)
        keywords = defaults | {key: value for key, value in given.items() if value is not None}
        line = replace(line, keywords=keywords)
        for role in ("source", "target"):
            if role not in keywords:
                raise InputError(f'there is no "{role}"; name both "source" and "target"')
        return line
    except InputError as error:
        return replace(line, problem=str(error))


def _from_words(text: str) -> dict[str, Any]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"{str(error).lower()}; quote names as in a shell") from None
    if len(words) != 2:
        raise InputError(
            f"expected SOURCE TARGET, and found {len(words)} word(s); "
            "quote a name that has spaces, and use a JSON object for options"
        )
    return {"source": words[0], "target": words[1]}


def _from_json(text: str) -> dict[str, Any]:
    try:
        return json.loads(text, object_pairs_hook=_as_keywords)
    except InputError:  # it is a ValueError too
        raise
    except json.JSONDecodeError as error:
        cause = f"{error.msg}, column {error.colno}"
    except (ValueError, RecursionError):  # too many digits, or nested too deeply
        cause = "it is too large"
    raise InputError(
        f"not valid JSON ({cause}); put one whole object on each line, as `jq -c` does"
    )


def _as_keywords(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A key may be spelled as the flag is, with hyphens."""
    keywords: dict[str, Any] = {}
    for spelling, value in pairs:
        key = spelling.replace("-", "_")
        if key in keywords:
            raise InputError(f'"{key}" is given twice; keep one')
        keywords[key] = value
    return keywords


def _check(key: str, value: Any) -> None:
    if key not in KEY_TYPES:
        advice = "the keys are the flags of `regcli align`"
        if similar := difflib.get_close_matches(key, KEY_TYPES, 1):
            advice = f'did you mean "{similar[0]}"?'
        raise InputError(f'there is no option "{key}"; {advice}')
    if value is None:
        return
    if not _has_right_type(key, value):
        raise InputError(f'"{key}" must be {KEY_TYPES[key].in_words}, and not {_shown(value)}')
    if key in INPUT_KEYS + OUTPUT_KEYS and isinstance(value, str):
        _check_path(key, value)


def _has_right_type(key: str, value: Any) -> bool:
    if type(value) not in KEY_TYPES[key].types:
        return False
    if not isinstance(value, list):
        return True
    if key == "scale_range":
        return _all_numbers(value)
    return bool(value) and (_all_numbers(value) or _is_matrix(value))


def _all_numbers(values: list[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def _is_matrix(rows: list[Any]) -> bool:
    return all(
        isinstance(row, list) and len(row) == len(rows[0]) and _all_numbers(row) for row in rows
    )


def _check_path(key: str, path: str) -> None:
    if not _is_file_name(path):
        raise InputError(f'"{key}" cannot be {_shown(path)}; name a file')
    if path == "-" or path.startswith("-:") or os.path.abspath(path).startswith(DESCRIPTORS):
        raise InputError(
            f'"{key}" cannot be {path}: standard input and output are the batch\'s own; name a file'
        )


def _is_file_name(text: str) -> bool:
    try:
        return bool(text) and b"\0" not in os.fsencode(text)
    except UnicodeError:
        return False


def _shown(value: Any) -> str:
    return json.dumps(value)[:60]
