"""The list: each line is `SOURCE TARGET`, or a JSON object of `regcli.align`'s keywords."""

from __future__ import annotations

import difflib
import hashlib
import json
import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

from regcli.core.errors import InputError
from regcli.io.files import DESCRIPTORS, about, reading_errors

READ = ("source", "target", "weights", "source_conf", "target_conf", "init", "intrinsics")
WRITTEN = ("output", "report", "residuals", "aligned", "plot")
HINTS = ("columns", "decimal", "bin_columns", "intrinsics", "depth_scale")

_WORDS = (
    "pairing",
    "model",
    "scale_rule",
    "up",
    "loss",
    "method",
    "device",
    "format",
    "columns",
    "decimal",
)
_KINDS: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys((*READ, *WRITTEN, *_WORDS), ((str,), "a string")),
    **dict.fromkeys(("init", "intrinsics"), ((str, list), "a string or an array of numbers")),
    **dict.fromkeys(("scale", "tol", "depth_scale"), ((int, float), "a number")),
    **dict.fromkeys(("delta", "voxel", "max_distance"), ((int, float, str), 'a number or "auto"')),
    **dict.fromkeys(("max_iters", "seed", "bin_columns"), ((int,), "a whole number")),
    **dict.fromkeys(("yaw_only", "force"), ((bool,), "true or false")),
    "scale_range": ((list,), "[LO, HI]"),
    "id": ((str, int), "a string or a whole number"),
}


@dataclass(frozen=True)
class Line:
    number: int
    digest: str  # of the text and the command's flags: what `--resume` knows a line by
    keywords: dict[str, Any] = field(default_factory=dict)
    id: str | int | None = None
    problem: str | None = None  # why it cannot be run

    def paths(self, keys: tuple[str, ...]) -> list[str]:
        return [value for key in keys if isinstance(value := self.keywords.get(key), str)]


def open_list(path: str) -> BinaryIO:
    with about(path):
        if path == "-" and sys.stdin is None:
            raise InputError("it is closed; pipe a list in, or name one")
        with reading_errors():
            # Not sys.stdin itself: Python aborts on exit if a thread is still waiting on that.
            file = open(os.dup(0) if path == "-" else path, "rb")  # noqa: SIM115
        if file.seekable() and (
            b"\0" in (head := file.peek()) or head.startswith((b"ply\n", b"ply\r\n"))
        ):
            file.close()
            raise InputError(
                "this is not a list; give UTF-8 text with `SOURCE TARGET` on each line"
            )
        return file


def read_lines(file: BinaryIO, defaults: dict[str, Any]) -> Iterator[Line]:
    """Every line but blanks and comments, each as soon as it has arrived. Closes `file` at its end."""
    flags = json.dumps(
        {key: value for key, value in defaults.items() if key != "device"}, sort_keys=True
    ).encode()
    with file:
        for number, raw in enumerate(file, 1):
            raw = raw.removeprefix(b"\xef\xbb\xbf").lstrip().rstrip(b"\r\n")
            if raw and not raw.startswith(b"#"):
                yield _parse(
                    Line(number, hashlib.sha256(flags + raw).hexdigest()[:16]),
                    os.fsdecode(raw),
                    defaults,
                )


def _parse(line: Line, text: str, defaults: dict[str, Any]) -> Line:
    try:
        given = _from_json(text) if text.startswith("{") else _from_words(text)
        if type(given.get("id")) in _KINDS["id"][0]:
            line = replace(line, id=given.pop("id"))
        for key, value in given.items():
            _check(key, value)
        line = replace(
            line,
            keywords=defaults | {key: value for key, value in given.items() if value is not None},
        )
        if missing := [role for role in ("source", "target") if role not in line.keywords]:
            raise InputError(f'there is no "{missing[0]}"; name both "source" and "target"')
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
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        given: dict[str, Any] = {}
        for key, value in pairs:
            if (key := key.replace("-", "_")) in given:
                raise InputError(f'"{key}" is given twice; keep one')
            given[key] = value
        return given

    try:
        return json.loads(text, object_pairs_hook=once_each)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        why = (
            f"{error.msg}, column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else "it is too large"
        )
        raise InputError(
            f"not valid JSON ({why}); put one whole object on each line, as `jq -c` does"
        ) from None


def _check(key: str, value: Any) -> None:
    if key not in _KINDS:
        near = difflib.get_close_matches(key, _KINDS, 1)
        advice = (
            f'did you mean "{near[0]}"?' if near else "the keys are the flags of `regcli align`"
        )
        raise InputError(f'there is no option "{key}"; {advice}')
    if value is None:
        return
    kinds, wanted = _KINDS[key]
    if type(value) not in kinds or (
        isinstance(value, list) and not _is_numbers(value, key != "scale_range")
    ):
        raise InputError(f'"{key}" must be {wanted}, and not {json.dumps(value)[:60]}')
    if key in (*READ, *WRITTEN) and isinstance(value, str):
        if not _is_name(value):
            raise InputError(f'"{key}" cannot be {json.dumps(value)[:60]}; name a file')
        if value == "-" or value.startswith("-:") or os.path.abspath(value).startswith(DESCRIPTORS):
            raise InputError(
                f'"{key}" cannot be {value}: standard input and output are the batch\'s own; name a file'
            )


def _is_numbers(values: list[Any], or_rows: bool) -> bool:
    if or_rows and all(isinstance(row, list) and len(row) == len(values[0]) for row in values):
        return bool(values) and all(_is_numbers(row, False) for row in values)
    return all(type(value) in (int, float) for value in values)


def _is_name(text: str) -> bool:
    try:
        return bool(text) and b"\0" not in os.fsencode(text)
    except UnicodeError:
        return False
