// All that a CPU kernel needs of TVM's runtime: its calling convention, threads and temporary memory.
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>

typedef struct {
  int32_t kind, unused;
  union { int64_t integer; const void* pointer; };
} Value;
typedef int Packed(void* self, Value* arguments, int32_t count, Value* result);
#define INTEGER(value) {.kind = 1, .integer = value}
#define POINTER(value) {.kind = 4, .pointer = value}

typedef struct { void* barrier; int32_t size; } Team;

static int run_in_parallel(int (*task)(int, Team*, void*), void* closure, int wanted) {
  int status = 0;
#pragma omp parallel reduction(| : status)
  {
    Team team = {0, omp_get_num_threads()};
    status |= task(omp_get_thread_num(), &team, closure);
  }
  return status;
}

// malloc keeps a freed block for the next call, where aligned_alloc would often fault in new pages.
static void* allocate(int device_type, int device, uint64_t bytes, int type_code, int type_bits) {
  char* block = malloc(bytes + 64);
  if (!block) return 0;
  void** aligned = (void**)(((uintptr_t)block + 64) & -64);
  aligned[-1] = block;
  return aligned;
}

static int release(int device_type, int device, void** aligned) {
  free(aligned[-1]);
  return 0;
}

void* __TVMBackendParallelLaunch = run_in_parallel;
void* __TVMBackendAllocWorkspace = allocate;
void* __TVMBackendFreeWorkspace = release;

// A kernel also returns a status, which is what callers get.
void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {}
void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message) {}
