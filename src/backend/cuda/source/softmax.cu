// The log-probability of each token's target, a block for each token.
//
// The logits are in `stored_logits` or, if that is null, in `wide_logits`. Their rows have `cols` elements, of which
// those past the vocabulary are padding. Unless `d_logits` is null, it gets each value's gradient by the logits,
// times the token's factor. A `cap` of 0 is none.
KERNEL target_log_probs(float* log_probs, Stored* d_logits, const Stored* stored_logits, const float* wide_logits,
                        const u32* targets, const float* factors, float cap, int vocabulary, int cols) {
    i64 start = (i64)blockIdx.x * cols;
    int target = targets[blockIdx.x];
    auto capped = [&](int at) {
        float logit = stored_logits ? widen(stored_logits[start + at]) : wide_logits[start + at];
        return cap > 0.0f ? cap * tanhf(logit / cap) : logit;
    };
    // `others` leaves the target out, so that 1 - p stays exact as p nears 1.
    float own_peak = LOWEST, others = 0.0f;
    for (int at = threadIdx.x; at < vocabulary; at += blockDim.x) {
        float logit = capped(at);
        if (logit > own_peak) others *= __expf(own_peak - logit), own_peak = logit;
        if (at != target) others += __expf(logit - own_peak);
    }
    float peak = across_block(own_peak, Max());
    others = across_block(others * __expf(own_peak - peak), Sum());
    float total = others + expf(capped(target) - peak);
    if (threadIdx.x == 0) log_probs[blockIdx.x] = capped(target) - peak - logf(total);
    if (!d_logits) return;
    float scale = factors[blockIdx.x] / total;
    for (int at = threadIdx.x; at < vocabulary; at += blockDim.x) {
        float logit = capped(at), weight = at == target ? others : -__expf(logit - peak);
        if (cap > 0.0f) weight *= 1.0f - logit / cap * (logit / cap);
        d_logits[start + at] = narrow(weight * scale);
    }
    for (int at = vocabulary + threadIdx.x; at < cols; at += blockDim.x) d_logits[start + at] = narrow(0.0f);
}

// One token's logits, as its softmax takes them.
struct Distribution {
    const Stored* logits;
    float cap, temperature, peak, log_total;

    INLINE float capped(int at) const {
        float logit = widen(logits[at]);
        return cap > 0.0f ? cap * tanhf(logit / cap) : logit;
    }
    INLINE float log_prob(int at) const { return (capped(at) - peak) / temperature - log_total; }
};

// All threads of the block must call this.
INLINE Distribution distribution_of(const Stored* logits, float cap, float temperature, int vocabulary) {
    Distribution found = {logits, cap, temperature, 0.0f, 0.0f};
    float peak = LOWEST, total = 0.0f;
    for (int at = threadIdx.x; at < vocabulary; at += blockDim.x) peak = fmaxf(peak, found.capped(at));
    found.peak = across_block(peak, Max());
    for (int at = threadIdx.x; at < vocabulary; at += blockDim.x) total += __expf(found.log_prob(at));
    found.log_total = logf(across_block(total, Sum()));
    return found;
}

// Each token's divergence from the teacher and its own entropy, a block for each token. Unless `d_logits` is null,
// it gets `scale` times the divergence's gradient by the student's logits.
KERNEL diverge(float* results, Stored* d_logits, const Stored* student_logits, const Stored* teacher_logits,
               float student_cap, float teacher_cap, float temperature, float beta, float student_weight,
               float teacher_weight, float scale, int vocabulary, int student_cols, int teacher_cols) {
    i64 start = (i64)blockIdx.x * student_cols;
    Distribution student = distribution_of(student_logits + start, student_cap, temperature, vocabulary);
    Distribution teacher =
        distribution_of(teacher_logits + (i64)blockIdx.x * teacher_cols, teacher_cap, temperature, vocabulary);
    // Both KL terms are taken from this distribution: the student's, the teacher's or their mixture.
    auto log_target = [&](float own, float other) {
        if (beta == 0.0f) return own;
        if (beta == 1.0f) return other;
        return logf(fmaxf((1.0f - beta) * __expf(own) + beta * __expf(other), 1.2e-38f));
    };

    float of_student = 0.0f, of_teacher = 0.0f, entropy = 0.0f;
    for (int at = threadIdx.x; at < vocabulary; at += blockDim.x) {
        float own = student.log_prob(at), other = teacher.log_prob(at), target = log_target(own, other);
        of_student += __expf(own) * (own - target);
        of_teacher += __expf(other) * (other - target);
        entropy -= __expf(own) * own;
    }
    of_student = across_block(of_student, Sum());
    of_teacher = across_block(of_teacher, Sum());
    entropy = across_block(entropy, Sum());
    if (threadIdx.x == 0) {
        results[2 * blockIdx.x] = student_weight * of_student + teacher_weight * of_teacher;
        results[2 * blockIdx.x + 1] = entropy;
    }
    if (!d_logits) return;

    for (int at = threadIdx.x; at < vocabulary; at += blockDim.x) {
        float own = student.log_prob(at), other = teacher.log_prob(at);
        float slope = beta == 0.0f ? __expf(own) - __expf(other)
                                   : student_weight * __expf(own) * (own - log_target(own, other) - of_student);
        float bounded = student_cap > 0.0f ? student.capped(at) / student_cap : 0.0f;
        d_logits[start + at] = narrow(slope * (1.0f - bounded * bounded) * scale / temperature);
    }
    for (int at = vocabulary + threadIdx.x; at < student_cols; at += blockDim.x) d_logits[start + at] = narrow(0.0f);
}
