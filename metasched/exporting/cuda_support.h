// Loads and launches cubins. The driver is opened at the first call, so the library links and loads without it.
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>

#define TRY(call) do { CUresult status = (call); if (status) return status; } while (0)
#define EMBED(name, file) \
  __asm__(".pushsection .rodata\n.balign 64\n" #name ": .incbin \"" file "\"\n.popsection"); \
  extern const char name[] __attribute__((visibility("hidden")))

// cuda.h renames functions to their latest versions, so a name is expanded before it is quoted.
#define QUOTED(name) #name
#define DRIVER_FUNCTIONS(DO) \
  DO(cuFuncSetAttribute) DO(cuKernelGetFunction) DO(cuLaunchKernelEx) \
  DO(cuLibraryGetKernel) DO(cuLibraryLoadData) DO(cuTensorMapEncodeTiled)
#define DECLARE(name) __typeof__(name)* name;
#define FIND(name) found = found && (driver.name = dlsym(library, QUOTED(name)));

static struct { DRIVER_FUNCTIONS(DECLARE) } driver;
static CUresult driver_status;

static void find_driver(void) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  int found = library != 0;
  DRIVER_FUNCTIONS(FIND)
  driver_status = found ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

static CUresult open_driver(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, find_driver);
  return driver_status;
}

typedef struct { const char* image; CUlibrary loaded; } Cubin;
typedef struct { const char* kernel; unsigned grid[3], block[3], cluster, shared_bytes, dependent; } Launch;

static CUresult load_once(Cubin* cubin) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&lock);
  CUresult status = cubin->loaded ? 0 : driver.cuLibraryLoadData(&cubin->loaded, cubin->image, 0, 0, 0, 0, 0, 0);
  pthread_mutex_unlock(&lock);
  return status;
}

static CUresult encode(CUtensorMap* map, CUtensorMapDataType type, void* address, cuuint64_t* extents,
                       cuuint64_t* strides, cuuint32_t* box, CUtensorMapSwizzle swizzle,
                       CUtensorMapL2promotion promotion) {
  TRY(open_driver());
  return driver.cuTensorMapEncodeTiled(map, type, 3, address, extents, strides, box, (cuuint32_t[]){1, 1, 1},
                                       CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
                                       CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

static CUresult launch(Cubin* cubin, Launch plan, void** arguments, void* stream) {
  CUkernel kernel;
  CUfunction function;
  TRY(open_driver());
  TRY(load_once(cubin));
  TRY(driver.cuLibraryGetKernel(&kernel, cubin->loaded, plan.kernel));
  TRY(driver.cuKernelGetFunction(&function, kernel));
  // Past 48 KiB, a kernel must ask for its shared memory.
  TRY(driver.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, plan.shared_bytes));

  CUlaunchAttribute attributes[2];
  unsigned count = 0;
  if (plan.cluster > 1) {
    attributes[count++] = (CUlaunchAttribute){
        .id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {plan.cluster, 1, 1}};
  }
  if (plan.dependent) {
    attributes[count++] = (CUlaunchAttribute){
        .id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        .value.programmaticStreamSerializationAllowed = 1};
  }
  CUlaunchConfig configuration = {plan.grid[0], plan.grid[1], plan.grid[2], plan.block[0], plan.block[1],
                                  plan.block[2], plan.shared_bytes, stream, attributes, count};
  return driver.cuLaunchKernelEx(&configuration, function, arguments, 0);
}
