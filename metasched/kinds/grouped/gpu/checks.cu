// Draws weights, computes the reference in float64, and compares. reference.py derives the bounds.

constexpr double EPSILON = 0x1p-24, DEVIATIONS = 6, STEEPEST = 1.2, ROOT_OF_3 = 1.7320508075688772;

// The host draws POOL values, and each place takes one of them.
__device__ uint32 pick(const uint32* pool, uint64 seed, uint64 place) {
  return pool[scramble((place + 1) * 0x9E3779B97F4A7C15ull + seed) % POOL];
}

extern "C" __global__ void draw_plain(Weights w, const uint32* pool, uint64 seed) {
  using Bits = Either<sizeof(Input) == 4, uint32, Either<sizeof(Input) == 2, unsigned short, unsigned char>>;
  GRID_STRIDE(index, int64(w.groups) * w.n * w.k) ((Bits*)w.data)[index] = pick(pool, seed, index);
}

// Whatever lies past K, and the scales' words, become zeros.
extern "C" __global__ void draw_codes(Weights w, const uint32* pool, uint64 seed) {
  const int pairs = 16 / w.bits();
  GRID_STRIDE(index, int64(w.groups) * w.n / 16 * w.tile_words) {
    const int at = index % w.tile_words, first_pair = (at / 128 * 4 + at % 4) * pairs, lane = at % 128 / 4;
    uint32 word = 0;
    for (int place = 0; place < 2 * pairs; ++place) {
      const int pair = first_pair + place % pairs, r = pair / 4 * 16 + pair % 4 / 2 * 8 + lane % 4 * 2 + place / pairs;
      if (r < w.k) word |= pick(pool, seed, index * 8 + place) << place * w.bits();
    }
    ((uint32*)w.data)[index] = word;
  }
}

extern "C" __global__ void draw_scales(Weights w, const uint32* pool, const uint32* row_pool, uint64 seed) {
  const int across = w.scale ? (w.k + w.group - 1) / w.group : 1;
  GRID_STRIDE(index, int64(w.groups) * w.n * across) {
    const int64 row = index / across, place = index % across;
    if (w.row_scales_at && !place) w.row_scale(row) = pick(row_pool, seed + 1, row);
    if (!w.scale) continue;
    const uint32 bits = pick(pool, seed + 2, (w.shared_scales ? row / 128 : row) * across + place);
    void* at = w.group_scale(row, place * w.group);
    if (w.scales_are_bytes()) *(unsigned char*)at = bits; else *(uint32*)at = bits;
  }
}

// A value, and how far from it a kernel's may lie. Tables of them are [groups, samples, columns].
struct alignas(8) Bounded { float value, stray; };

__device__ Bounded bounded(double value, double stray) { return {float(value), float(stray + fabs(value - float(value)))}; }

// Multiplies each group's sample rows by its matrix. A thread takes one column of SAMPLES_TOGETHER rows.
extern "C" __global__ void project(Weights w, const Bounded* rows, int64 group_step, int samples, const Input* bias, double error, double last_error, Bounded* out) {
  const int bands = samples / SAMPLES_TOGETHER;
  GRID_STRIDE(index, int64(w.groups) * bands * w.n) {
    const int j = index % w.n, first = index / w.n % bands * SAMPLES_TOGETHER;
    const int64 g = index / w.n / bands;
    const Bounded* own = rows + g * group_step + int64(first) * w.k;
    double sum[SAMPLES_TOGETHER] = {};
    float squares[SAMPLES_TOGETHER] = {}, walk[SAMPLES_TOGETHER] = {}, weight_squares = 0;
    for (int r = 0; r < w.k; ++r) {
      const double weight = w.at(g, j, r);
      const float square = float(weight) * float(weight);
      weight_squares += square;
#pragma unroll
      for (int p = 0; p < SAMPLES_TOGETHER; ++p) {
        const Bounded a = own[int64(p) * w.k + r];
        sum[p] += a.value * weight;
        squares[p] += a.value * a.value;
        walk[p] += a.stray * a.stray * square;
      }
    }
#pragma unroll
    for (int p = 0; p < SAMPLES_TOGETHER; ++p) {
      const double total = sum[p] + (bias ? widen<double>(bias[g * w.n + j]) : 0.0);
      const double stray = error * sqrt(double(squares[p]) * weight_squares) + DEVIATIONS / ROOT_OF_3 * sqrt(walk[p]);
      out[(g * samples + first + p) * w.n + j] = bounded(total, stray + last_error * fabs(total));
    }
  }
}

extern "C" __global__ void apply_gate(Gate gate, const Bounded* sums, int64 rows, double rounding, Bounded* out) {
  GRID_STRIDE(index, rows * gate.inner) {
    const Bounded* row = sums + index / gate.inner * 2 * gate.inner;
    const Bounded g = row[gate.column(index % gate.inner, 0)], up = row[gate.column(index % gate.inner, 1)];
    const double left = gate.left<double>(g.value), right = gate.right<double>(up.value);
    const double slack = (STEEPEST * g.stray + 16 * EPSILON * fabs(g.value)) * fabs(right) + fabs(left) * up.stray;
    out[index] = bounded(left * right, slack + rounding * fabs(left * right));
  }
}

