// The driver. STUB_GPUS lists the compute capabilities, STUB_DRIVER is the version, and STUB_INIT is what cuInit
// returns. STUB_PEERS is "none" where GPUs cannot reach each other's memory, and "lossy" where their copies are lost.
// Its memory and copies work, and its kernels do nothing.

#include <pthread.h>

#include "common.h"

#ifdef NVIDIA_HEADERS
#include <cuda.h>
#else
typedef int CUresult, CUdevice, CUdevice_attribute, CUmemPool_attribute, CUfunction_attribute;
typedef unsigned long long CUdeviceptr;
typedef void *CUcontext, *CUstream, *CUmemoryPool, *CUevent, *CUmodule, *CUfunction;
typedef struct {
    char bytes[16];
} CUuuid;
enum {
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NO_DEVICE = 100,
    CUDA_ERROR_NOT_READY = 600,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
    CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED = 115,
    CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4,
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
    CU_STREAM_NON_BLOCKING = 1,
    CU_EVENT_DISABLE_TIMING = 2,
};
#endif

// Contexts, compute streams, pools and modules are all the GPU's number plus one.
static __thread uintptr_t current;
static int capabilities[8], count;
static uint64_t release_thresholds[8];
static int is_pool_full[8] = {1, 1, 1, 1, 1, 1, 1, 1};

void stub_require_stream(void* stream) { REQUIRE(current && (uintptr_t)stream == current); }

void* stub_pointer(unsigned long long address) {
    REQUIRE(current && address >> 56 == current);
    return (void*)(uintptr_t)(address << 8 >> 8);
}

// A context's first stream computes, and runs its work at once. The other two make a copy only when something waits
// for it. Their handles have their number in the second byte.
enum { STREAMS = 3, MOST_QUEUED = 64 };
static int streams_made[8];
static pthread_mutex_t queues_lock = PTHREAD_MUTEX_INITIALIZER;
static struct Queue {
    struct Copy {
        void* to;
        const void* from;
        size_t bytes;
    } copies[MOST_QUEUED];
    int queued, made;
} queues[8][STREAMS];

typedef struct {
    uintptr_t stream;
    // The copies that its stream had been given.
    int queued;
    // Its first query sets this, so each event is seen both pending and passed.
    int was_queried;
} Event;

// This thread's last wait of one stream for another, until a copy relies on it.
static __thread uintptr_t waiting_stream, awaited_stream;

static struct Queue* queue_of(uintptr_t stream) { return &queues[stream % 256 - 1][stream / 256]; }

static void require_own(CUstream stream) { REQUIRE(current && (uintptr_t)stream % 256 == current); }

static void require_wait(CUstream stream, uintptr_t awaited) {
    REQUIRE(waiting_stream == (uintptr_t)stream && awaited_stream == awaited);
    waiting_stream = 0;
}

static void queue_copy(CUstream stream, struct Copy copy, const char* direction) {
    require_own(stream);
    if ((uintptr_t)stream == current) {
        memcpy(copy.to, copy.from, copy.bytes);
        return;
    }
    require_wait(stream, current);
    note(direction, "beside the kernels");
    memset(copy.to, 0xff, copy.bytes);
    pthread_mutex_lock(&queues_lock);
    struct Queue* queue = queue_of((uintptr_t)stream);
    REQUIRE(queue->queued - queue->made < MOST_QUEUED);
    queue->copies[queue->queued++ % MOST_QUEUED] = copy;
    pthread_mutex_unlock(&queues_lock);
}

static void make_copies_before(const Event* event) {
    pthread_mutex_lock(&queues_lock);
    for (struct Queue* queue = queue_of(event->stream); queue->made < event->queued; queue->made++) {
        struct Copy copy = queue->copies[queue->made % MOST_QUEUED];
        memcpy(copy.to, copy.from, copy.bytes);
    }
    pthread_mutex_unlock(&queues_lock);
}

static int peers_are(const char* kind) { return getenv("STUB_PEERS") && strcmp(getenv("STUB_PEERS"), kind) == 0; }

CUresult cuInit(unsigned flags) {
    REQUIRE(flags == 0);
    if (getenv("STUB_INIT")) return atoi(getenv("STUB_INIT"));
    for (char* rest = getenv("STUB_GPUS"); *rest; rest += *rest == ',') capabilities[count++] = strtol(rest, &rest, 10);
    return count ? 0 : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int* version) { return *version = atoi(getenv("STUB_DRIVER")), 0; }
CUresult cuGetErrorName(CUresult status, const char** name) { return *name = "A_STUB_ERROR", 0; }
CUresult cuDeviceGetCount(int* out) { return *out = count, 0; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, 0; }
CUresult cuDeviceGetName(char* name, int len, CUdevice device) { return snprintf(name, len, "Stub GPU"), 0; }
CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) { return memset(uuid, device, sizeof *uuid), 0; }

