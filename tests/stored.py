"""Made-up records for the tests of the database."""

from dataclasses import replace

from metasched import Matmul, Status, Target
from metasched.records import Measurement, Race, RaceEntry, Role, VendorCall

WORKLOAD = Matmul(64, 64, 64, dtype="bf16", layout="nt")
H100 = Target("cuda", "NVIDIA H100 80GB HBM3", "sm_90a", 132, cache_bytes=50 << 20)
H200 = replace(H100, model="NVIDIA H200")
CPU = Target("cpu", "Some CPU", "avx2", 4)
CUBLAS = VendorCall("cuBLAS", Role.DEFAULT)


def add(database, number, seconds, target=H100, workload=WORKLOAD, **options):
    outcome = Measurement(Status.OK, seconds) if seconds else Measurement(Status.TIMEOUT, error="too slow")
    return database.add_trial(
        workload, target, "space", {"number": number}, outcome, trace="[]", strategy="test", **options
    )


def race(database, times, vendor):
    entries = [RaceEntry(seconds, None, 0.0, True, trial_id=record.id) for record, seconds in times]
    stored = Race((*entries, RaceEntry(vendor, 9.0, 0.01, False, vendor=CUBLAS)), "race", 3, {"vendor": "13"})
    database.add_race(WORKLOAD, H100, stored)
    return stored
