// A libcuda.so.1 that prints what it is asked, to show what the real Python bindings pass on.
#include <stdio.h>
#include <string.h>

using Handle = unsigned long long;

static int init(unsigned) { return 0; }
static int version(int* number) { return *number = 13000, 0; }
static int device_get(int* device, int ordinal) { return *device = ordinal, 0; }
static int retain(Handle* context, int device) { return *context = 100 + device, 0; }
static int push(Handle context) { return printf("push %llu\n", context), 0; }
static int pop(Handle*) { return puts("pop"), 0; }
static int load(Handle* module, const char* image) { return printf("load %.3s\n", image + 1), *module = 200, 0; }

static int get_function(Handle* function, Handle module, const char* name) {
    if (strcmp(name, "draw")) return 500;  // CUDA_ERROR_NOT_FOUND
    return *function = module + 1, 0;
}

static int launch(Handle function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                  unsigned block_z, unsigned shared, Handle stream, long long** parameters, void** extra) {
    printf("launch %llu grid %u %u %u block %u %u %u shared %u stream %llu extra %d with", function, x, y, z,
           block_x, block_y, block_z, shared, stream, extra != nullptr);
    for (int place = 0; place < 4; ++place) printf(" %lld", *parameters[place]);
    return puts(""), 0;
}

extern "C" int cuDriverGetVersion(int* number) { return version(number); }

extern "C" int cuGetProcAddress_v2(const char* name, void** function, int, Handle, int*) {
    const struct { const char* name; void* function; } known[] = {
        {"cuInit", (void*)init}, {"cuDriverGetVersion", (void*)version}, {"cuDeviceGet", (void*)device_get},
        {"cuDevicePrimaryCtxRetain", (void*)retain}, {"cuCtxPushCurrent", (void*)push},
        {"cuCtxPopCurrent", (void*)pop}, {"cuModuleLoadData", (void*)load},
        {"cuModuleGetFunction", (void*)get_function}, {"cuLaunchKernel", (void*)launch}};
    *function = nullptr;
    for (const auto& each : known) {
        if (!strcmp(each.name, name)) *function = each.function;
    }
    return 0;
}
