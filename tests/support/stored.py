"""Made-up records for the tests of the database."""

import io
from dataclasses import replace

from metasched import Matmul, Status, Target
from metasched.records import LibrarySearch, Measurement, Race, RaceEntry, Role, VendorCall
from metasched.workload.function import Function, Parameter, Use

WORKLOAD = Matmul(64, 64, 64, dtype="bf16", layout="nt")
H100 = Target("cuda", "NVIDIA H100 80GB HBM3", "sm_90a", 132, cache_bytes=50 << 20)
H200 = replace(H100, model="NVIDIA H200")
CPU = Target("cpu", "Some CPU", "avx2", 4)
CUBLAS = VendorCall("cuBLAS", Role.DEFAULT)
FUNCTION = Function("scale", (Parameter("x", "float32", (8,), Use.IN_PLACE),), 8, "0.1", "long IR " * 5000)
SEARCH = LibrarySearch(VendorCall("cuBLASLt #3", Role.SEARCHED, {"algorithm": 3}), 8)
FORMULA = '=HYPERLINK("x"), "é"\nsecond line \u2028 \x1b[31m'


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


def fill(database):
    lucky, steady, _ = add(database, 1, 1e-6), add(database, 2, 2.0), add(database, 3, None)
    race(database, [(lucky, 0.5), (steady, 0.6)], vendor=0.7)
    race(database, [(lucky, 4.0), (steady, 3.0)], vendor=1.5)
    add(database, 4, 0.1, H200, verified=False)
    for number in (1, 2):
        add(database, number, 1.0 * number, CPU, FUNCTION)
    failure = Measurement(Status.CRASH, error=FORMULA)
    fused = Matmul(3, 5, 7, batch=2, epilogue="scale(2,1)+relu", lda=9)
    database.add_trial(fused, CPU, "@space", {"a": -1}, failure, trace="[1]", strategy=" -2+3")
    database.add_library_search(WORKLOAD, H100, "13.1", SEARCH)
    database.add_library_search(WORKLOAD, H100, "13.0", LibrarySearch(None, 0))
    return database


def exported(database, **options):
    database.export_records(text := io.StringIO(newline=""), **options)
    return text.getvalue()


def take(database, text, **options):
    return database.import_records(io.BytesIO(text.encode() if isinstance(text, str) else text), **options)
