// Shared by the support kernels. cuda_c.py defines the types, the operands and EPILOGUE above this.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

using float16 = __half;
using bfloat16 = __nv_bfloat16;
using float32 = float;
using float64 = double;
using float8_e4m3fn = __nv_fp8_e4m3;
using int8 = signed char;
using int32 = int;
using uint32 = unsigned;
using int64 = long long;
using uint64 = unsigned long long;

template <class T> constexpr bool is_integer = false;
template <> constexpr bool is_integer<int8> = true;
template <> constexpr bool is_integer<int32> = true;
template <> constexpr bool is_integer<uint32> = true;

template <bool first, class A, class B> struct Choice { using Type = B; };
template <class A, class B> struct Choice<true, A, B> { using Type = A; };
template <bool first, class A, class B> using Either = typename Choice<first, A, B>::Type;

// Signed overflow is undefined, and our integers wrap.
template <class T> using Wrapping = Either<is_integer<T>, uint32, T>;

// The short floats convert through float.
template <class T> constexpr bool is_short_float = !is_integer<T> && sizeof(T) < 4;

template <class T, class Stored> __device__ T widen(Stored x) {
  return T(Either<is_short_float<Stored>, float, Stored>(x));
}

template <class Stored, class T> __device__ Stored narrow(T x) {
  return Stored(Either<is_short_float<Stored>, float, Stored>(x));
}

#define GRID_STRIDE(index, count) \
  for (int64 index = int64(blockIdx.x) * blockDim.x + threadIdx.x; index < (count); index += int64(gridDim.x) * blockDim.x)

// A batch of matrices. A step of 0 broadcasts.
struct View {
  void* data;
  int64 batch, rows, columns, batch_step, row_step, column_step;

  __device__ int64 count() const { return batch * rows * columns; }
  __device__ int64 offset(int64 b, int64 i, int64 j) const { return b * batch_step + i * row_step + j * column_step; }
  __device__ int64 offset(int64 index) const {
    return offset(index / columns / rows, index / columns % rows, index % columns);
  }
  template <class T> __device__ T& at(int64 b, int64 i, int64 j) const { return ((T*)data)[offset(b, i, j)]; }
};

struct Operands { View view[OPERAND_COUNT + 1]; };

template <class T> __device__ T epilogue(T x, const T* operand) {
  EPILOGUE
  return x;
}
