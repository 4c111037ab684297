"""The lines of an export: their fields, their checksum, and the checks of one that is read."""

import json
import reprlib
import sys
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from metasched.database.engines import storable
from metasched.database.queries import in_utc
from metasched.errors import InputError
from metasched.integers import whole_number
from metasched.records import Role, Status, digest

FORMAT = 1
# Fields of a race's entries that release 0.1 does not know. They are left out where they are empty, and
# have a checksum of their own, so that it still reads these lines.
ADDED_FIELDS = ("back_to_back_seconds", "seconds_by_m")
_LARGEST_INTEGER = 2**31 - 1

Fields = dict[str, Any]
Check = Callable[[str, Any], Any]  # from a field's name and value to its normal form


def _wrong(name: str, expected: str, value: Any) -> InputError:
    return InputError(f"{name} must be {expected}, not {reprlib.repr(value)}")


def _instance(kind: type, expected: str) -> Check:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, kind):
            raise _wrong(name, expected, value)
        return value

    return check


_text, _flag = _instance(str, "text"), _instance(bool, "true or false")
_object, _array = _instance(dict, "an object"), _instance(list, "an array")


def _name(longest: int) -> Check:
    def check(name: str, value: Any) -> Any:
        if len(_text(name, value)) > longest or storable(value) != value:
            raise _wrong(name, f"a name of at most {longest} characters", value)
        return value

    return check


def _one_of(*choices: str) -> Check:
    def check(name: str, value: Any) -> Any:
        if value not in choices:
            raise _wrong(name, f"one of {', '.join(choices)}", value)
        return value

    return check


def _whole(least: int, most: int) -> Check:
    def check(name: str, value: Any) -> int:
        if type(value) is not int:
            raise _wrong(name, "a whole number", value)
        return whole_number(name, value, least, most)

    return check


def _amount(name: str, value: Any) -> float:
    """Tools such as jq write 1.0 as 1."""
    if type(value) not in (int, float) or not 0 <= value <= sys.float_info.max:
        raise _wrong(name, "a number, and not negative", value)
    return float(value)


def _time(name: str, value: Any) -> Any:
    try:
        if 1970 <= (time := moment(value)).year < 3000:
            return time.isoformat()
    except (TypeError, ValueError, OverflowError):
        pass
    raise _wrong(name, "a time such as 2026-01-31T12:00:00+00:00", value)


def moment(text: str) -> datetime:
    return in_utc(datetime.fromisoformat(text))


def _options(name: str, value: Any) -> Any:
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise _wrong(name, "free of NaN and infinity", value) from None
    return _object(name, value)


def _optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def _mapping(check: Check) -> Check:
    return lambda name, value: {
        key: check(f"each value in {name}", each) for key, each in _object(name, value).items()
    }


def _times_by_m(name: str, value: Any) -> Any:
    if not all(m.isascii() and m.isdecimal() and len(m) < 11 for m in _object(name, value)):
        raise _wrong(name, "keyed by values of M", value)
    return _mapping(_amount)(name, value)


def _fields(checks: Mapping[str, Check], line: Mapping[str, Any], prefix: str = "") -> Fields:
    return {name: check(prefix + name, line.get(name)) for name, check in checks.items()}


def _nested(checks: Mapping[str, Check]) -> Check:
    return lambda name, value: _fields(checks, _object(name, value), f"{name}.")


_count, _any_whole = _whole(0, _LARGEST_INTEGER), _whole(-(2**63), 2**63 - 1)
_IDENTITY = {"kind": _one_of("cpu", "cuda"), "model": _text, "arch": _name(32), "cores": _count}
_VENDOR = {"vendor_name": _optional(_text), "vendor_options": _optional(_options)}
_ENTRY = {
    "role": _one_of(*Role),
    "kernel_key": _optional(_name(64)),
    **_VENDOR,
    "seconds": _amount,
    "cold_seconds": _optional(_amount),
    "relative_error": _optional(_amount),
    "verified": _flag,
    "back_to_back_seconds": _optional(_amount),
    "seconds_by_m": _optional(_times_by_m),
}