extern "C" __global__ void round_to_fp8(Bounded* table, int64 rows, int columns, int width) {
  const int blocks = (columns + width - 1) / width;
  GRID_STRIDE(index, rows * blocks) {
    const int first = index % blocks * width, count = columns - first < width ? columns - first : width;
    Bounded* block = table + index / blocks * columns + first;
    double largest = 0;
    for (int r = 0; r < count; ++r) largest = fmax(largest, fabs(double(block[r].value)) + block[r].stray);
    const double least_step = least_fp8_step(largest);
    for (int r = 0; r < count; ++r) {
      const double value = block[r].value, stray = block[r].stray;
      const double low = nearest_fp8(value - stray, least_step), high = nearest_fp8(value + stray, least_step);
      block[r] = bounded((low + high) / 2, ROOT_OF_3 * (high - low + (stray > 0) * least_step) / 2);
    }
  }
}

struct Outcome {
  Findings findings;
  uint64 digest;  // of the result's bits
};

// One thread's share of an outcome.
struct Tally {
  Outcome* outcome;
  double error_squares = 0, reference_squares = 0;
  uint64 wrong = 0, digest = 0;

  __device__ void add(const Output* result, int64 index, double wanted, double stray) {
    const float found = widen<float>(result[index]);
    const float low = widen<float>(narrow<Output>(wanted - stray)), high = widen<float>(narrow<Output>(wanted + stray));
    if (!(low <= found && found <= high) && !wrong++ && atomicCAS(&outcome->findings.position, 0ull, index + 1) == 0) {
      outcome->findings.found = found;
      outcome->findings.expected = wanted;
    }
    error_squares += (found - wanted) * (found - wanted);
    reference_squares += wanted * wanted;
    uint32 bits;
    memcpy(&bits, &found, 4);
    digest += scramble(uint64(index) << 32 | bits);
  }

  __device__ void finish() {
    for (int distance = warpSize / 2; distance; distance /= 2) {
      error_squares += __shfl_down_sync(~0u, error_squares, distance);
      reference_squares += __shfl_down_sync(~0u, reference_squares, distance);
      digest += __shfl_down_sync(~0u, digest, distance);
    }
    if (wrong) atomicAdd(&outcome->findings.wrong, wrong);
    if (threadIdx.x % warpSize) return;
    atomicAdd(&outcome->findings.error_squares, error_squares);
    atomicAdd(&outcome->findings.reference_squares, reference_squares);
    atomicAdd(&outcome->digest, digest);
  }
};

// A row of the result is a weighted sum of `terms` rows of the table. An entry of -1 names none.
extern "C" __global__ void compare_rows(const Output* result, int64 rows, int columns, const Bounded* table, const int* entries, const float* shares, int terms, Outcome* outcome) {
  Tally tally{outcome};
  GRID_STRIDE(index, rows * columns) {
    const int64 row = index / columns, column = index - row * columns;
    double wanted = 0, stray = 0;
    for (int64 term = row * terms; term < (row + 1) * terms; ++term) {
      if (entries[term] < 0) continue;
      const Bounded each = table[int64(entries[term]) * columns + column];
      wanted += double(shares[term]) * each.value;
      stray += fabsf(shares[term]) * each.stray;
    }
    tally.add(result, index, wanted, stray);
  }
  tally.finish();
}

// Layout tn. For each group and sample, `counts` has its rows less those of them that are negated, and `weights`
// has its rows times the group's error, whose bound is that of a product: `error * |a| |b|`.
extern "C" __global__ void compare_gradients(const Output* result, int64 groups, int n, int k, int samples, const float* a, const float* b, const float* counts, const float* weights, Outcome* outcome) {
  Tally tally{outcome};
  GRID_STRIDE(index, groups * n * k) {
    const int64 row = index / k, g = row / n;
    const int r = index - row * k, j = row - g * n;
    double wanted = 0;
    float a_squares = 0, b_squares = 0;
    for (int p = 0; p < samples; ++p) {
      const float left = a[p * n + j], right = b[p * k + r], weight = weights[g * samples + p];
      wanted += double(counts[g * samples + p]) * left * right;
      a_squares += weight * left * left;
      b_squares += weight * right * right;
    }
    tally.add(result, index, wanted, sqrtf(a_squares) * sqrtf(b_squares));
  }
  tally.finish();
}

extern "C" __global__ void check_guard(const unsigned char* band, int64 count, Outcome* outcome) {
  GRID_STRIDE(index, count) if (band[index] != POISON) atomicAdd(&outcome->findings.strays, 1ull);
}