// The second GPU is like a virtual one, which has no memory pool.
static int has_pool(CUdevice device) { return device != 1; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return *value = capabilities[device] / 10, 0;
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return *value = capabilities[device] % 10, 0;
    if (attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) return *value = has_pool(device), 0;
    REQUIRE(attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    return *value = 96 << 10, 0;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    return *context = (CUcontext)(uintptr_t)(device + 1), 0;
}

CUresult cuCtxSetCurrent(CUcontext context) { return current = (uintptr_t)context, 0; }

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    REQUIRE(current && flags == CU_STREAM_NON_BLOCKING);
    return *stream = (CUstream)(current + streams_made[current - 1]++ % STREAMS * 256), 0;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    require_own(stream);
    REQUIRE(flags == 0);
    make_copies_before((Event*)event);
    waiting_stream = (uintptr_t)stream;
    awaited_stream = ((Event*)event)->stream;
    return 0;
}

CUresult cuStreamSynchronize(CUstream stream) { return stub_require_stream(stream), 0; }
CUresult cuStreamDestroy_v2(CUstream stream) { return require_own(stream), 0; }

CUresult cuMemGetInfo_v2(size_t* free, size_t* total) {
    REQUIRE(current);
    *free = (size_t)15 << 30;
    *total = (size_t)16 << 30;
    return 0;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice device) {
    REQUIRE(has_pool(device));
    return *pool = (CUmemoryPool)(uintptr_t)(device + 1), 0;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
    REQUIRE(attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
    return release_thresholds[(uintptr_t)pool - 1] = *(uint64_t*)value, 0;
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t kept) { return stub_require_stream(pool), 0; }

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) { return *can = !peers_are("none"), 0; }

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    REQUIRE(!peers_are("none") && current && (uintptr_t)peer != current && flags == 0);
    return note("peer access", "to a context"), 0;
}

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t bytes) {
    REQUIRE(current && bytes > 0);
    // New memory is NaN.
    return *address = (uintptr_t)memset(malloc(bytes), 0xff, bytes) | (CUdeviceptr)current << 56, 0;
}

CUresult cuMemFree_v2(CUdeviceptr address) { return free(stub_pointer(address)), 0; }

// A pool refuses its first allocation, as one does that is full of pieces.
CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
    stub_require_stream(stream);
    REQUIRE(release_thresholds[current - 1] == UINT64_MAX);
    if (!is_pool_full[current - 1]) return cuMemAlloc_v2(address, bytes);
    is_pool_full[current - 1] = 0;
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    stub_require_stream(stream);
    REQUIRE(has_pool(current - 1));
    return cuMemFree_v2(address);
}

CUresult cuMemHostAlloc(void** start, size_t bytes, unsigned flags) {
    REQUIRE(current);
    return *start = malloc(bytes), 0;
}

CUresult cuMemFreeHost(void* start) {
    REQUIRE(current);
    return free(start), 0;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream stream) {
    stub_require_stream(stream);
    return memset(stub_pointer(address), value, bytes), 0;
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    stub_require_stream(stream);
    return memcpy(stub_pointer(to), stub_pointer(from), bytes), 0;
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context, size_t bytes,
                           CUstream stream) {
    stub_require_stream(stream);
    REQUIRE((uintptr_t)to_context == current && (uintptr_t)from_context == from >> 56);
    require_wait(stream, (uintptr_t)from_context);
    note("copy", "between GPUs");
    if (!peers_are("lossy")) memcpy(stub_pointer(to), (void*)(uintptr_t)(from << 8 >> 8), bytes);
    return 0;
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    return queue_copy(stream, (struct Copy){stub_pointer(to), from, bytes}, "upload"), 0;
}

CUresult cuMemcpyDtoHAsync_v2(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return queue_copy(stream, (struct Copy){to, stub_pointer(from), bytes}, "download"), 0;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    REQUIRE(current && flags == CU_EVENT_DISABLE_TIMING);
    return *event = calloc(1, sizeof(Event)), 0;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    require_own(stream);
    pthread_mutex_lock(&queues_lock);
    *(Event*)event = (Event){.stream = (uintptr_t)stream, .queued = queue_of((uintptr_t)stream)->queued};
    pthread_mutex_unlock(&queues_lock);
    return 0;
}

CUresult cuEventSynchronize(CUevent event) {
    make_copies_before((Event*)event);
    return ((Event*)event)->was_queried = 1, 0;
}

CUresult cuEventQuery(CUevent event) {
    if (((Event*)event)->was_queried) return cuEventSynchronize(event);
    ((Event*)event)->was_queried = 1;
    return CUDA_ERROR_NOT_READY;
}

CUresult cuEventDestroy_v2(CUevent event) { return free(event), 0; }

// The stub of NVRTC makes images that name their GPU.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    int capability = 0;
    sscanf(image, "sm_%d", &capability);
    REQUIRE(current && capability == capabilities[current - 1]);
    return *module = (CUmodule)current, 0;
}

CUresult cuModuleUnload(CUmodule module) { return stub_require_stream(module), 0; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    stub_require_stream(module);
    return *function = (CUfunction)module, 0;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value == 96 << 10);
    return 0;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** arguments,
                        void** extra) {
    stub_require_stream(function);
    stub_require_stream(stream);
    REQUIRE(grid_x && grid_y && grid_z && block_x % 32 == 0 && block_y == 1 && block_z == 1);
    REQUIRE(shared_bytes <= 96 << 10 && !extra);
    // Every kernel's first argument is memory of this GPU. The delta rule's backward pass leaves that output out.
    CUdeviceptr first = *(CUdeviceptr*)arguments[0];
    stub_pointer(first ? first : *(CUdeviceptr*)arguments[1]);
    return 0;
}
