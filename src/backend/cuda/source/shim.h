// Lets a C++ compiler build the kernels for the CPU: a fiber for each thread, one block at a time.
//
// It is stricter than a GPU, so that what works there by luck fails here. A warp runs as far as it can
// before the next one starts, shared memory starts as NaN, and all threads must reach every barrier.

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <mutex>
#include <type_traits>
#include <utility>
#include <vector>

#define INLINE inline
#define __global__
#define __launch_bounds__(threads)
#define __expf expf
#define EXPORTED extern "C" __attribute__((visibility("default")))
using std::max;
using std::min;

struct Index {
    unsigned x, y, z;
};
static Index threadIdx, blockIdx, blockDim;

namespace shim {

enum Waiting { NOTHING, WARP, BLOCK, FINISHED };

// What `__builtin_setjmp` saves. It is several times as fast as the C library's, and switching is most of the work.
typedef void* Resumption[5];

struct Fiber {
    Resumption resume;
    Waiting waiting;
    unsigned exchanges;
};

constexpr size_t STACK_BYTES = 128 << 10, GUARD_BYTES = 4096;
static Fiber fibers[1024];
static unsigned started;
static Resumption scheduler;
// The lanes of a warp hand over to each other: so many more will run, each so far from the last.
static int lanes_left, lane_step;
static std::function<void()> body;
static std::vector<unsigned char> shared;
static const char* fault;
static std::mutex running;

// `__builtin_longjmp` may not stand in a function that calls `__builtin_setjmp`.
__attribute__((noinline)) static void jump(Resumption to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) static void yield(Waiting waiting) {
    fibers[threadIdx.x].waiting = waiting;
    if (__builtin_setjmp(fibers[threadIdx.x].resume)) return;
    if (lanes_left == 0) jump(scheduler);
    lanes_left--;
    threadIdx.x += lane_step;
    jump(fibers[threadIdx.x].resume);
}

// Only a fiber's first start is a `setcontext`, which costs a system call.
__attribute__((noinline)) static void start_fiber() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {new char[STACK_BYTES], 0, STACK_BYTES};
    makecontext(&context, [] { for (;;) yield(FINISHED), body(); }, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Runs each lane of a warp until it waits.
__attribute__((noinline)) static void run_warp(unsigned first_thread, bool reversed) {
    threadIdx.x = first_thread;
    lanes_left = 31;
    lane_step = reversed ? -1 : 1;
    if (!__builtin_setjmp(scheduler)) jump(fibers[first_thread].resume);
}

// Odd blocks take their threads in reverse, so that a race shows whichever side is meant to win.
static void run_block(bool reversed) {
    for (unsigned thread = 0; thread < blockDim.x; thread++) fibers[thread].exchanges = 0;
    auto nth = [&](unsigned count) { return reversed ? blockDim.x - 1 - count : count; };
    do {
        for (unsigned first = 0; first < blockDim.x; first += 32) {
            do {
                run_warp(nth(first), reversed);
                for (unsigned count = first; count < first + 32; count++) {
                    if (fibers[nth(count)].waiting != fibers[nth(first)].waiting) fault = "a warp diverged";
                }
            } while (!fault && fibers[nth(first)].waiting == WARP);
            if (fibers[nth(first)].waiting != fibers[nth(0)].waiting) fault = "some warps missed a barrier";
        }
    } while (!fault && fibers[0].waiting == BLOCK);
}

// Shows each lane what all lanes of its warp offer. Two sets of slots, as a lane can be one turn ahead.
template <class T>
const T* exchange(const T& offer) {
    static T slots[2][32];
    T* these = slots[fibers[threadIdx.x].exchanges++ % 2];
    these[threadIdx.x % 32] = offer;
    yield(WARP);
    return these;
}

// How `emulator/module.rs` spells a parameter's type: lower case where memory is only read.
template <class T>
constexpr char letter() {
    if constexpr (std::is_pointer_v<T>) {
        using To = std::remove_pointer_t<T>;
        char kind = std::is_same_v<const To, const float> ? 'f' : sizeof(To) == 1 ? 'b' : sizeof(To) == 2 ? 'h' : 'w';
        return std::is_const_v<To> ? kind : kind - 'a' + 'A';
    }
    return std::is_same_v<T, float> ? 'r' : sizeof(T) == 8 ? 'l' : std::is_signed_v<T> ? 'i' : 'u';
}

template <class... Parameters>
const char* signature(void (*)(Parameters...)) {
    static const char letters[] = {letter<Parameters>()..., 0};
    return letters;
}

template <class... Parameters, size_t... AT>
void call(void (*kernel)(Parameters...), const uint64_t* arguments, std::index_sequence<AT...>) {
    kernel(*(const Parameters*)&arguments[AT]...);
}

// `geometry` is the grid, the threads of a block, and its bytes of shared memory. Returns the fault, if any.
template <class... Parameters>
const char* launch(void (*kernel)(Parameters...), const unsigned* geometry, const uint64_t* arguments) {
    std::lock_guard<std::mutex> one_at_a_time(running);
    // After a fault, fibers are left in the middle of a kernel.
    if (std::exchange(fault, nullptr)) started = 0;
    blockDim = {geometry[3], 1, 1};
    for (; started < blockDim.x; started++) threadIdx.x = started, start_fiber();
    body = [&] { call(kernel, arguments, std::index_sequence_for<Parameters...>()); };
    for (unsigned block = 0; block < geometry[0] * geometry[1] * geometry[2] && !fault; block++) {
        blockIdx = {block % geometry[0], block / geometry[0] % geometry[1], block / geometry[0] / geometry[1]};
        shared.assign(geometry[4] + GUARD_BYTES, 0xff);
        run_block(block % 2);
        const unsigned char* guard = shared.data() + geometry[4];
        if (guard[0] != 0xff || memcmp(guard, guard + 1, GUARD_BYTES - 1)) fault = "it wrote past its shared memory";
    }
    return fault;
}

}  // namespace shim

#define EXPORT(kernel)                                                                      \
    EXPORTED const char* signature_of_##kernel() { return shim::signature(kernel); }        \
    EXPORTED const char* launch_##kernel(const unsigned* geometry, const uint64_t* values) { \
        return shim::launch(kernel, geometry, values);                                      \
    }

