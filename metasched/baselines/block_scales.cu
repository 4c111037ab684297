// cuBLASLt wants A's scales with M innermost, and each row of B's padded to a multiple of four.
extern "C" __global__ void rearrange(const float* scale_a, const float* scale_b, float* for_a, float* for_b,
                                     int64 m, int64 n_blocks, int64 k_blocks) {
  const int64 index = int64(blockIdx.x) * blockDim.x + threadIdx.x, pitch = (k_blocks + 3) / 4 * 4;
  if (index < m * k_blocks) for_a[index] = scale_a[index % m * k_blocks + index / m];
  if (index < n_blocks * pitch) for_b[index] = index % pitch < k_blocks ? scale_b[index / pitch * k_blocks + index % pitch] : 1;
}
