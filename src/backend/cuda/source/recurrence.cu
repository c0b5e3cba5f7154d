// The gated delta rule, with the meaning that `DeltaRule` in `kernels/src/recurrence.rs` gives it.
//
// A group of lanes keeps one line of a head's state in registers, and takes it through the tokens. For each token:
//     S <- alpha S;   u = v - S^T k;   S <- S + beta k u^T;   out = S^T q
// Sums over the keys' channels are made by the owners of columns, and sums over the values' by the owners of rows.
// Given `u` and its gradient, rows and columns do not depend on each other. So the backward pass stores no states.

// A line has up to GROUP * PART values, and a block is one warp. `launch/recurrence.rs` has the same numbers.
constexpr int GROUP = 8, PART = 16;

struct Rule {
    int key_heads, value_heads, key_dim, value_dim;

    // Where a value head's channels start in a token's row: of the keys, and of the values.
    INLINE i64 key_start(i64 token, int head) const {
        return (token * key_heads + head / (value_heads / key_heads)) * key_dim;
    }
    INLINE i64 value_start(i64 token, int head) const { return (token * value_heads + head) * value_dim; }
    INLINE i64 state_start(i64 slot, int head) const { return value_start(slot, head) * key_dim; }
};

// A slot of -1 is none.
struct Run {
    int start, end, from, to;
};

struct Tree {
    int first_run, end_run;
};

struct alignas(8) Gate {
    float alpha, beta;
};

INLINE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

// A thread for each token and value head.
KERNEL delta_gates(Gate* gates, const Stored* a, const Stored* b, const float* rates, const float* biases, int heads,
                   i64 len) {
    i64 at = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= len) return;
    float x = widen(a[at]) + biases[at % heads];
    float softplus = fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x)));
    gates[at] = {expf(-rates[at % heads] * softplus), sigmoid(widen(b[at]))};
}

INLINE float as_float(float value) { return value; }
#if STORAGE != F32
INLINE float as_float(Stored value) { return widen(value); }
#endif

// This lane's part of a vector. Past the vector's end it has zeros.
struct Line {
    float at[PART] = {};

    template <class Visit>
    INLINE static void each(int len, Visit visit) {
        UNROLL for (int part = 0; part < PART; part++) {
            int index = part * GROUP + lane() % GROUP;
            if (index < len) visit(part, index);
        }
    }

    template <class T>
    INLINE static Line of(const T* values, int len, int stride = 1) {
        Line line;
        each(len, [&](int part, int index) { line.at[part] = as_float(values[(i64)index * stride]); });
        return line;
    }

    INLINE void scale(float factor) {
        UNROLL for (int part = 0; part < PART; part++) at[part] *= factor;
    }

    INLINE void add(float factor, const Line& other) {
        UNROLL for (int part = 0; part < PART; part++) at[part] += factor * other.at[part];
    }

    // Every lane of the warp must call this.
    INLINE float dot(const Line& other) const {
        float sum = 0.0f;
        UNROLL for (int part = 0; part < PART; part++) sum += at[part] * other.at[part];
        return across_lanes<GROUP>(sum, Sum());
    }
};

// The line that this lane's group owns among `count`. A group past the last repeats it, and writes nothing.
struct Owned {
    int index;
    bool exists;

    INLINE bool writes() const { return exists && lane() % GROUP == 0; }
};

INLINE Owned owned_of(int count) {
    int index = blockIdx.z * (32 / GROUP) + lane() / GROUP;
    return {min(index, count - 1), index < count};
}

