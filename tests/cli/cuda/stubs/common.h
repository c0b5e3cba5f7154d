// Stand-ins for NVIDIA's libraries. They keep the rules of the real ones, and abort when one is broken.
//
// With NVIDIA_HEADERS, NVIDIA's own headers take the place of the declarations in each file. The compiler then holds
// every signature and constant to the real ones.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition) \
    if (!(condition)) fprintf(stderr, "%s needs: %s\n", __func__, #condition), abort()

// Appends a line to the file that STUB_LOG names.
static inline void note(const char* event, const char* detail) {
    FILE* log = fopen(getenv("STUB_LOG"), "a");
    fprintf(log, "%s %s\n", event, detail);
    fclose(log);
}

// The driver's stub has these for the others. A GPU's address is a pointer with the GPU's number in its top byte, so
// the host cannot follow it, and one GPU cannot use another's.
void* stub_pointer(unsigned long long address);
void stub_require_stream(void* stream);
