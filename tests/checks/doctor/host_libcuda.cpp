// Stands in for libcuda.so.1 with cards made of host memory. Its one kernel is peer_copy.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>

namespace {

constexpr int SUCCESS = 0, INVALID_IMAGE = 200, NOT_FOUND = 500, BYTES_PER_THREAD = 16;

struct Handle {
  char path[64];
};

std::map<void*, Handle> handles;

void* map_file(int file) { return mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0); }

}  // namespace

extern "C" {

int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int*) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW);
  return (*function = dlsym(self, name)) ? SUCCESS : NOT_FOUND;
}

int cuInit(unsigned) { return SUCCESS; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, SUCCESS; }
int cuDeviceCanAccessPeer(int* can, int device, int peer) { return *can = device != peer, SUCCESS; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &handles, SUCCESS; }
int cuCtxSetCurrent(void*) { return SUCCESS; }
int cuCtxSynchronize() { return SUCCESS; }
int cuMemHostRegister(void*, size_t, unsigned) { return SUCCESS; }
int cuMemHostUnregister(void*) { return SUCCESS; }
int cuMemsetD8(void* to, unsigned char value, size_t bytes) { return memset(to, value, bytes), SUCCESS; }
int cuMemcpyHtoD(void* to, const void* from, size_t bytes) { return memcpy(to, from, bytes), SUCCESS; }
int cuMemcpyDtoH(void* to, const void* from, size_t bytes) { return memcpy(to, from, bytes), SUCCESS; }

int cuMemAlloc(void** address, size_t bytes) {
  const int file = memfd_create("card", 0), status = ftruncate(file, bytes);
  *address = map_file(file);
  snprintf(handles[*address].path, sizeof(Handle), "/proc/%d/fd/%d", getpid(), file);
  return status;
}

int cuIpcGetMemHandle(Handle* handle, void* address) { return *handle = handles.at(address), SUCCESS; }
int cuIpcOpenMemHandle(void** to, Handle handle, unsigned) { return *to = map_file(open(handle.path, O_RDWR)), SUCCESS; }
int cuIpcCloseMemHandle(void*) { return SUCCESS; }

int cuModuleLoadData(void**, const char* image) { return memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : SUCCESS; }
int cuModuleGetFunction(void**, void*, const char* name) { return strcmp(name, "v41k_peer_copy") ? NOT_FOUND : SUCCESS; }

int cuLaunchKernel(void*, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned, unsigned, void*,
                   void*** arguments, void**) {
  return memcpy(*arguments[0], *arguments[1], size_t{blocks} * threads * BYTES_PER_THREAD), SUCCESS;
}
}
