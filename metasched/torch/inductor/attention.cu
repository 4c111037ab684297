// Attention for one new token. attention_op.py defines Element, the sizes and the steps above this.
// A block takes SHARED_HEADS heads of one group, and a SPAN of its keys. LANES threads share each key.
constexpr int VECTOR = 8, SLOTS = THREADS / LANES, WARPS = THREADS / 32;
constexpr float LOWEST = -3.4028234663852886e38f;
#define HIDDEN __int_as_float(0xff800000)  // minus infinity

struct alignas(16) Vector { Element element[VECTOR]; };

// A softmax over some of the keys. The weights are exp(score - largest), and not yet divided by their total.
struct Part { float largest, total, sums[WIDTH]; };

__device__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ Vector load(const Element* at) {
  const uint4 words = *(const uint4*)at;
  return (const Vector&)words;
}

__device__ float bias_of(bool seen) { return seen ? 0 : HIDDEN; }
template <class T> __device__ float bias_of(T bias) { return widen<float>(bias); }

// Returns one column's sum over all the parts, which lie `step` apart.
template <int COUNT> __device__ float merge(const Part* parts, int step, int column, float& largest, float& total) {
  float sum = 0;
  largest = LOWEST, total = 0;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) largest = fmaxf(largest, parts[i * step].largest);
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    const float kept = __expf(parts[i * step].largest - largest);
    total += kept * parts[i * step].total;
    sum += kept * parts[i * step].sums[column];
  }
  return sum;
}

// The largest weight is 1. A query that may see no key has a total of 0 and gives zeros, as in PyTorch.
__device__ Element result(float sum, float total) { return narrow<Element>(__fdividef(sum, fmaxf(total, 1))); }

extern "C" __global__ void __launch_bounds__(THREADS) attend(
    const Element* query, const Element* keys, const Element* values, const Mask* mask, Element* out, Part* parts) {
  __shared__ Part of_warps[WARPS][SHARED_HEADS];
  const int split = blockIdx.x % SPLITS, slot = threadIdx.x / LANES, column = threadIdx.x % LANES * VECTOR;
  const int64 first_head = int64(blockIdx.x / SPLITS) * SHARED_HEADS;  // counted through the batch
  const int64 batch = first_head / (GROUPS * HEADS), head = first_head % (GROUPS * HEADS), group = head / HEADS;
  const bool idle = column >= WIDTH;
  query += batch * QUERY_BATCH + head * QUERY_HEAD + (idle ? 0 : column);
  keys += batch * KEYS_BATCH + group * KEYS_HEAD + (idle ? 0 : column);
  values += batch * VALUES_BATCH + group * VALUES_HEAD + (idle ? 0 : column);
  await_previous_kernel();

  Vector queries[SHARED_HEADS];
  float largest[SHARED_HEADS], total[SHARED_HEADS] = {}, sums[SHARED_HEADS][VECTOR] = {};
#pragma unroll
  for (int h = 0; h < SHARED_HEADS; ++h) queries[h] = load(query + h * QUERY_HEAD), largest[h] = LOWEST;
#pragma unroll 1
  for (int done = 0; done < SPAN; done += SLOTS * IN_FLIGHT) {
    Vector key[IN_FLIGHT], value[IN_FLIGHT];
    float scores[IN_FLIGHT][SHARED_HEADS];
    Mask given[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const int64 row = min(split * SPAN + done + i * SLOTS + slot, LENGTH - 1);
      key[i] = load(keys + row * KEYS_ROW), value[i] = load(values + row * VALUES_ROW);
      given[i] = MASKED ? mask[batch * MASK_BATCH + row * MASK_COLUMN] : Mask(1);
    }
    // The next product then loads its weights. Any sooner, and the loads above would queue behind those.
    start_next_kernel();
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const int place = done + i * SLOTS + slot;
      const bool exists = place < SPAN && split * SPAN + place < LENGTH;
#pragma unroll
      for (int h = 0; h < SHARED_HEADS; ++h) {
        float score = 0;
#pragma unroll
        for (int e = 0; e < VECTOR; ++e) score += widen<float>(queries[h].element[e]) * widen<float>(key[i].element[e]);
        if (LANES * VECTOR > WIDTH && idle) score = 0;
#pragma unroll
        for (int distance = 1; distance < LANES; distance *= 2) score += __shfl_xor_sync(~0u, score, distance);
        scores[i][h] = exists ? score * float(SCALE) + bias_of(given[i]) : HIDDEN;
      }
    }
#pragma unroll
    for (int h = 0; h < SHARED_HEADS; ++h) {
      const float earlier = largest[h];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) largest[h] = fmaxf(largest[h], scores[i][h]);
      // A warp keeps one largest score, so that its sums can simply be added at the end.
#pragma unroll
      for (int distance = LANES; distance < 32; distance *= 2) largest[h] = fmaxf(largest[h], __shfl_xor_sync(~0u, largest[h], distance));
      if (SPAN > SLOTS * IN_FLIGHT) {
        const float kept = __expf(earlier - largest[h]);
        total[h] *= kept;
#pragma unroll
        for (int e = 0; e < VECTOR; ++e) sums[h][e] *= kept;
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        const float weight = __expf(scores[i][h] - largest[h]);
        total[h] += weight;
#pragma unroll
        for (int e = 0; e < VECTOR; ++e) sums[h][e] += weight * widen<float>(value[i].element[e]);
      }
    }
  }

#pragma unroll
  for (int h = 0; h < SHARED_HEADS; ++h) {
#pragma unroll
    for (int distance = LANES; distance < 32; distance *= 2) {
      total[h] += __shfl_xor_sync(~0u, total[h], distance);
#pragma unroll
      for (int e = 0; e < VECTOR; ++e) sums[h][e] += __shfl_xor_sync(~0u, sums[h][e], distance);
    }
    Part& part = of_warps[threadIdx.x / 32][h];
    if (threadIdx.x % 32 == 0) part.largest = largest[h], part.total = total[h];
#pragma unroll
    for (int e = 0; e < VECTOR; ++e) if (threadIdx.x % 32 < LANES && !idle) part.sums[column + e] = sums[h][e];
  }
  __syncthreads();
  for (int index = threadIdx.x; index < SHARED_HEADS * WIDTH; index += THREADS) {
    const int h = index / WIDTH, mine = index % WIDTH;
    float most, all;
    const float sum = merge<WARPS>(&of_warps[0][h], SHARED_HEADS, mine, most, all);
    if (SPLITS == 1) {
      out[(first_head + h) * WIDTH + mine] = result(sum, all);
    } else {
      Part& part = parts[(first_head + h) * SPLITS + split];
      part.sums[mine] = sum;
      if (mine == 0) part.largest = most, part.total = all;
    }
  }
}

// A block for each head, and a thread for each column.
extern "C" __global__ void __launch_bounds__(WIDTH) combine(Element* out, const Part* parts) {
  await_previous_kernel();
  start_next_kernel();
  float largest, total;
  const float sum = merge<SPLITS>(parts + int64(blockIdx.x) * SPLITS, 1, threadIdx.x, largest, total);
  out[int64(blockIdx.x) * WIDTH + threadIdx.x] = result(sum, total);
}
