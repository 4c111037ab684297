// RMSNorm as a kernel of its own: a block for each row, and VECTOR elements in each access.
struct alignas(VECTOR * sizeof(Input)) Vector { Input element[VECTOR]; };

extern "C" __global__ void rms_norm(const Vector* a, int64 pitch, const Vector* weights, Vector* result, int count, double epsilon) {
  __shared__ Accumulator of_warp[32];
  a += blockIdx.x * pitch;
  Accumulator squares = 0;
  for (int index = threadIdx.x; index < count; index += blockDim.x) {
    const Vector x = a[index];
    for (int e = 0; e < VECTOR; ++e) squares += widen<Accumulator>(x.element[e]) * widen<Accumulator>(x.element[e]);
  }
  for (int distance = 16; distance; distance /= 2) squares += __shfl_xor_sync(~0u, squares, distance);
  of_warp[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = 0;
  for (int warp = 0; warp < blockDim.x / 32; ++warp) squares += of_warp[warp];
  const Accumulator scale = rsqrt(squares / (Accumulator(count) * VECTOR) + Accumulator(epsilon));
  for (int index = threadIdx.x; index < count; index += blockDim.x) {
    Vector x = a[index];
    const Vector weight = weights[index];
    for (int e = 0; e < VECTOR; ++e) {
      x.element[e] = narrow<Input>(widen<Accumulator>(x.element[e]) * scale * widen<Accumulator>(weight.element[e]));
    }
    result[int64(blockIdx.x) * count + index] = x;
  }
}
