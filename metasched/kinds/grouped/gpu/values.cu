// What weights, gates and fp8 rounding mean, for the checks and the baseline. values.py fills the structs.

enum Code { PLAIN, UINT4, INT8, E4M3, E2M1 };
enum Scale { NO_SCALE, AFFINE, FLOAT32, E8M0, E4M3_SCALE };

__device__ float float_of(uint32 bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

__device__ float short_float(uint32 bits, int exponent_bits, int fraction_bits) {
  const int fraction = bits & (1 << fraction_bits) - 1, exponent = bits >> fraction_bits & (1 << exponent_bits) - 1;
  const int power = (exponent ? exponent : 1) - ((1 << exponent_bits - 1) - 1) - fraction_bits;
  const float size = (fraction + (exponent ? 1 << fraction_bits : 0)) * float_of(power + 127 << 23);
  return bits >> exponent_bits + fraction_bits ? -size : size;
}

// One [n,k] matrix for each group. quantization/layout.py describes the packed ones.
struct Weights {
  void* data;
  const float* scales;  // of plain fp8, one for each `scale_height` x `scale_width`
  int groups, n, k, transposed, scale_height, scale_width;
  int code, scale, group, step, tile_words, row_scales_at, scales_at, shared_scales;

  __device__ int bits() const { return code == UINT4 || code == E2M1 ? 4 : 8; }
  __device__ uint32* tile(int64 row) const { return (uint32*)data + row / 16 * tile_words; }
  __device__ uint32& row_scale(int64 row) const { return tile(row)[row_scales_at + row % 8 * 2 + row % 16 / 8]; }
  __device__ bool scales_are_bytes() const { return scale == E8M0 || scale == E4M3_SCALE; }

  __device__ void* group_scale(int64 row, int r) const {
    const int place = shared_scales ? r / group : ((r / step * 8 + int(row % 8)) * (step / group) + r % step / group) * 2 + int(row % 16 / 8);
    return (char*)(tile(row) + scales_at) + place * (scales_are_bytes() ? 1 : 4);
  }

  __device__ double packed(int64 row, int r) const {
    const int in_tile = row % 16, pair = r / 16 * 4 + in_tile / 8 + r % 16 / 8 * 2, lane = in_tile % 8 * 4 + r % 8 / 2;
    const int word = bits() == 4 ? pair / 4 : pair / 2, shift = r % 2 * 16 + pair * bits() % 16;
    const uint32 stored = tile(row)[word / 4 * 128 + lane * 4 + word % 4] >> shift & (1 << bits()) - 1;
    float value = code == UINT4 ? float(stored) : code == INT8 ? float(int8(stored)) : code == E4M3 ? short_float(stored, 4, 3) : short_float(stored, 2, 1);
    float factor = 1;
    if (scale) {
      const void* at = group_scale(row, r);
      const uint32 found = scales_are_bytes() ? *(const unsigned char*)at : *(const uint32*)at;
      if (scale == AFFINE) value -= found & 15;
      factor = scale == E4M3_SCALE ? short_float(found, 4, 3) : float_of(scale == E8M0 ? found << 23 : scale == AFFINE ? found & ~15u : found);
    }
    return double(value) * factor * (row_scales_at ? float_of(row_scale(row)) : 1.0f);
  }

  // Row `j` and column `r` of a group's matrix.
  __device__ double at(int64 g, int j, int r) const {
    if (code) return packed(g * n + j, r);
    const double value = widen<double>(((const Input*)data)[transposed ? (g * k + r) * n + j : (g * n + j) * k + r]);
    if (!scales) return value;
    const int down = (n + scale_height - 1) / scale_height, across = (k + scale_width - 1) / scale_width;
    return value * scales[(g * down + j / scale_height) * across + r / scale_width];
  }
};

enum Activation { SILU, GELU, GELU_TANH, CLAMPED_SILU };

// The gate's result is `left(gate's sum) * right(up's sum)`.
struct Gate {
  int activation, inner, interleaved;
  float alpha, limit, offset;

  __device__ int column(int i, int is_up) const { return interleaved ? 2 * i + is_up : i + is_up * inner; }

  template <class T> __device__ T left(T g) const {
    if (activation == SILU) return g / (1 + exp(-g));
    if (activation == GELU) return g * (1 + erf(g * T(0.70710678118654752))) / 2;
    if (activation == GELU_TANH) return g * (1 + tanh(T(0.79788456080286536) * (g + T(0.044715) * g * g * g))) / 2;
    if (g > limit) g = limit;
    return g / (1 + exp(-alpha * g));
  }

  template <class T> __device__ T right(T up) const {
    return activation != CLAMPED_SILU ? up : (up > limit ? limit : up < -limit ? -limit : up) + offset;
  }
};

// The distance between the smallest fp8 values of a block. Its scale is the least power of two that fits.
template <class T> __device__ T least_fp8_step(T largest) {
  int power;
  const T fraction = frexp(largest < T(448 * 0x1p-100) ? T(448 * 0x1p-100) : largest, &power);
  return ldexp(T(1), power - 9 + (fraction > T(0.875)) - 9);  // 448 is 0.875 * 2^9
}

template <class T> __device__ T nearest_fp8(T x, T least_step) {
  int power;
  frexp(x, &power);
  const T own = ldexp(T(1), power - 4), step = own > least_step ? own : least_step;
  return rint(x / step) * step;
}
