// What every kernel shares. STORAGE says how activations are stored; arithmetic is always in f32.
// No source has an #include, so a machine needs no toolkit headers to run them.

#define KERNEL extern "C" __global__ void
#define UNROLL _Pragma("unroll")

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;

#if STORAGE == F32
typedef float Stored;
INLINE float widen(Stored value) { return value; }
INLINE Stored narrow(float value) { return value; }
#elif STORAGE == F16
typedef u16 Stored;
INLINE float widen(Stored value) { return from_f16(value); }
INLINE Stored narrow(float value) { return to_f16(value); }
#else
typedef u16 Stored;
INLINE float widen(Stored value) { return __uint_as_float((u32)value << 16); }
INLINE Stored narrow(float value) {
    u32 bits = __float_as_uint(value);
    // To nearest, ties to even. The carry would turn a GPU's NaN, which is all ones, into zero.
    return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
}
#endif

INLINE float minus_infinity() { return __uint_as_float(0xff800000); }
// Where a running maximum starts: finite, so that two of them have a difference.
constexpr float LOWEST = -3.4028234e38f;

// Neighbours that move in 16-byte loads.
template <class T, int COUNT>
struct alignas(COUNT * sizeof(T) < 16 ? COUNT * sizeof(T) : 16) Pack {
    T at[COUNT];
};

template <int COUNT>
INLINE void load(float (&values)[COUNT], const Stored* from) {
    Pack<Stored, COUNT> pack = *(const Pack<Stored, COUNT>*)from;
    UNROLL for (int i = 0; i < COUNT; i++) values[i] = widen(pack.at[i]);
}

template <int COUNT>
INLINE void load_floats(float (&values)[COUNT], const float* from) {
    Pack<float, COUNT> pack = *(const Pack<float, COUNT>*)from;
    UNROLL for (int i = 0; i < COUNT; i++) values[i] = pack.at[i];
}

template <int COUNT>
INLINE void store(Stored* to, const float (&values)[COUNT]) {
    Pack<Stored, COUNT> pack;
    UNROLL for (int i = 0; i < COUNT; i++) pack.at[i] = narrow(values[i]);
    *(Pack<Stored, COUNT>*)to = pack;
}

constexpr u32 ALL_LANES = 0xffffffff;
INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return threadIdx.x / 32; }

struct Sum {
    INLINE float operator()(float a, float b) const { return a + b; }
};
struct Max {
    INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Combines the values of each group of LANES neighbouring lanes, in a fixed order.
template <int LANES, class Combine>
INLINE float across_lanes(float value, Combine combine) {
    UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// It takes the first float a warp of shared memory.
template <class Combine>
INLINE float across_block(float value, Combine combine) {
    float* of_warp = (float*)shared_memory();
    value = across_lanes<32>(value, combine);
    if (lane() == 0) of_warp[warp()] = value;
    __syncthreads();  // All warps have written.
    value = of_warp[0];
    for (int other = 1; other < blockDim.x / 32; other++) value = combine(value, of_warp[other]);
    __syncthreads();  // All warps have read, before the next use writes.
    return value;
}

// The hash of `Dropout` in `kernels/src/spec.rs`.
INLINE u32 mix(u32 bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return bits ^ bits >> 16;
}

INLINE bool is_dropped(u32 token_key, u32 module_key, u32 channel, u32 threshold) {
    return mix(mix(channel) ^ mix(token_key ^ module_key)) < threshold;
}
