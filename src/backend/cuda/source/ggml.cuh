// The types of `kernels/src/quant/ggml.rs`, to the bit.

// In the order of `Type` there.
enum GgmlType { Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4 };

INLINE float half_at(const u8* bytes) { return from_f16(bytes[0] | bytes[1] << 8); }

// A field of bits in each of 8 neighbouring bytes.
struct Fields {
    const u8* bytes;
    int shift, width;

    INLINE int operator[](int i) const { return bytes[i] >> shift & ((1 << width) - 1); }
};

// 8 neighbouring values of a block. Each is scale * (code - zero) - offset, and `high` has a code's upper bits.
struct Eight {
    Fields low, high;
    int zero;
    float scale, offset;
};

// The scale and the offset of one of the eight parts of a Q4_K or Q5_K block. Each has six bits.
INLINE Eight with_six_bit_scales(Fields low, Fields high, const u8* block, int part) {
    const u8* packed = block + 4;
    int scale = part < 4 ? packed[part] & 63 : (packed[part + 4] & 15) | packed[part - 4] >> 6 << 4;
    int offset = part < 4 ? packed[part + 4] & 63 : packed[part + 4] >> 4 | packed[part] >> 6 << 4;
    return {low, high, 0, half_at(block) * scale, half_at(block + 2) * offset};
}

// The values from number `at` of the block on. A block of 256 has eight parts of 32 values, and 16 groups of 16.
INLINE Eight eight_at(const u8* block, int type, int at) {
    int part = at / 32, in_part = at % 32, group = at / 16;
    Fields none = {block, 0, 0};
    auto nibbles = [&](int first) { return Fields{block + first + at % 16, group % 2 * 4, 4}; };
    auto pairs = [&](int first) { return Fields{block + first + part / 4 * 32 + in_part, part % 4 * 2, 2}; };
    auto halves = [&](int first) { return Fields{block + first + part / 2 * 32 + in_part, part % 2 * 4, 4}; };
    switch (type) {
    case Q4_0: return {nibbles(2), none, 8, half_at(block), 0.0f};
    case Q4_1: return {nibbles(4), none, 0, half_at(block), -half_at(block + 2)};
    case Q5_0: return {nibbles(6), none, 16, half_at(block), 0.0f};
    case Q5_1: return {nibbles(8), none, 0, half_at(block), -half_at(block + 2)};
    case Q8_0: return {{block + 2 + at, 0, 8}, none, 128, half_at(block), 0.0f};
    case Q2_K:
        return {pairs(16), none, 0, half_at(block + 80) * (block[group] & 15), half_at(block + 82) * (block[group] >> 4)};
    case Q3_K: {
        int scale = (block[96 + group % 8] >> group / 8 * 4 & 15) | (block[104 + group % 4] >> group / 4 * 2 & 3) << 4;
        return {pairs(32), {block + in_part, part, 1}, 4, half_at(block + 108) * (scale - 32), 0.0f};
    }
    case Q4_K: return with_six_bit_scales(halves(16), none, block, part);
    case Q5_K: return with_six_bit_scales(halves(48), {block + 16 + in_part, part, 1}, block, part);
    case Q6_K: {
        Fields low = {block + part / 4 * 64 + part % 2 * 32 + in_part, part % 4 / 2 * 4, 4};
        return {low, pairs(128), 32, half_at(block + 208) * (signed char)block[192 + group], 0.0f};
    }
    case IQ4_NL: return {nibbles(2), none, 0, half_at(block), 0.0f};
    case IQ4_XS: {
        int scale = (block[4 + part / 2] >> part % 2 * 4 & 15) | (block[2 + part / 4] >> part % 4 * 2 & 3) << 4;
        return {nibbles(8 + 16 * part), none, 0, half_at(block) * (scale - 32), 0.0f};
    }
    default:
        // MXFP4's scale is 2^(exponent - 128), which is subnormal for the two least exponents.
        return {nibbles(1), none, 0, __uint_as_float(block[0] < 2 ? 0x200000u << block[0] : (block[0] - 1u) << 23), 0.0f};
    }
}

// The 8 values from number `first` on, which 8 divides. `levels` is null where codes stand for themselves.
INLINE void read_ggml(float (&values)[8], const u8* blocks, const float* levels, int type, int block_bytes, i64 first) {
    int len_bits = (type >= Q2_K && type <= Q6_K) || type == IQ4_XS ? 8 : 5;
    const u8* block = blocks + (first >> len_bits) * block_bytes;
    int at = first & ((1 << len_bits) - 1);
    Eight eight = eight_at(block, type, at);
    // In these two types, one byte has the fifth bits of all 8.
    int fifth_bits = type == Q5_0 ? block[2 + at / 8] : type == Q5_1 ? block[4 + at / 8] : 0;
    int sign_flip = type == Q8_0 ? 128 : 0;
    UNROLL for (int i = 0; i < 8; i++) {
        int code = (eight.low[i] | eight.high[i] << eight.low.width | (fifth_bits >> i & 1) << 4) ^ sign_flip;
        values[i] = eight.scale * (levels ? levels[code] : (float)(code - eight.zero)) - eight.offset;
    }
}
