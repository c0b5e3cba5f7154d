// Kernels that treat each token's row by itself. blockIdx.x is the row, and a thread takes WIDTH
// neighbouring columns at a time; WIDTH divides the row's length. A kernel that takes `out_cols`
// fills the first columns of rows of that length.

#define EACH(i) UNROLL for (int i = 0; i < WIDTH; i++)
// The first of each of this thread's groups of columns.
#define COLUMNS(col, cols) for (int col = threadIdx.x * WIDTH; col < (cols); col += blockDim.x * WIDTH)

INLINE i64 row_start(int cols) { return (i64)blockIdx.x * cols; }

// `b` and `bias` may be null, and `out` may be `a`.
KERNEL add(Stored* out, int out_cols, const Stored* a, const Stored* b, float b_scale, const float* bias, int cols) {
    COLUMNS(col, cols) {
        float sum[WIDTH] = {}, left[WIDTH], right[WIDTH] = {};
        if (bias) load_floats(sum, bias + col);
        load(left, a + row_start(cols) + col);
        if (b) load(right, b + row_start(cols) + col);
        EACH(i) sum[i] += left[i] + b_scale * right[i];
        store(out + row_start(out_cols) + col, sum);
    }
}

KERNEL dropout(Stored* out, const Stored* x, const u32* token_keys, u32 module_key, u32 threshold, float kept,
               int cols) {
    u32 token_key = token_keys[blockIdx.x];
    COLUMNS(col, cols) {
        float values[WIDTH];
        load(values, x + row_start(cols) + col);
        EACH(i) values[i] *= is_dropped(token_key, module_key, col + i, threshold) ? 0.0f : kept;
        store(out + row_start(cols) + col, values);
    }
}

KERNEL scale_rows(Stored* out, const Stored* x, const float* factors, int cols) {
    COLUMNS(col, cols) {
        float values[WIDTH];
        load(values, x + row_start(cols) + col);
        EACH(i) values[i] *= factors[blockIdx.x];
        store(out + row_start(cols) + col, values);
    }
}

KERNEL weigh_rows(Stored* out, const Stored* x, const Stored* factors, int cols) {
    float factor = widen(factors[blockIdx.x]);
    COLUMNS(col, cols) {
        float values[WIDTH];
        load(values, x + row_start(cols) + col);
        EACH(i) values[i] *= factor;
        store(out + row_start(cols) + col, values);
    }
}

// `out` has one column.
KERNEL dot_rows(Stored* out, const Stored* a, const Stored* b, int cols) {
    float sum = 0.0f, left[WIDTH], right[WIDTH];
    COLUMNS(col, cols) {
        load(left, a + row_start(cols) + col);
        load(right, b + row_start(cols) + col);
        EACH(i) sum += left[i] * right[i];
    }
    sum = across_block(sum, Sum());
    if (threadIdx.x == 0) out[blockIdx.x] = narrow(sum);
}

// x * gains + residual + bias, where the last two may be null.
KERNEL scale_columns(Stored* out, const Stored* x, const float* gains, const Stored* residual, const float* bias,
                     int cols) {
    COLUMNS(col, cols) {
        float values[WIDTH], factors[WIDTH], residuals[WIDTH] = {}, biases[WIDTH] = {};
        load(values, x + row_start(cols) + col);
        load_floats(factors, gains + col);
        if (residual) load(residuals, residual + row_start(cols) + col);
        if (bias) load_floats(biases, bias + col);
        EACH(i) values[i] = values[i] * factors[i] + residuals[i] + biases[i];
        store(out + row_start(cols) + col, values);
    }
}

// Row r is the weighted sum of the rows of x that sources[starts[r]..starts[r + 1]] names. Null weights are ones.
KERNEL mix_rows(Stored* out, const Stored* x, const u32* starts, const u32* sources, const float* weights,
                int cols) {
    COLUMNS(col, cols) {
        float sum[WIDTH] = {}, values[WIDTH];
        for (u32 at = starts[blockIdx.x]; at < starts[blockIdx.x + 1]; at++) {
            float weight = weights ? weights[at] : 1.0f;
            load(values, x + (i64)sources[at] * cols + col);
            EACH(i) sum[i] += weight * values[i];
        }
        store(out + row_start(cols) + col, sum);
    }
}

// Like `mix_rows`, but an entry is multiplied by the row of `filter` that its tap names. The bias may be null.
KERNEL convolve(Stored* out, const Stored* x, const u32* starts, const u32* sources, const u32* taps,
                const float* filter, const float* bias, int cols) {
    COLUMNS(col, cols) {
        float sum[WIDTH] = {}, values[WIDTH], weights[WIDTH];
        if (bias) load_floats(sum, bias + col);
        for (u32 at = starts[blockIdx.x]; at < starts[blockIdx.x + 1]; at++) {
            load(values, x + (i64)sources[at] * cols + col);
            load_floats(weights, filter + (i64)taps[at] * cols + col);
            EACH(i) sum[i] += weights[i] * values[i];
        }
        store(out + row_start(cols) + col, sum);
    }
}

