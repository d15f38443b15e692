// Tensor-core tiles, used well and badly.
using namespace nvcuda::wmma;
using Sums = fragment<accumulator, 16, 16, 16, float>;

template <class ALayout, class BLayout>
__device__ Sums product(const half* a, const half* b, int stride, Sums sums) {
  fragment<matrix_a, 16, 16, 16, half, ALayout> left;
  fragment<matrix_b, 16, 16, 16, half, BLayout> right;
  load_matrix_sync(left, a, stride);
  load_matrix_sync(right, b, stride);
  mma_sync(sums, left, right, sums);
  return sums;
}

// c = 2 * (a b + c), with all three in rows or all three in columns.
KERNEL(tile_product, 32, 1)(const half* a, const half* b, float* c, int stride, bool columns) {
  layout_t layout = columns ? mem_col_major : mem_row_major;
  Sums sums;
  load_matrix_sync(sums, c, 16, layout);
  if (columns) sums = product<col_major, col_major>(a, b, stride, sums);
  else sums = product<row_major, row_major>(a, b, stride, sums);
  for (int i = 0; i < sums.num_elements; ++i) sums.x[i] *= 2;
  store_matrix_sync(c, sums, 16, layout);
}

KERNEL(copy_through_shared, 32, 1)(const float* x, float* out, bool sync) {
  __shared__ alignas(32) float staged[256];
  Sums tile;
  load_matrix_sync(tile, x, 16, mem_row_major);
  store_matrix_sync(staged, tile, 16, mem_row_major);
  if (sync) __syncwarp();
  for (int i = threadIdx.x; i < 256; i += 32) out[i] = staged[i];
}

// Right on Ampere and Hopper, wrong on Volta.
KERNEL(copy_by_position, 32, 1)(const float* x, float* out) {
  Sums tile;
  load_matrix_sync(tile, x, 16, mem_row_major);
  for (int i = 0; i < tile.num_elements; ++i)
    out[(threadIdx.x / 4 + i / 2 % 2 * 8) * 16 + threadIdx.x % 4 * 2 + i % 2 + i / 4 * 8] = tile.x[i];
}

KERNEL(store_per_lane, 32, 1)(float* out) {
  Sums zeros;
  fill_fragment(zeros, 0.0f);
  store_matrix_sync(out + threadIdx.x / 16 * 256, zeros, 16, mem_row_major);
}

KERNEL(product_in_half_a_warp, 32, 1)(const half* a) {
  if (threadIdx.x < 16) product<row_major, col_major>(a, a, 16, Sums{});
}
