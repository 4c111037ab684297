"""Made-up records, for the tests of what shows them."""

from metasched import Status, Target
from metasched.records import Measurement, Race, RaceEntry, Role, VendorCall
from metasched.workload.function import Function, Parameter, Use

H100 = Target("cuda", "NVIDIA H100 80GB HBM3", "sm_90a", 132, cache_bytes=50 << 20, shared_bytes=227 << 10)


def function_workload(name="softmax"):
    parameters = (
        Parameter("x", "float32", (64, 64), Use.INPUT),
        Parameter("y", "float32", (64, 64), Use.OUTPUT),
    )
    return Function(name, parameters, 20480, "0.0", "{}")


def store(database, workload, outcomes, vendor=None, target=H100, text="made-up"):
    """An outcome is a time or a kind of failure. With a `vendor` time, the fastest trial races against it."""
    records = []
    for number, outcome in enumerate(outcomes):
        failed = isinstance(outcome, str)
        found = Measurement(Status(outcome), error=text) if failed else Measurement(Status.OK, outcome)
        records.append(
            database.add_trial(workload, target, text, {text: number}, found, trace="[]", strategy=text)
        )
    if vendor:
        best = min((record for record in records if record.seconds), key=lambda record: record.seconds)
        ours = RaceEntry(best.seconds, None, 0.0, True, trial_id=best.id)
        theirs = RaceEntry(vendor, None, 0.0, True, vendor=VendorCall("cuBLAS", Role.DEFAULT))
        database.add_race(workload, target, Race((ours, theirs), text, len(records), {}))
    return records
