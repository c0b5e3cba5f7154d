// AdamW and the gradient norm over many tensors in one launch. A block takes a stretch of one tensor.

// Values that share a scale in 8-bit state; as many as a block has threads.
constexpr int BLOCK = 256;

struct Entry {
    float* weights;
    float* gradients;
    // The copy of the weights that matmuls use; null where they use the weights.
    Stored* rounded;
    // As `Moments` in `ops/moments.rs` lays it out.
    float* state;
    u32 len, coded, first_block, unused;
};

INLINE Entry entry_of_block(const Entry* entries, int count) {
    int low = 0;
    for (int high = count; high - low > 1;) {
        int middle = (low + high) / 2;
        if (entries[middle].first_block <= blockIdx.x) low = middle;
        else high = middle;
    }
    return entries[low];
}

KERNEL sum_squares(float* sums, const Entry* entries, int count, u32 stretch) {
    Entry entry = entry_of_block(entries, count);
    u32 first = (blockIdx.x - entry.first_block) * stretch;
    float sum = 0.0f;
    for (u32 at = first + threadIdx.x; at < entry.len && at < first + stretch; at += blockDim.x) {
        sum += entry.gradients[at] * entry.gradients[at];
    }
    sum = across_block(sum, Sum());
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

struct Codebook {
    float levels[256], upper_bounds[256];
};

// Ties go to the lower level.
INLINE u8 nearest(const Codebook& book, float value) {
    int code = 0;
    UNROLL for (int step = 128; step > 0; step /= 2) {
        if (value > book.upper_bounds[code + step - 1]) code += step;
    }
    return code;
}

// The arithmetic of the CPU's kernel, in its order. It clears the gradients.
KERNEL update(const Entry* entries, int count, const Codebook* books, float gradient_scale, float beta1, float beta2,
              float complement1, float complement2, float epsilon, float decay, float step_size,
              float variance_correction) {
    Entry entry = entry_of_block(entries, count);
    u32 block = blockIdx.x - entry.first_block, blocks = (entry.len + BLOCK - 1) / BLOCK;
    u32 at = block * BLOCK + threadIdx.x;
    u8* codes = (u8*)(entry.state + 2 * blocks);
    float moments[2] = {};
    if (at < entry.len) {
        UNROLL for (int m = 0; m < 2; m++) {
            i64 index = (i64)m * entry.len + at;
            moments[m] =
                entry.coded ? books[m].levels[codes[index]] * entry.state[m * blocks + block] : entry.state[index];
        }
        float gradient = entry.gradients[at] * gradient_scale;
        moments[0] = moments[0] * beta1 + gradient * complement1;
        moments[1] = moments[1] * beta2 + gradient * gradient * complement2;
        float weight =
            entry.weights[at] * decay - step_size * moments[0] / (sqrtf(moments[1]) / variance_correction + epsilon);
        entry.weights[at] = weight;
        entry.gradients[at] = 0.0f;
        if (entry.rounded) entry.rounded[at] = narrow(weight);
    }
    UNROLL for (int m = 0; m < 2; m++) {
        i64 index = (i64)m * entry.len + at;
        if (!entry.coded) {
            if (at < entry.len) entry.state[index] = moments[m];
            continue;
        }
        // Its barriers also keep the old scale until every thread has read it.
        float peak = across_block(fabsf(moments[m]), Max());
        if (at < entry.len) codes[index] = nearest(books[m], moments[m] / (peak > 0.0f ? peak : 1.0f));
        if (threadIdx.x == 0) entry.state[m * blocks + block] = peak;
    }
}