// The grid is [trees, value heads, columns]. It writes the outputs, or else each token's `u`.
KERNEL delta_outputs(Stored* out, float* errors, float* states, const Stored* q, const Stored* k, const Stored* v,
                     const Gate* gates, const Tree* trees, const Run* runs, const Rule* shape) {
    Rule rule = *shape;
    int head = blockIdx.y;
    Owned column = owned_of(rule.value_dim);
    for (int index = trees[blockIdx.x].first_run; index < trees[blockIdx.x].end_run; index++) {
        Run run = runs[index];
        Line state;
        if (run.from >= 0 && column.exists) {
            state = Line::of(states + rule.state_start(run.from, head) + column.index, rule.key_dim, rule.value_dim);
        }
        for (i64 token = run.start; token < run.end; token++) {
            Gate gate = gates[token * rule.value_heads + head];
            i64 at = rule.value_start(token, head) + column.index;
            Line key = Line::of(k + rule.key_start(token, head), rule.key_dim);
            state.scale(gate.alpha);
            float error = widen(v[at]) - state.dot(key);
            state.add(gate.beta * error, key);
            if (out) {
                float read = state.dot(Line::of(q + rule.key_start(token, head), rule.key_dim));
                if (column.writes()) out[at] = narrow(read);
            } else if (column.writes()) {
                errors[at] = error;
            }
        }
        if (run.to < 0 || !column.exists) continue;
        float* slot = states + rule.state_start(run.to, head) + column.index;
        Line::each(rule.key_dim, [&](int part, int row) { slot[row * rule.value_dim] = state.at[part]; });
    }
}

// The same grid, backwards. `d_updates` gets the gradient of each `beta u`, and `d_states` those of the slots.
KERNEL delta_update_gradients(float* d_updates, float* d_states, const Stored* d_out, const Stored* q, const Stored* k,
                              const Gate* gates, const Tree* trees, const Run* runs, const Rule* shape) {
    Rule rule = *shape;
    int head = blockIdx.y;
    Owned column = owned_of(rule.value_dim);
    for (int index = trees[blockIdx.x].end_run - 1; index >= trees[blockIdx.x].first_run; index--) {
        Run run = runs[index];
        Line d_state;
        if (run.to >= 0 && column.exists) {
            d_state = Line::of(d_states + rule.state_start(run.to, head) + column.index, rule.key_dim, rule.value_dim);
        }
        for (i64 token = run.end - 1; token >= run.start; token--) {
            Gate gate = gates[token * rule.value_heads + head];
            i64 at = rule.value_start(token, head) + column.index;
            Line key = Line::of(k + rule.key_start(token, head), rule.key_dim);
            d_state.add(widen(d_out[at]), Line::of(q + rule.key_start(token, head), rule.key_dim));
            float d_update = d_state.dot(key);
            if (column.writes()) d_updates[at] = d_update;
            d_state.add(-gate.beta * d_update, key);
            d_state.scale(gate.alpha);
        }
        if (run.from < 0 || !column.exists) continue;
        float* slot = d_states + rule.state_start(run.from, head) + column.index;
        Line::each(rule.key_dim, [&](int part, int row) { slot[row * rule.value_dim] += d_state.at[part]; });
    }
}

