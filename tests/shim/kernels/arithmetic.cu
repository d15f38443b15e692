// Intrinsics whose exact results kernels rely on.
__constant__ uint8_t PRIMES[4] = {2, 3, 5, 7};

KERNEL(integers, 1, 1)(int a, int b, int* out) {
  out[0] = __dp4a(a, b, 1000);
  out[1] = __byte_perm(a, b, 0x70c1);
  out[2] = __ffs(a), out[3] = __clz(b), out[4] = __clz(0), out[5] = min(a, b), out[6] = PRIMES[a & 3];
}

KERNEL(to_integers, 1, 1)(const float* x, int* out) { out[blockIdx.x] = __float2int_rn(x[blockIdx.x]); }

KERNEL(multiply_add, 1, 1)(float a, float b, float c, float* out) { *out = __fadd_rn(__fmul_rn(a, b), c); }

KERNEL(halves, 32, 1)(const float* a, const half* b, const half* c, half* out, int pairs) {
  int i = blockIdx.x * 32 + threadIdx.x;
  half2 x = __floats2half2_rn(a[2 * i], a[2 * i + 1]);
  half2 y = reinterpret_cast<const half2*>(b)[i], z = reinterpret_cast<const half2*>(c)[i];
  half2 results[] = {x, __hadd2(x, y), __hsub2(x, y), __hmul2(x, y), __hfma2(x, y, z)};
#pragma unroll
  for (int row = 0; row < 5; ++row) reinterpret_cast<half2*>(out)[row * pairs + i] = results[row];
}
