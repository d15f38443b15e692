// Stands in for libcuda.so.1 beneath the real cuda-bindings, and prints each call as the driver would receive it.
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstring>

namespace {

constexpr int SUCCESS = 0, INVALID_CONTEXT = 201, NOT_FOUND = 500, LAUNCH_OUT_OF_RESOURCES = 701;
constexpr unsigned REFUSED_GRID = 13;
constexpr int MOST_THREADS = 256;

constexpr int GREEN = 7, SM_RESOURCE = 1, SM_STEP = 8;
constexpr size_t SM_COUNT_AT = 96;  // within a CUdevResource

char contexts[8];
char green_context;
thread_local char* current_context;

int record(const char* format, auto... values) {
  if (!current_context) return INVALID_CONTEXT;
  printf("gpu %d: ", int(current_context - contexts));
  printf(format, values...);
  fflush(stdout);
  return SUCCESS;
}

}  // namespace

extern "C" {

int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int*) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW);
  *function = dlsym(self, name);
  return *function ? SUCCESS : NOT_FOUND;
}

int cuInit(unsigned) { return SUCCESS; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, SUCCESS; }
int cuDevicePrimaryCtxRetain(char** context, int device) { return *context = contexts + device, SUCCESS; }
int cuCtxSetCurrent(char* context) { return current_context = context, SUCCESS; }
int cuGetErrorString(int, const char** text) { return *text = "the driver's own words", SUCCESS; }
int cuFuncGetAttribute(int* value, int attribute, char*) { return *value = attribute ? 0 : MOST_THREADS, SUCCESS; }

unsigned& sm_count(char* resource) { return *(unsigned*)(resource + SM_COUNT_AT); }

int cuDeviceGetDevResource(int, char* resource, int type) {
  sm_count(resource) = 132;
  return type == SM_RESOURCE ? SUCCESS : NOT_FOUND;
}

int cuDevSmResourceSplitByCount(char* parts, unsigned* groups, char* whole, char*, unsigned flags, unsigned least) {
  sm_count(parts) = (least + SM_STEP - 1) / SM_STEP * SM_STEP;
  return record("split %u into %u of %u, flags %u\n", sm_count(whole), *groups, least, flags);
}

int cuDevResourceGenerateDesc(size_t* description, char* parts, unsigned count) {
  *description = sm_count(parts) * count;
  return SUCCESS;
}

int cuGreenCtxCreate(char** green, size_t description, int device, unsigned flags) {
  *green = &green_context;
  return record("green context of %zu on gpu %d, flags %u\n", description, device, flags);
}

int cuCtxFromGreenCtx(char** context, char* green) {
  *context = contexts + GREEN;
  return green == &green_context ? SUCCESS : INVALID_CONTEXT;
}

// Only the stream with the green context's number was made within it.
int cuStreamGetGreenCtx(size_t stream, char** green) {
  *green = stream == GREEN ? &green_context : nullptr;
  return SUCCESS;
}

int cuModuleLoadData(void** module, const char* image) {
  *module = contexts;
  return record("load %s\n", !memcmp(image, "\177ELF", 4) ? "cubin" : strstr(image, ".target sm_70") ? "ptx" : "junk");
}

int cuModuleGetFunction(char** function, void*, const char* name) {
  *function = strdup(name);
  return record("function %s\n", name);
}

int cuMemcpyAsync(size_t target, size_t source, size_t bytes, size_t stream) {
  return record("copy %zu bytes from %zu to %zu on %zu\n", bytes, source, target, stream);
}

// Knows one signature: (const int* x, int small, int64_t large, float real, bool flag).
int cuLaunchKernel(char* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, void* stream, void** arguments, void** extra) {
  if (gx == REFUSED_GRID) return LAUNCH_OUT_OF_RESOURCES;
  return record("%s<<<(%u,%u,%u), (%u,%u,%u), %u, %zu>>>(%zu, %d, %ld, %g, %d) extra %zu\n", function, gx, gy, gz, bx,
                by, bz, shared, size_t(stream), *(size_t*)arguments[0], *(int*)arguments[1], *(int64_t*)arguments[2],
                *(float*)arguments[3], *(bool*)arguments[4], size_t(extra));
}
}
