// The steps of an epilogue that the vendor library cannot fuse, in one pass of VECTOR elements a thread.
template <class T> struct alignas(VECTOR * sizeof(T)) Vector { T element[VECTOR]; };

template <class T> __device__ Vector<T> load(const View& view, int64 b, int64 i, int64 j) {
  return *(const Vector<T>*)&view.at<T>(b, i, j);
}

extern "C" __global__ void elementwise(View product, View output, Operands operands) {
  using Index = Either<WIDE_INDEX, uint64, uint32>;
  const Index index = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  const Index vectors = output.columns / VECTOR, rows = output.rows;
  const Index j = index % vectors * VECTOR, i = index / vectors % rows, b = index / vectors / rows;
  if (b >= output.batch) return;

  Vector<Output> values = load<Output>(product, b, i, j);
  Computed operand[VECTOR][OPERAND_COUNT + 1];
#define LOAD(slot, Type)                                                            \
  {                                                                                 \
    const Vector<Type> loaded = load<Type>(operands.view[slot], b, i, j);           \
    for (int e = 0; e < VECTOR; ++e) operand[e][slot] = widen<Computed>(loaded.element[e]); \
  }
  EACH_OPERAND(LOAD)
#pragma unroll
  for (int e = 0; e < VECTOR; ++e) {
    values.element[e] = narrow<Output>(epilogue(widen<Computed>(values.element[e]), operand[e]));
  }
  *(Vector<Output>*)&output.at<Output>(b, i, j) = values;
}
