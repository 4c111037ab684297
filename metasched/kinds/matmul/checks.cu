// Inputs, the reference product and the comparison, all on the GPU. common.cu and measure/checks.cu come before this.
using Sum = Either<is_integer<Input>, uint32, double>;          // integers wrap, as the kernels' do
using Exact = Either<is_integer<Computed>, Computed, double>;  // the reference's epilogue

struct Draw { double limit, density; int integers, is_signed, mirror; };

__device__ double unit(uint64 bits) { return (bits >> 11) * 0x1p-53; }

// A value depends on its address alone, so that matrices which share memory agree.
template <class T> __device__ void fill(View view, Draw draw, uint64 seed) {
  GRID_STRIDE(index, view.count()) {
    const int64 offset = view.offset(index), half = view.columns / 2;
    // With a mirror the columns run along K: 0 in its first half, 1 in the second, 2 for an odd one out.
    const int64 side = !draw.mirror ? 0 : half ? index % view.columns / half : 2;
    const uint64 first = scramble((view.offset(index - (side == 1) * half) + 1) * 0x9E3779B97F4A7C15ull + scramble(seed)), second = scramble(first);
    double value = draw.integers ? floor(unit(first) * draw.limit) + 1 : unit(first) * draw.limit;
    if (draw.is_signed && second & 1) value = -value;
    if (!draw.is_signed && !draw.integers) value = (value + draw.limit) / 2;
    if (side) value *= side == 1 ? draw.mirror : 0;
    ((T*)view.data)[offset] = narrow<T>(unit(second) < draw.density ? value : 0.0);
  }
}

extern "C" __global__ void fill_input(View view, Draw draw, uint64 seed) { fill<Input>(view, draw, seed); }
extern "C" __global__ void fill_output(View view, Draw draw, uint64 seed) { fill<Output>(view, draw, seed); }
#if SCALES  // a search waits for this file to compile
extern "C" __global__ void fill_scale(View view, Draw draw, uint64 seed) { fill<float>(view, draw, seed); }
#endif

#if NORM
struct RowFactors { double each[4]; };

extern "C" __global__ void scale_rows(View a, RowFactors factors) {
  GRID_STRIDE(index, a.count()) {
    Input& x = ((Input*)a.data)[a.offset(index)];
    x = narrow<Input>(widen<double>(x) * factors.each[index / a.columns % 4]);
  }
}

extern "C" __global__ void inverse_rms(View a, double epsilon, double* scales) {
  GRID_STRIDE(i, a.rows) {
    double squares = 0;
    for (int64 r = 0; r < a.columns; ++r) squares += widen<double>(a.at<Input>(0, i, r)) * widen<double>(a.at<Input>(0, i, r));
    scales[i] = 1 / sqrt(squares / a.columns + epsilon);
  }
}
#endif

// For float64 inputs, the rounding errors of every product and sum are carried beside the total.
template <class T> __device__ void add_product(T& total, T& lost, T a, T b) {
  if constexpr (sizeof(Input) == 8) {
    const double product = __dmul_rn(a, b), sum = __dadd_rn(total, product), kept = sum - total;
    lost += fma(a, b, -product) + ((total - (sum - kept)) + (product - kept));
    total = sum;
  } else {
    total += a * b;
  }
}

// Block scales lie as [rows / height, K / 128]. A product that has none passes an empty view.
__device__ Sum scaled(Sum x, const View& scales, int height, int64 row, int64 r) {
  return scales.data ? Sum(x * scales.at<float>(0, row / height, r / 128)) : x;
}

template <class T> __device__ T gated(T x, T up) {
  GATE
  return x;
}

struct Factor { View values, scales; };
struct Factors { Factor a, weights[2]; };  // A is [M,K]. B, and the `up` of a gate, are [K,N]

