// Attention for one new token. attention_op.py defines Element, the sizes and the steps above this.
// A block takes SHARED_HEADS heads of one group, and a SPAN of its keys. LANES threads share each key.
// With STORES it also puts the new key and value into the cache, and with ROTATES turns the query and that key first.
constexpr int VECTOR = 8, SLOTS = THREADS / LANES, WARPS = THREADS / 32;
constexpr float LOWEST = -3.4028234663852886e38f;
#define HIDDEN __int_as_float(0xff800000)  // minus infinity

__device__ float element_of(bfloat16, unsigned word, bool high) { return __int_as_float(high ? word & 0xffff0000 : word << 16); }
__device__ float element_of(float16, unsigned word, bool high) { return __half2float(__ushort_as_half(word >> 16 * high)); }

// Whole words, or the compiler would take them apart and join them again around every choice between two.
struct alignas(16) Vector {
  unsigned word[VECTOR / 2];
  __device__ float operator[](int e) const { return element_of(Element(), word[e / 2], e % 2); }
};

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

// Into L2, which is safe while earlier kernels still run: their stores go through it.
__device__ void request(const Element* at) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" :: "l"(at));
#endif
}

__device__ Vector load(const Element* at) {
  const uint4 words = *(const uint4*)at;
  return {words.x, words.y, words.z, words.w};
}

__device__ void store(Element* at, Vector x) { *(uint4*)at = {x.word[0], x.word[1], x.word[2], x.word[3]}; }

// Rotary embedding: x * cos + (-second half, first half) * sin. `twin` is from the head's other half.
__device__ void store_rotated(Element* at, Vector x, Vector twin, Vector cosine, Vector sine, bool first_half) {
#pragma unroll
  for (int e = 0; e < VECTOR; ++e) at[e] = narrow<Element>(x[e] * cosine[e] + (first_half ? -twin[e] : twin[e]) * sine[e]);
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
    const Element* query, Element* keys, Element* values, const Mask* mask, const Element* new_key, const Element* new_value,
    const int64* position, const Element* cosines, const Element* sines, Element* out, Part* parts) {
  __shared__ Part of_warps[WARPS][SHARED_HEADS];
  alignas(16) __shared__ Element token[SHARED_HEADS + 2][WIDTH];  // its queries, its key and its value
  const int split = blockIdx.x % SPLITS, slot = threadIdx.x / LANES, column = threadIdx.x % LANES * VECTOR;
  const int64 first_head = int64(blockIdx.x / SPLITS) * SHARED_HEADS;  // counted through the batch
  const int64 batch = first_head / (GROUPS * HEADS), head = first_head % (GROUPS * HEADS), group = head / HEADS;
  const bool idle = column >= WIDTH;
  const int read = idle ? 0 : column;
  keys += batch * KEYS_BATCH + group * KEYS_HEAD + read;
  values += batch * VALUES_BATCH + group * VALUES_HEAD + read;
  mask += batch * MASK_BATCH;
  cosines += batch * COSINES_BATCH + read, sines += batch * SINES_BATCH + read;
  // One slot prepares each row of `token`. If all did, their instructions would take longer than a barrier.
  const bool prepares = slot < SHARED_HEADS + 2 * STORES && !idle, first_half = read < WIDTH / 2;
  const Element* source = read + (slot < SHARED_HEADS ? query + batch * QUERY_BATCH + (head + slot) * QUERY_HEAD
                                : slot == SHARED_HEADS ? new_key + batch * NEW_KEY_BATCH + group * NEW_KEY_HEAD
                                                       : new_value + batch * NEW_VALUE_BATCH + group * NEW_VALUE_HEAD);
  const auto row_of = [&](int done, int i) { return min(split * SPAN + done + i * SLOTS + slot, LENGTH - 1); };
#pragma unroll
  for (int i = 0; i < IN_FLIGHT; ++i) request(keys + row_of(0, i) * KEYS_ROW), request(values + row_of(0, i) * VALUES_ROW);
  await_previous_kernel();
  // The next product then loads its weights. Any sooner, and the loads below would queue behind those.
  start_next_kernel();

  float largest[SHARED_HEADS], total[SHARED_HEADS] = {}, sums[SHARED_HEADS][VECTOR] = {};
#pragma unroll
  for (int h = 0; h < SHARED_HEADS; ++h) largest[h] = LOWEST;
  const int64 newest = STORES ? *position : -1;
#pragma unroll 1
  for (int done = 0; done < SPAN; done += SLOTS * IN_FLIGHT) {
    Vector queries[SHARED_HEADS], key[IN_FLIGHT], value[IN_FLIGHT];
    float scores[IN_FLIGHT][SHARED_HEADS];
    Mask given[IN_FLIGHT];
    // All loads come before the first branch that uses one, or they would take two round trips.
    Vector x = {}, twin = {}, cosine = {}, sine = {};
    if (done == 0 && prepares) {
      x = load(source);
      if (ROTATES) twin = load(source + (first_half ? WIDTH / 2 : -WIDTH / 2)), cosine = load(cosines), sine = load(sines);
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const int row = row_of(done, i);
      key[i] = load(keys + row * KEYS_ROW), value[i] = load(values + row * VALUES_ROW);
      given[i] = MASKED ? mask[row * MASK_COLUMN] : Mask(1);
    }
    if (done == 0) {
      if (prepares && ROTATES && slot <= SHARED_HEADS) store_rotated(token[slot] + column, x, twin, cosine, sine, first_half);
      else if (prepares) store(token[slot] + column, x);
      __syncthreads();
    }
#pragma unroll
    for (int h = 0; h < SHARED_HEADS; ++h) queries[h] = load(token[h] + read);
    // Another block may be storing that row now, so what was read of it does not count.
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (STORES && row_of(done, i) == int(newest)) key[i] = load(token[SHARED_HEADS] + read), value[i] = load(token[SHARED_HEADS + 1] + read);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const int place = done + i * SLOTS + slot;
      const bool exists = place < SPAN && split * SPAN + place < LENGTH;
#pragma unroll
      for (int h = 0; h < SHARED_HEADS; ++h) {
        float score = 0;
#pragma unroll
        for (int e = 0; e < VECTOR; ++e) score += queries[h][e] * key[i][e];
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
        for (int e = 0; e < VECTOR; ++e) sums[h][e] += weight * value[i][e];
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
  if (STORES && head % HEADS == 0 && split == 0 && slot == SLOTS - 1 && !idle) {
    assert(0 <= newest && newest < LENGTH && "the new token's position lies outside the cache");
    store(keys + newest * KEYS_ROW, load(token[SHARED_HEADS] + column));
    store(values + newest * VALUES_ROW, load(token[SHARED_HEADS + 1] + column));
  }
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
