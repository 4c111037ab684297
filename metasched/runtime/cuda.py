"""Launches a compiled kernel through the CUDA driver. Neither TVM nor PyTorch is needed."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cuda.bindings import driver

from metasched.errors import DeviceError
from metasched.runtime.artifact import ROWS, WORKSPACE, Artifact, Launch, TensorMap
from metasched.runtime.cuda_driver import CudaModule, call


class CudaExecutable:
    def __init__(self, artifact: Artifact) -> None:
        self.name, self.workspace_bytes = artifact.name, artifact.workspace_bytes
        self._artifact = artifact
        self._module = CudaModule(artifact.binary)
        self._functions = [self._module.function(launch.kernel) for launch in artifact.launches]
        self._temporaries = artifact.temporaries
        self._launchers: dict[tuple[str, ...], Callable[..., None]] = {}
        # Past 48 KiB, a kernel must ask for its shared memory.
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for function, launch in zip(self._functions, artifact.launches, strict=True):
            call(driver.cuFuncSetAttribute, function, limit, launch.shared_bytes)

    def bind(self, addresses: Mapping[str, int], stream: int = 0) -> Callable[[], None]:
        if (names := tuple(addresses)) not in self._launchers:
            self._launchers[names] = self.launcher(names)
        return functools.partial(self._launchers[names], stream, *addresses.values())

    def launcher(self, names: Sequence[str]) -> Callable[..., None]:
        """A call that takes a stream and then the values of `names`, which may differ each time."""
        artifact, offsets, lock = self._artifact, list(self._temporaries.values()), threading.Lock()
        places = {name: place for place, name in enumerate((*names, *self._temporaries))}
        slots, write = (ctypes.c_uint64 * len(places))(), struct.Struct(f"{len(places)}Q").pack_into
        maps, tables = [], []
        for launch in artifact.launches:
            tables.append(table := (ctypes.c_void_p * len(launch.arguments))())
            for position, name in enumerate(launch.arguments):
                if found := artifact.tensor_maps.get(name):
                    rows = places[ROWS] if found.run_time_rows else None
                    maps.append((table, position, found, places[found.buffer], rows))
                else:
                    table[position] = ctypes.addressof(slots) + 8 * places[name]

        @functools.lru_cache(maxsize=64)
        def launches_on(stream: int) -> list[tuple[Any, Any, int]]:
            configurations = (_configuration(launch, stream) for launch in artifact.launches)
            return list(zip(configurations, self._functions, map(ctypes.addressof, tables), strict=True))

        def run(stream: int, *values: int) -> None:
            if offsets:
                values += tuple(values[places[WORKSPACE]] + at for at in offsets)
            with lock:  # the driver has copied the arguments once a launch returns
                write(slots, 0, *values)
                alive = []
                for table, position, found, buffer, rows in maps:
                    alive.append(
                        encoded := _encode(found, values[buffer], 0 if rows is None else values[rows])
                    )
                    table[position] = encoded.getPtr()
                for configuration, function, arguments in launches_on(stream):
                    if status := driver.cuLaunchKernelEx(configuration, function, arguments, 0)[0]:
                        raise DeviceError(f"cuLaunchKernelEx failed with {status.name}")

        return run

    def close(self) -> None:
        self._module.close()


@functools.lru_cache(maxsize=4096)
def _configuration(launch: Launch, stream: int) -> Any:
    attributes = []
    if launch.cluster > 1:
        cluster = driver.CUlaunchAttribute()
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = cluster.value.clusterDim
        size.x, size.y, size.z = launch.cluster, 1, 1
        attributes.append(cluster)
    if launch.dependent:
        dependent = driver.CUlaunchAttribute()
        dependent.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        dependent.value.programmaticStreamSerializationAllowed = 1
        attributes.append(dependent)
    configuration = driver.CUlaunchConfig()
    configuration.gridDimX, configuration.gridDimY, configuration.gridDimZ = launch.grid
    configuration.blockDimX, configuration.blockDimY, configuration.blockDimZ = launch.block
    configuration.sharedMemBytes = launch.shared_bytes
    configuration.hStream = driver.CUstream(stream)
    if attributes:
        configuration.attrs, configuration.numAttrs = attributes, len(attributes)
    return configuration


@functools.lru_cache(maxsize=4096)
def _encode(tensor_map: TensorMap, address: int, run_time_rows: int) -> Any:
    """Kept, because a weight stays where it is while the other operands move."""
    extents = list(tensor_map.extents)
    extents[1] = run_time_rows or extents[1]
    return call(
        driver.cuTensorMapEncodeTiled,
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{tensor_map.element_type}"),
        len(tensor_map.extents),
        address + tensor_map.offset,
        [driver.cuuint64_t(extent) for extent in extents],
        [driver.cuuint64_t(stride) for stride in tensor_map.strides],
        [driver.cuuint32_t(extent) for extent in tensor_map.box],
        [driver.cuuint32_t(1) for _ in tensor_map.box],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, tensor_map.swizzle_name),
        getattr(driver.CUtensorMapL2promotion, tensor_map.promotion_name),
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # zeros
    )