// A block of 256 threads takes 64 x 64 outputs at a time. Without a norm, `norm` is null.
extern "C" __global__ void __launch_bounds__(256) reference(Factors factors, const Input* norm, const double* row_scales, Operands operands, Computed* expected) {
  const View &a = factors.a.values, &scale_a = factors.a.scales;
  constexpr int SIDE = 64, DEPTH = 16;
  __shared__ Sum left[DEPTH][SIDE + 1], right[DEPTH][SIDE + 1];
  const int64 m = a.rows, n = factors.weights[0].values.columns, k = a.columns, down = (m + SIDE - 1) / SIDE, across = (n + SIDE - 1) / SIDE;
  const int y = threadIdx.x / 16, x = threadIdx.x % 16;
  for (int64 tile = blockIdx.x; tile < a.batch * down * across; tile += gridDim.x) {
    const int64 batch = tile / (down * across), top = tile / across % down * SIDE, start = tile % across * SIDE;
    Sum total[WEIGHTS][4][4] = {}, lost[WEIGHTS][4][4] = {};
#pragma unroll
    for (int w = 0; w < WEIGHTS; ++w) for (int64 first = 0; first < k; first += DEPTH) {
      const View &b = factors.weights[w].values, &scale_b = factors.weights[w].scales;
      __syncthreads();
      for (int place = y; place < SIDE; place += 16) {
        const int64 r = first + x, i = top + place, j = start + place;
        left[x][place] = r < k && i < m ? scaled(widen<Sum>(a.at<Input>(batch, i, r)), scale_a, 1, i, r) : 0;
        if (norm && r < k && i < m) left[x][place] *= row_scales[i] * widen<double>(norm[r]);
        right[x][place] = r < k && j < n ? scaled(widen<Sum>(b.at<Weight>(batch, r, j)), scale_b, 128, j, r) : 0;
      }
      __syncthreads();
#pragma unroll 1
      for (int r = 0; r < DEPTH; ++r)
        for (int p = 0; p < 4; ++p)
          for (int q = 0; q < 4; ++q) add_product(total[w][p][q], lost[w][p][q], left[r][y + 16 * p], right[r][x + 16 * q]);
    }
#pragma unroll 1
    for (int place = 0; place < 16; ++place) {
      const int p = place / 4, q = place % 4;
      const int64 i = top + y + 16 * p, j = start + x + 16 * q;
      if (i >= m || j >= n) continue;
      Exact operand[OPERAND_COUNT + 1];
#define READ(slot, Type) operand[slot] = widen<Exact>(operands.view[slot].at<Type>(batch, i, j));
      EACH_OPERAND(READ)
      const Either<is_integer<Input>, Accumulator, double> sum = total[0][p][q] + lost[0][p][q];
      expected[(batch * m + i) * n + j] = Computed(epilogue(gated(Exact(sum), Exact(total[WEIGHTS - 1][p][q] + lost[WEIGHTS - 1][p][q])), operand));
    }
  }
}

// Makes what a kernel wrote the expected result.
extern "C" __global__ void adopt(View c, Computed* expected) {
  GRID_STRIDE(index, c.count()) expected[index] = widen<Computed>(((Output*)c.data)[c.offset(index)]);
}

// Puts the poison back as it goes, so that whatever is not poison afterwards was written out of bounds.
extern "C" __global__ void compare(View c, const Computed* expected, double tolerance, Findings* findings) {
  double error_squares = 0, reference_squares = 0;
  uint64 wrong = 0;
  GRID_STRIDE(index, c.count()) {
    Output& element = ((Output*)c.data)[c.offset(index)];
    const double found = widen<double>(element);
    const double wanted = is_integer<Output> ? widen<double>(narrow<Output>(expected[index])) : double(expected[index]);
    const double low = widen<double>(narrow<Output>(wanted - tolerance));
    const double high = widen<double>(narrow<Output>(wanted + tolerance));
    if (!(low <= found && found <= high) && !wrong++ && atomicCAS(&findings->position, 0ull, index + 1) == 0) {
      findings->found = found;
      findings->expected = wanted;
    }
    error_squares += (found - wanted) * (found - wanted);
    reference_squares += wanted * wanted;
    memset(&element, POISON, sizeof(Output));
  }
  for (int distance = 16; distance; distance /= 2) {
    error_squares += __shfl_down_sync(~0u, error_squares, distance);
    reference_squares += __shfl_down_sync(~0u, reference_squares, distance);
  }
  if (wrong) atomicAdd(&findings->wrong, wrong);
  if (threadIdx.x % 32 == 0) {
    atomicAdd(&findings->error_squares, error_squares);
    atomicAdd(&findings->reference_squares, reference_squares);
  }
}