// A row is normalized as (x - mean) * scale.
struct Spread {
    float mean, scale;
};

INLINE Spread spread_of(const Stored* row, int cols, bool centred, float epsilon) {
    float mean = 0.0f, squares = 0.0f, values[WIDTH];
    if (centred) {
        COLUMNS(col, cols) {
            load(values, row + col);
            EACH(i) mean += values[i];
        }
        mean = across_block(mean, Sum()) / cols;
    }
    COLUMNS(col, cols) {
        load(values, row + col);
        EACH(i) squares += (values[i] - mean) * (values[i] - mean);
    }
    return {mean, 1.0f / sqrtf(across_block(squares, Sum()) / cols + epsilon)};
}

// LayerNorm if `centred`, else RMSNorm. The bias may be null.
KERNEL normalize(Stored* out, int out_cols, const Stored* x, const float* weight, const float* bias, int centred,
                 float epsilon, int cols) {
    Spread spread = spread_of(x + row_start(cols), cols, centred, epsilon);
    COLUMNS(col, cols) {
        float values[WIDTH], weights[WIDTH], biases[WIDTH] = {};
        load(values, x + row_start(cols) + col);
        load_floats(weights, weight + col);
        if (bias) load_floats(biases, bias + col);
        EACH(i) values[i] = (values[i] - spread.mean) * spread.scale * weights[i] + biases[i];
        store(out + row_start(out_cols) + col, values);
    }
}

// `d_residual` is added to the result, and may be null.
KERNEL normalize_backward(Stored* dx, const Stored* dy, const Stored* d_residual, const Stored* x, const float* weight,
                          int centred, float epsilon, int cols) {
    Spread spread = spread_of(x + row_start(cols), cols, centred, epsilon);
    float normed[WIDTH], d_normed[WIDTH];
    auto load_columns = [&](int col) {
        float weights[WIDTH];
        load(normed, x + row_start(cols) + col);
        load(d_normed, dy + row_start(cols) + col);
        load_floats(weights, weight + col);
        EACH(i) normed[i] = (normed[i] - spread.mean) * spread.scale, d_normed[i] *= weights[i];
    };
    float along_ones = 0.0f, along_x = 0.0f;
    COLUMNS(col, cols) {
        load_columns(col);
        EACH(i) along_ones += d_normed[i], along_x += d_normed[i] * normed[i];
    }
    along_ones = centred ? across_block(along_ones, Sum()) / cols : 0.0f;
    along_x = across_block(along_x, Sum()) / cols;
    COLUMNS(col, cols) {
        load_columns(col);
        float sum[WIDTH] = {};
        if (d_residual) load(sum, d_residual + row_start(cols) + col);
        EACH(i) sum[i] += (d_normed[i] - along_ones - normed[i] * along_x) * spread.scale;
        store(dx + row_start(cols) + col, sum);
    }
}

// WIDTH channels of a head's first half, and those that RoPE pairs them with. WIDTH divides `half`.
struct Pairs {
    float low[WIDTH], high[WIDTH];
};

INLINE Pairs load_pairs(const Stored* from, int half) {
    Pairs pairs;
    load(pairs.low, from);
    load(pairs.high, from + half);
    return pairs;
}

INLINE void store_pairs(Stored* to, int half, const Pairs& pairs) {
    store(to, pairs.low);
    store(to + half, pairs.high);
}

// A direction of -1 turns the pairs back.
INLINE Pairs turned(const Pairs& x, const float* cosines, const float* sines, float direction) {
    float cosine[WIDTH], sine[WIDTH];
    load_floats(cosine, cosines);
    load_floats(sine, sines);
    Pairs out;
    EACH(i) out.low[i] = x.low[i] * cosine[i] - x.high[i] * sine[i] * direction;
    EACH(i) out.high[i] = x.high[i] * cosine[i] + x.low[i] * sine[i] * direction;
    return out;
}

// Turns channels i and i + half of each head, and copies the head's further channels. WIDTH divides `head_dim`.
KERNEL rotate(Stored* out, const Stored* x, const float* cosines, const float* sines, float direction, int half,
              int head_dim, int cols) {
    int heads = cols / head_dim, kept = head_dim - 2 * half;
    COLUMNS(pair, heads * half) {
        i64 at = row_start(cols) + pair / half * head_dim + pair % half;
        i64 angle = row_start(half) + pair % half;
        store_pairs(out + at, half, turned(load_pairs(x + at, half), cosines + angle, sines + angle, direction));
    }
    COLUMNS(other, heads * kept) {
        i64 at = row_start(cols) + other / kept * head_dim + 2 * half + other % kept;
        *(Pack<Stored, WIDTH>*)(out + at) = *(const Pack<Stored, WIDTH>*)(x + at);
    }
}