def without_empty_additions(entry: Fields) -> Fields:
    return {name: value for name, value in entry.items() if value is not None or name not in ADDED_FIELDS}


def _target(name: str, value: Any) -> Any:
    _nested(_IDENTITY)(name, value)
    _mapping(_any_whole)(name, {key: each for key, each in value.items() if key not in _IDENTITY})
    return value


def _entries(name: str, value: Any) -> list[Fields]:
    entries = [without_empty_additions(_nested(_ENTRY)(name, each)) for each in _array(name, value)]
    for entry in entries:
        generated = entry["role"] == Role.GENERATED
        if (entry["kernel_key"] is not None, not entry["vendor_name"]) != (generated, generated):
            raise InputError("a generated entry has a kernel_key, and any other a vendor_name")
    return entries


# Named as the columns that they come from.
ENTRY_FIELDS = tuple(_ENTRY)
RESULT_FIELDS: dict[str, dict[str, Check]] = {
    "trial": {
        "space": _name(64),
        "decisions": _mapping(_any_whole),
        "status": _one_of(*Status),
        "seconds": _optional(_amount),
        "verified": _flag,
        "error": _optional(_text),
        "method": _optional(_text),
        "strategy": _text,
        "versions": _mapping(_text),
        "created_at": _time,
        "trace": _text,
    },
    "race": {
        "trials": _count,
        "method": _text,
        "versions": _mapping(_text),
        "created_at": _time,
        "entries": _entries,
    },
    "library_search": {"library": _text, "tried": _count, **_VENDOR, "created_at": _time},
}
_LINES: dict[str, dict[str, Check]] = {
    "workload": {"workload": _object},
    **{kind: {"workload": _object, "target": _target, **own} for kind, own in RESULT_FIELDS.items()},
}


def _checksums(kind: str, fields: Fields) -> Fields:
    """Against damage and edits; they prove nothing of who wrote the line."""
    found = {"checksum": digest([kind, fields])[:16]}
    if any(name in entry for entry in fields.get("entries", ()) for name in ADDED_FIELDS):
        older = [
            {name: entry[name] for name in entry if name not in ADDED_FIELDS} for entry in fields["entries"]
        ]
        return _checksums(kind, fields | {"entries": older}) | {"full_checksum": found["checksum"]}
    return found


def write_line(kind: str, fields: Fields) -> str:
    line = {"format": FORMAT, "type": kind, **fields, **_checksums(kind, fields)}
    return json.dumps(line, separators=(",", ":")) + "\n"


def read_line(text: str, trusted: bool) -> tuple[str, Fields, bool]:
    """Its type, its fields, and whether it is to be believed. `InputError` gives the reason if it is bad."""
    if text.startswith("["):
        raise InputError("it starts a JSON array, and an export has one object on each line")
    try:
        line = json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise InputError(f"it is not JSON, or is cut short ({cause})") from None
    except (ValueError, RecursionError):
        raise InputError("its JSON has too long a number, or too many levels") from None
    if not isinstance(line, dict) or "type" not in line:
        raise InputError("it is not an object with a type, as `metasched db export` writes")
    if (form := _count("format", line.get("format", FORMAT))) > FORMAT:
        raise InputError(f"it has format {form}, from a newer release; upgrade metasched")
    kind = _one_of(*_LINES)("type", line["type"])
    try:
        fields = _fields(_LINES[kind], line)
        checksums = _checksums(kind, fields)
    except RecursionError:
        raise InputError("its JSON has too many levels") from None
    believed = trusted and "checksum" in line
    if believed and {name: line[name] for name in line if name.endswith("checksum")} != checksums:
        raise InputError("it was damaged or edited after the export; --unverified takes it as it is")
    return kind, fields, believed
