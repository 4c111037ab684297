// What a CPU kernel expects of TVM's runtime, but for threads: its calling convention and temporary memory.
#include <stdint.h>
#include <stdlib.h>

typedef struct {
  int32_t kind, unused;
  union { int64_t integer; const void* pointer; };
} Value;
typedef int Packed(void* self, Value* arguments, int32_t count, Value* result);
#define INTEGER(value) {.kind = 1, .integer = value}
#define POINTER(value) {.kind = 4, .pointer = value}

// A parallel loop is a task that does one share of the iterations.
typedef struct { void* barrier; int32_t size; } Team;
typedef int Task(int share, Team* team, void* closure);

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

void* __TVMBackendAllocWorkspace = allocate;
void* __TVMBackendFreeWorkspace = release;

// A kernel also returns a status, which is what callers get.
void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {}
void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message) {}
