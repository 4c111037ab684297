// The steps around cuBLAS's products. `Factor` is what it multiplies, and `Sum` what the first product gives.

#define EACH_ROW(row, count) for (int64 row = blockIdx.x; row < (count); row += gridDim.x)
#define EACH_COLUMN(column, count) for (int column = threadIdx.x; column < (count); column += blockDim.x)

extern "C" __global__ void decode(Weights w, Factor* out) {
  EACH_ROW(row, int64(w.groups) * w.n) EACH_COLUMN(r, w.k) out[row * w.k + r] = narrow<Factor>(w.at(row / w.n, row % w.n, r));
}

extern "C" __global__ void gather(const Factor* x, const int* sources, int64 rows, int columns, Factor* out) {
  constexpr int VECTOR = 16 / sizeof(Factor);
  EACH_ROW(row, rows) {
    const Factor* from = x + (sources ? sources[row] : row) * columns;
    if (columns % VECTOR) EACH_COLUMN(r, columns) out[row * columns + r] = from[r];
    else EACH_COLUMN(r, columns / VECTOR) ((uint4*)(out + row * columns))[r] = ((const uint4*)from)[r];
  }
}

// A warp takes `width` columns at a time.
extern "C" __global__ void round_to_fp8(Factor* matrix, int64 rows, int columns, int width) {
  EACH_ROW(row, rows) for (int first = threadIdx.x / warpSize * width; first < columns; first += blockDim.x / warpSize * width) {
    Factor* block = matrix + row * columns + first;
    const int count = columns - first < width ? columns - first : width, lane = threadIdx.x % warpSize;
    float largest = 0;
    for (int r = lane; r < count; r += warpSize) largest = fmaxf(largest, fabsf(widen<float>(block[r])));
    for (int distance = warpSize / 2; distance; distance /= 2) largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, distance));
    const float least_step = least_fp8_step(largest);
    for (int r = lane; r < count; r += warpSize) block[r] = narrow<Factor>(nearest_fp8(widen<float>(block[r]), least_step));
  }
}

__device__ float bias_at(const Factor* bias, int64 at) { return bias ? widen<float>(bias[at]) : 0.0f; }

extern "C" __global__ void apply_gate(Gate gate, const Sum* sums, const int* experts, const Factor* bias, int64 rows, Factor* out) {
  EACH_ROW(row, rows) EACH_COLUMN(i, gate.inner) {
    float half[2];
    for (int is_up = 0; is_up < 2; ++is_up) {
      const int column = gate.column(i, is_up);
      half[is_up] = widen<float>(sums[row * 2 * gate.inner + column]) + bias_at(bias, int64(experts[row]) * 2 * gate.inner + column);
    }
    out[row * gate.inner + i] = narrow<Factor>(gate.left(half[0]) * gate.right(half[1]));
  }
}

// `places` has each slot's row of `results`, or -1.
extern "C" __global__ void combine(const Factor* results, const int* places, const int* experts, const float* shares, const Factor* bias, int64 tokens, int top_k, int columns, Output* y) {
  EACH_ROW(token, tokens) EACH_COLUMN(j, columns) {
    float total = 0;
    for (int64 slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
      const int64 row = places[slot];
      if (row >= 0) total += shares[slot] * (widen<float>(results[row * columns + j]) + bias_at(bias, int64(experts[row]) * columns + j));
    }
    y[token * columns + j] = narrow<Output>(total);
  }
}
