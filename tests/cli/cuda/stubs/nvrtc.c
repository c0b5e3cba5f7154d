// NVRTC of version MAJOR.MINOR. Like the real one, it compiles only once its library of builtins is loaded.

#include <dlfcn.h>

#include "common.h"

#ifdef NVIDIA_HEADERS
#include <nvrtc.h>
#else
typedef int nvrtcResult;
typedef void* nvrtcProgram;
enum { NVRTC_ERROR_BUILTIN_OPERATION_FAILURE = 7 };
#endif

enum { IMAGE_BYTES = 16 };
// Version 13 dropped Volta, and 12.8 added Blackwell.
static const int ALL[] = {70, 75, 80, 86, 89, 90, 100, 120};
enum { FIRST = MAJOR >= 13, END = MAJOR == 12 && MINOR < 8 ? 6 : 8 };

nvrtcResult nvrtcVersion(int* major, int* minor) { return *major = MAJOR, *minor = MINOR, 0; }
const char* nvrtcGetErrorString(nvrtcResult status) { return "NVRTC_ERROR_BUILTIN_OPERATION_FAILURE"; }
nvrtcResult nvrtcGetNumSupportedArchs(int* count) { return *count = END - FIRST, 0; }
nvrtcResult nvrtcGetSupportedArchs(int* out) { return memcpy(out, ALL + FIRST, (END - FIRST) * sizeof *ALL), 0; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* name, int header_count,
                               const char* const* headers, const char* const* header_names) {
    REQUIRE(strstr(source, "KERNEL") && header_count == 0);
    return *program = calloc(IMAGE_BYTES, 1), 0;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) { return free(*program), 0; }

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
    char builtins[64];
    sprintf(builtins, "libnvrtc-builtins.so.%d.%d", MAJOR, MINOR);
    if (!dlopen(builtins, RTLD_NOW)) return NVRTC_ERROR_BUILTIN_OPERATION_FAILURE;
    for (int i = 0; i < count; i++) sscanf(options[i], "--gpu-architecture=%15s", (char*)program);
    note(MAJOR == 12 ? "compile 12" : "compile 13", (char*)program);
    return 0;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* bytes) { return *bytes = 1, 0; }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) { return *log = 0, 0; }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* bytes) { return *bytes = IMAGE_BYTES, 0; }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* image) { return memcpy(image, program, IMAGE_BYTES), 0; }