// In the order of `Activation` in `kernels/src/spec.rs`, and with its constants.
enum Activation { SILU, GELU, GELU_TANH, SIGMOID, IDENTITY, CLAMPED_SWIGLU };
constexpr float SWIGLU_SLOPE = 1.702f, SWIGLU_LIMIT = 7.0f;

// A function's value at a point, and its derivative there.
struct Point {
    float value, slope;
};

// x * sigmoid(linear * x + cubic * x^3)
INLINE Point swish(float x, float linear, float cubic) {
    float open = 1.0f / (1.0f + __expf(-x * (linear + cubic * x * x)));
    return {x * open, open + x * open * (1.0f - open) * (linear + 3.0f * cubic * x * x)};
}

INLINE Point activated(int activation, float x) {
    if (activation == SILU) return swish(x, 1.0f, 0.0f);
    // (1 + tanh(u)) / 2 is the sigmoid of 2u.
    if (activation == GELU_TANH) return swish(x, 1.5957691f, 0.071354816f);
    if (activation == GELU) {
        float open = 0.5f + 0.5f * erff(x * 0.70710678f);
        return {x * open, open + x * 0.39894228f * __expf(-0.5f * x * x)};
    }
    if (activation == SIGMOID) {
        float open = 1.0f / (1.0f + __expf(-x));
        return {open, open * (1.0f - open)};
    }
    if (activation == IDENTITY) return {x, 1.0f};
    Point within = swish(x > SWIGLU_LIMIT ? SWIGLU_LIMIT : x, SWIGLU_SLOPE, 0.0f);
    return {within.value, x > SWIGLU_LIMIT ? 0.0f : within.slope};
}

// What the activated gate is multiplied by.
INLINE Point factor_of(int activation, float up) {
    if (activation != CLAMPED_SWIGLU) return {up, 1.0f};
    if (fabsf(up) > SWIGLU_LIMIT) return {(up < 0.0f ? -SWIGLU_LIMIT : SWIGLU_LIMIT) + 1.0f, 0.0f};
    return {up + 1.0f, 1.0f};
}

// One row of activation(gate) * up; `up` may be null.
INLINE void activate_row(Stored* out, const Stored* gate, const Stored* up, int activation, int cols) {
    COLUMNS(col, cols) {
        float gates[WIDTH], ups[WIDTH];
        load(gates, gate + col);
        if (up) load(ups, up + col);
        EACH(i) gates[i] = activated(activation, gates[i]).value * (up ? factor_of(activation, ups[i]).value : 1.0f);
        store(out + col, gates);
    }
}

INLINE void activate_row_backward(Stored* d_gate, Stored* d_up, const Stored* dy, const Stored* gate, const Stored* up,
                                  int activation, int cols) {
    COLUMNS(col, cols) {
        float gates[WIDTH], ups[WIDTH], dys[WIDTH], d_gates[WIDTH], d_ups[WIDTH];
        load(gates, gate + col);
        load(dys, dy + col);
        if (up) load(ups, up + col);
        EACH(i) {
            Point here = activated(activation, gates[i]), factor = up ? factor_of(activation, ups[i]) : Point{1.0f, 0.0f};
            d_ups[i] = dys[i] * here.value * factor.slope;
            d_gates[i] = dys[i] * factor.value * here.slope;
        }
        store(d_gate + col, d_gates);
        if (up) store(d_up + col, d_ups);
    }
}

KERNEL activate(Stored* out, const Stored* gate, const Stored* up, int activation, int cols) {
    i64 row = row_start(cols);
    activate_row(out + row, gate + row, up ? up + row : up, activation, cols);
}

KERNEL activate_backward(Stored* d_gate, Stored* d_up, const Stored* dy, const Stored* gate, const Stored* up,
                         int activation, int cols) {
    i64 row = row_start(cols);
    activate_row_backward(d_gate + row, d_up + row, dy + row, gate + row, up ? up + row : up, activation, cols);
}

// A row of `joined` has `cols` gates, and then as many ups.
KERNEL activate_joined(Stored* out, int out_cols, const Stored* joined, int activation, int cols) {
    const Stored* gate = joined + row_start(2 * cols);
    activate_row(out + row_start(out_cols), gate, gate + cols, activation, cols);
}

KERNEL activate_joined_backward(Stored* d_joined, int out_cols, const Stored* dy, const Stored* joined, int activation,
                                int cols) {
    Stored* d_gate = d_joined + row_start(out_cols);
    const Stored* gate = joined + row_start(2 * cols);
    activate_row_backward(d_gate, d_gate + cols, dy + row_start(cols), gate, gate + cols, activation, cols);
}