// The grid is [runs, value heads, rows]. `dq` and `dk` get each value head's share, [tokens, value heads * key_dim].
KERNEL delta_key_gradients(float* dq, float* dk, const float* states, const float* d_states, const float* errors,
                           const float* d_updates, const Stored* d_out, const Stored* q, const Stored* k,
                           const Gate* gates, const Run* runs, const Rule* shape) {
    Rule rule = *shape;
    Run run = runs[blockIdx.x];
    int head = blockIdx.y;
    Owned row = owned_of(rule.key_dim);
    auto in_slot = [&](const float* slots, int slot) {
        return slot < 0 ? Line() : Line::of(slots + rule.state_start(slot, head) + row.index * rule.value_dim, rule.value_dim);
    };
    auto own = [&](i64 token) { return (token * rule.value_heads + head) * rule.key_dim + row.index; };

    Line state = in_slot(states, run.from);
    for (i64 token = run.start; token < run.end; token++) {
        Gate gate = gates[token * rule.value_heads + head];
        i64 start = rule.value_start(token, head);
        state.scale(gate.alpha);
        float through_error = -gate.beta * state.dot(Line::of(d_updates + start, rule.value_dim));
        state.add(gate.beta * widen(k[rule.key_start(token, head) + row.index]), Line::of(errors + start, rule.value_dim));
        float d_query = state.dot(Line::of(d_out + start, rule.value_dim));
        if (row.writes()) dq[own(token)] = d_query, dk[own(token)] = through_error;
    }
    Line d_state = in_slot(d_states, run.to);
    for (i64 token = run.end - 1; token >= run.start; token--) {
        Gate gate = gates[token * rule.value_heads + head];
        i64 start = rule.value_start(token, head), channel = rule.key_start(token, head) + row.index;
        d_state.add(widen(q[channel]), Line::of(d_out + start, rule.value_dim));
        float through_update = gate.beta * d_state.dot(Line::of(errors + start, rule.value_dim));
        if (row.writes()) dk[own(token)] += through_update;
        d_state.add(-gate.beta * widen(k[channel]), Line::of(d_updates + start, rule.value_dim));
        d_state.scale(gate.alpha);
    }
}

// The grid is [tokens, value heads]. The gradient of a token's `log alpha` is the sum, over it and all tokens that
// follow from it, of q . dq - v . dv, and `terms` gets those.
KERNEL delta_token_gradients(Stored* dq, Stored* dk, Stored* dv, Stored* db, float* terms, const float* query_shares,
                             const float* key_shares, const float* errors, const float* d_updates, const Stored* q,
                             const Stored* v, const Gate* gates, const Rule* shape) {
    Rule rule = *shape;
    int head = blockIdx.y, group = rule.value_heads / rule.key_heads;
    i64 token = blockIdx.x, own = token * rule.value_heads + head;
    float beta = gates[own].beta, term = 0.0f, d_beta = 0.0f;
    for (int col = lane(); col < rule.value_dim; col += 32) {
        i64 at = rule.value_start(token, head) + col;
        dv[at] = narrow(beta * d_updates[at]);
        term -= beta * d_updates[at] * widen(v[at]);
        d_beta += d_updates[at] * errors[at];
    }
    for (int col = lane(); col < rule.key_dim; col += 32) {
        i64 at = rule.key_start(token, head) + col;
        term += widen(q[at]) * query_shares[own * rule.key_dim + col];
        if (head % group != 0) continue;
        float d_query = 0.0f, d_key = 0.0f;
        for (i64 other = own; other < own + group; other++) {
            d_query += query_shares[other * rule.key_dim + col];
            d_key += key_shares[other * rule.key_dim + col];
        }
        dq[at] = narrow(d_query), dk[at] = narrow(d_key);
    }
    term = across_lanes<32>(term, Sum());
    d_beta = across_lanes<32>(d_beta, Sum());
    if (lane() == 0) terms[own] = term, db[own] = narrow(d_beta * beta * (1.0f - beta));
}

// A block for each tree, and a thread for each value head. `tails` starts as zeros, [slots, value heads].
KERNEL delta_decay_gradients(Stored* da, float* tails, const float* terms, const Stored* a, const float* rates,
                             const float* biases, const Tree* trees, const Run* runs, int heads) {
    for (int head = threadIdx.x; head < heads; head += blockDim.x) {
        for (int index = trees[blockIdx.x].end_run - 1; index >= trees[blockIdx.x].first_run; index--) {
            Run run = runs[index];
            float sum = run.to < 0 ? 0.0f : tails[run.to * heads + head];
            for (i64 token = run.end - 1; token >= run.start; token--) {
                i64 at = token * heads + head;
                sum += terms[at];
                da[at] = narrow(-sum * rates[head] * sigmoid(widen(a[at]) + biases[head]));
            }
            if (run.from >= 0) tails[run.from * heads + head] += sum;
        }
    }
}
