// Linked into every CPU kernel, so that it runs without TVM: makes the kernel a function of Python's.
// A call through ctypes, with the addresses of NumPy arrays read in Python, would take 5 µs longer.
#include "cpu_abi.h"
#include "cpu_threads.h"

// From Python's stable ABI, which saves needing its headers.
typedef struct Object Object;
typedef struct { void* data; void* rest[15]; } Buffer;
typedef struct { const char* name; void* function; int flags; const char* help; } Method;
enum { WITH_STRIDES = 0x18, FAST_CALL = 0x80 };
int PyObject_CheckBuffer(Object*), PyObject_GetBuffer(Object*, Buffer*, int);
void PyBuffer_Release(Buffer*), PyEval_RestoreThread(void*);
void *PyLong_AsVoidPtr(Object*), *PyEval_SaveThread(void);
char* PyBytes_AsString(Object*);
Object *PyLong_FromLong(long), *PyCFunction_NewEx(Method*, Object*, Object*);

// `_Settings` in cpu.py.
typedef struct { Packed* kernel; int32_t pointers, threads; int64_t alignment; OpenMp openmp; } Settings;

enum { UNALIGNED = 1 };

// The first arguments are arrays or addresses, and the rest are extents. Returns 0 once the kernel has run.
static Object* call(Object* self, Object** given, intptr_t count) {
  const Settings* settings = (const Settings*)PyBytes_AsString(self);
  Value arguments[count], result = {0};
  uintptr_t address_bits = 0;
  for (int place = 0; place < count; place++) {
    Buffer buffer;
    if (!PyObject_CheckBuffer(given[place])) {
      buffer.data = PyLong_AsVoidPtr(given[place]);
    } else if (PyObject_GetBuffer(given[place], &buffer, WITH_STRIDES)) {
      return 0;
    } else {
      PyBuffer_Release(&buffer);  // the caller keeps the array alive
    }
    if (place < settings->pointers) {
      arguments[place] = (Value)POINTER(buffer.data);
      address_bits |= (uintptr_t)buffer.data;
    } else {
      arguments[place] = (Value)INTEGER((intptr_t)buffer.data);
    }
  }
  if (address_bits % settings->alignment) return PyLong_FromLong(UNALIGNED);
  caller.threads = settings->threads;
  caller.openmp = settings->openmp.parallel ? &settings->openmp : 0;
  void* interpreter = PyEval_SaveThread();
  const int status = settings->kernel(0, arguments, count, &result);
  PyEval_RestoreThread(interpreter);
  return PyLong_FromLong(status ? -1 : 0);
}

Object* metasched_function(Object* settings) {
  static Method method = {"kernel", call, FAST_CALL, 0};
  return PyCFunction_NewEx(&method, settings, 0);
}

void* __TVMBackendParallelLaunch = metasched_parallel;
