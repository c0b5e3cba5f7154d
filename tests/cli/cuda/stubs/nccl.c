// NCCL for one ring of two threads. With STUB_NCCL_FAILS, it is like a build for another CUDA.

#include <pthread.h>

#include "common.h"

#ifdef NVIDIA_HEADERS
#include <nccl.h>
#else
typedef int ncclResult_t, ncclDataType_t, ncclRedOp_t;
typedef void *ncclComm_t, *cudaStream_t;
typedef struct {
    char internal[128];
} ncclUniqueId;
enum { ncclFloat32 = 7, ncclSum = 0 };
#endif

static pthread_barrier_t barrier;
static const float* offers[2];

ncclResult_t ncclGetVersion(int* version) { return *version = 22703, 0; }
const char* ncclGetErrorString(ncclResult_t status) { return "a stub's error"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    pthread_barrier_init(&barrier, NULL, 2);
    return memset(id, 7, sizeof *id), 0;
}

ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int size, ncclUniqueId id, int rank) {
    REQUIRE(size == 2 && id.internal[0] == 7 && id.internal[127] == 7);
    if (getenv("STUB_NCCL_FAILS")) return 1;
    return *communicator = (ncclComm_t)(offers + rank), 0;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) { return 0; }
ncclResult_t ncclGroupStart(void) { return 0; }
ncclResult_t ncclGroupEnd(void) { return note("sum", "by NCCL"), 0; }

ncclResult_t ncclAllReduce(const void* from, void* to, size_t len, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t communicator, cudaStream_t stream) {
    stub_require_stream(stream);
    REQUIRE(type == ncclFloat32 && operation == ncclSum);
    *(const float**)communicator = stub_pointer((uintptr_t)from);
    float* sums = malloc(len * sizeof(float));
    pthread_barrier_wait(&barrier);
    for (size_t i = 0; i < len; i++) sums[i] = offers[0][i] + offers[1][i];
    pthread_barrier_wait(&barrier);
    memcpy(stub_pointer((uintptr_t)to), sums, len * sizeof(float));
    return free(sums), 0;
}
