"""TVM's IR as a JSON graph, in which nodes name their children by index."""

import functools
import json
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi

from metasched.errors import TuningError

Node = dict[str, Any]

_LISTS = ("ffi.Array", "ffi.Map", "ffi.List", "ffi.Dict")
_PLAIN_FIELDS = ("int", "bool", "float", "DataType")


def _type_info(type_key: str) -> Any:
    """tvm-ffi has no public way to list a type's fields. This is our only use of a private name of it."""
    name = "_lookup_or_register_type_info_from_type_key"
    if not hasattr(tvm_ffi.core, name):
        raise TuningError(f"this apache-tvm-ffi lacks {name}; pip install 'apache-tvm-ffi==0.1.14.post1'")
    return getattr(tvm_ffi.core, name)(type_key)


@functools.cache
def _child_fields(type_key: str) -> frozenset[str]:
    """A field that is a number holds it; any other holds an index, which looks the same."""
    names, info = set(), _type_info(type_key)
    while info is not None:
        schemas = {field.name: json.loads(field.metadata["type_schema"]) for field in info.fields or ()}
        names |= {name for name, schema in schemas.items() if schema["type"] not in _PLAIN_FIELDS}
        info = info.parent_type_info
    return frozenset(names)


def canonical_json(value: Any) -> str:
    """The same text wherever the IR was written, and whichever of its equal parts are one object."""
    graph = json.loads(tvm.ir.save_json(value))
    old = graph["nodes"]
    new: list[Node] = [{"type": "None"}]
    by_content, by_index = {json.dumps(new[0]): 0}, dict[int, int]()

    def children(node: Node) -> dict[Any, int]:
        data = node.get("data")
        if node["type"] in _LISTS:
            return dict(enumerate(data or ()))
        fields = _child_fields(node["type"]) - {"span"} if isinstance(data, dict) else ()
        return {name: index for name, index in data.items() if name in fields} if fields and data else {}

    # With a stack, because an expression can be deeper than Python may recurse.
    pending = [graph["root_index"]]
    while pending:
        if (index := pending.pop()) in by_index:
            continue
        node = old[index]
        below = children(node)
        if waiting := [child for child in below.values() if child not in by_index]:
            pending += [index, *reversed(waiting)]
            continue
        for place, child in below.items():
            node["data"][place] = by_index[child]
        if isinstance(node.get("data"), dict) and "span" in node["data"]:
            node["data"]["span"] = 0
        # Two variables of one name are still two.
        content = f"variable {index}" if node["type"] == "ir.Var" else json.dumps(node)
        by_index[index] = by_content.setdefault(content, len(new))
        if by_index[index] == len(new):
            new.append(node)
    return json.dumps({"root_index": by_index[graph["root_index"]], "nodes": new}, separators=(",", ":"))


def private_copy(module: Any) -> Any:
    """It shares no node with the original, and any number of schedules may start from it."""
    copy = tvm.ir.load_json(tvm.ir.save_json(module))
    # A schedule edits in place any loop or block that has one reference, even if a parent of it has two.
    copy.held_statements = []
    tvm_ffi.structural_walk(copy["main"].body, (tvm.tirx.Stmt, copy.held_statements.append))
    return copy


def edited(value: Any, type_key: str, edit: Callable[[dict[str, Any]], None]) -> Any:
    """A copy, after `edit` has changed the fields of every node of one type."""
    graph = json.loads(tvm.ir.save_json(value))
    for node in graph["nodes"]:
        if node["type"] == type_key:
            edit(node["data"])
    return tvm.ir.load_json(json.dumps(graph))
