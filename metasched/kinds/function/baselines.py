"""No library has a user's function, so its baseline is the function as it was written."""

import functools

from metasched.errors import BuildError, summary
from metasched.records import Role, VendorCall
from metasched.runtime.artifact import Artifact
from metasched.runtime.executable import Executable, load_executable
from metasched.target import Target
from metasched.workload import Function

LABEL, SPACE = "Unscheduled", "unscheduled"


def default_calls(workload: Function, target: Target) -> list[VendorCall]:
    return [VendorCall(SPACE, Role.DEFAULT)]


def pytorch_call(workload: Function) -> None:
    return None


def may_serve(workload: Function, target: Target) -> bool:
    return True


def searched_calls(workload: Function, target: Target) -> list[VendorCall]:
    return []


def padded(workload: Function, target: Target) -> None:
    return None


def load(call: VendorCall, workload: Function, target: Target) -> Executable:
    return load_executable(_built(workload, target), workload, target)


@functools.lru_cache(maxsize=1)
def _built(workload: Function, target: Target) -> Artifact:
    from metasched.compiler.builder import Builder

    try:
        return Builder().build(workload, target, SPACE, {})
    except (RuntimeError, TypeError, ValueError) as error:
        raise BuildError(f"the unscheduled function does not compile: {summary(error)}") from error