inline void __syncthreads() { shim::yield(shim::BLOCK); }
inline float __shfl_sync(unsigned, float value, int lane) { return shim::exchange(value)[lane]; }
inline float __shfl_xor_sync(unsigned, float value, int mask) { return __shfl_sync(0, value, threadIdx.x % 32 ^ mask); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

// What follows stands in for `hardware.cuh`, by the PTX manual's account of each instruction.

inline unsigned char* shared_memory() { return shim::shared.data(); }

template <class Pair>
Pair pair_from_lane(Pair pair, int lane) {
    return shim::exchange(pair)[lane];
}

inline float from_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short to_f16(float value) { return __builtin_bit_cast(unsigned short, (_Float16)value); }

template <bool TRANSPOSED>
void load_matrices(unsigned (&out)[4], const void* row) {
    if ((uintptr_t)row % 16) shim::fault = "a row for ldmatrix is not aligned";
    const unsigned short* const* rows = shim::exchange((const unsigned short*)row);
    unsigned group = threadIdx.x % 32 / 4, first = threadIdx.x % 4 * 2;
    for (int matrix = 0; matrix < 4; matrix++) {
        auto at = [&](unsigned i) { return TRANSPOSED ? rows[8 * matrix + i][group] : rows[8 * matrix + group][i]; };
        out[matrix] = at(first) | (unsigned)at(first + 1) << 16;
    }
    // A GPU's lanes read at once; here one could go on to overwrite what the next has yet to read.
    shim::yield(shim::WARP);
}

inline void multiply_on_tensor_cores(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    struct Elements {
        float a[8], b[4];
    } own;
    auto element = [](unsigned pair, int i) {
        unsigned short bits = pair >> 16 * (i % 2);
        return STORAGE == BF16 ? __uint_as_float((unsigned)bits << 16) : from_f16(bits);
    };
    for (int i = 0; i < 8; i++) own.a[i] = element(a[i / 2], i);
    for (int i = 0; i < 4; i++) own.b[i] = element(i < 2 ? b0 : b1, i);
    const Elements* all = shim::exchange(own);
    for (int i = 0; i < 4; i++) {
        int row = threadIdx.x % 32 / 4 + i / 2 * 8, col = threadIdx.x % 4 * 2 + i % 2;
        for (int k = 0; k < 16; k++) {
            float left = all[row % 8 * 4 + k % 8 / 2].a[k / 8 * 4 + row / 8 * 2 + k % 2];
            c[i] += left * all[col * 4 + k % 8 / 2].b[k / 8 * 2 + k % 2];
        }
    }
}
