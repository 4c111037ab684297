// What the checks of every kind need. baselines/common.cu comes before this.

// SplitMix64's finaliser.
__device__ uint64 scramble(uint64 x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ x >> 27) * 0x94D049BB133111EBull;
  return x ^ x >> 31;
}

struct Findings {
  uint64 wrong, strays, position;
  double found, expected, error_squares, reference_squares;
};

extern "C" __global__ void count_strays(const uint4* memory, int64 vectors, Findings* findings) {
  uint64 strays = 0;
  GRID_STRIDE(index, vectors) {
    const uint4 vector = memory[index];
    const uint32 words[] = {vector.x, vector.y, vector.z, vector.w};
    for (uint32 word : words) strays += __popc(__vcmpne4(word, POISON * 0x01010101u)) / 8;
  }
  if (strays) atomicAdd(&findings->strays, strays);
}

// Reading evicts what L2 holds and leaves no dirty lines for the next kernel to write back.
extern "C" __global__ void flush_l2(const uint4* memory, int64 vectors, Findings* never_written) {
  uint32 seen = 0;
  GRID_STRIDE(index, vectors) seen |= memory[index].x;
  if (seen == 1) never_written->strays = 1;
}
