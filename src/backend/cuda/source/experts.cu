// Matmuls in which each expert's rows meet that expert's matrix. Only the GPU knows where an expert's rows start,
// so cuBLAS cannot do them. A quantized matrix is expanded a tile at a time, in shared memory.

// A block has ROWS rows of one expert and SIDE columns, and takes SIDE of the depth at a time.
// `launch/experts.rs` has the same numbers.
constexpr int ROWS = 128, SIDE = 64, THREADS = ROWS / 16 * 32;
// The padding puts the rows that a warp reads together into different banks.
constexpr int STRIDE = SIDE + 8;

// Fills COUNT rows of shared memory. read(values, row, col) gives 8 values, or leaves their zeros.
template <int COUNT, class Read>
INLINE void fill_tile(Stored* tile, Read read) {
    _Pragma("unroll 1") for (int index = threadIdx.x; index < COUNT * SIDE / 8; index += THREADS) {
        int row = index / (SIDE / 8), col = index % (SIDE / 8) * 8;
        float values[8] = {};
        read(values, row, col);
        store(tile + row * STRIDE + col, values);
    }
}

// sums += this warp's rows of `left` times `right`, which is stored as FACTOR says.
template <Factor FACTOR>
INLINE void add_product(Sums<SIDE>& sums, const Stored* left, const Stored* right) {
    left = lane_in<LEFT>(left + 16 * warp() * STRIDE, STRIDE);
    right = lane_in<FACTOR>(right, STRIDE);
    UNROLL_ON_TENSOR_CORES for (int k = 0; k < SIDE; k += 16) {
        Pair rows[4], cols[4];
        load_tile<LEFT>(rows, left + k, STRIDE);
        UNROLL for (int n = 0; n < SIDE / 8; n += 2) {
            load_tile<FACTOR>(cols, right + (FACTOR == RIGHT ? k * STRIDE + 8 * n : 8 * n * STRIDE + k), STRIDE);
            multiply(sums.at[n], rows, cols[0], cols[1]);
            multiply(sums.at[n + 1], rows, cols[2], cols[3]);
        }
    }
}

// The grid is [tiles of rows, tiles of columns], and may have more tiles of rows than the experts need. Each expert
// has a piece, of which only the shape and the source count. The bias may be null.
KERNEL __launch_bounds__(THREADS)
grouped_matmul(Stored* out, const Stored* x, const u32* starts, const Piece* pieces, const float* peak_levels,
               const float* bias, int experts, int transposed, int accumulate, int depth, int cols) {
    int expert = 0, tile = blockIdx.x;
    for (; expert < experts; expert++) {
        int tiles = (starts[expert + 1] - starts[expert] + ROWS - 1) / ROWS;
        if (tile < tiles) break;
        tile -= tiles;
    }
    if (expert == experts) return;
    i64 first_row = starts[expert] + tile * ROWS;
    int count = min(ROWS, (int)(starts[expert + 1] - first_row)), first_col = blockIdx.y * SIDE;
    Piece piece = pieces[expert];

    Stored *left = (Stored*)shared_memory(), *right = left + ROWS * STRIDE;
    Sums<SIDE> sums;
    for (int first = 0; first < depth; first += SIDE) {
        fill_tile<ROWS>(left, [&](float (&values)[8], int row, int col) {
            if (row >= count || first + col >= depth) return;
            const Stored* from = x + (first_row + row) * depth + first + col;
            if (depth % 8 == 0) return load(values, from);
            UNROLL for (int i = 0; i < 8; i++) values[i] = first + col + i < depth ? widen(from[i]) : 0.0f;
        });
        fill_tile<SIDE>(right, [&](float (&values)[8], int row, int col) {
            row += transposed ? first_col : first;
            col += transposed ? first : first_col;
            if (row < piece.rows && col < piece.cols) read_piece(values, piece, row, col, peak_levels);
        });
        __syncthreads();  // Both tiles are whole.
        if (16 * warp() < count) {
            if (transposed) add_product<RIGHT_TRANSPOSED>(sums, left, right);
            else add_product<RIGHT>(sums, left, right);
        }
        __syncthreads();  // All warps are done with the tiles, which the next turn overwrites.
    }
    sums.each([&](int half, int col, int n, int i) {
        if (row_of(half) >= count || first_col + col >= cols) return;
        Stored* to = out + (first_row + row_of(half)) * cols + first_col + col;
        float start = (accumulate ? widen(*to) : 0.0f) + (bias ? bias[(i64)expert * cols + first_col + col] : 0.0f);
        *to = narrow(sums.at[n][i] + start);
    });
}

// A thread of `grouped_gradient` has a square of this many rows and columns.
constexpr int SQUARE = 4;

// The grid is [squares, experts]. Each expert's matrix is [left_cols, right_cols].
KERNEL grouped_gradient(float* out, const Stored* left, const Stored* right, const u32* starts, float scale,
                        int left_cols, int right_cols) {
    int square = blockIdx.x * blockDim.x + threadIdx.x, across = (right_cols + SQUARE - 1) / SQUARE;
    int top = square / across * SQUARE, first_col = square % across * SQUARE;
    if (top >= left_cols) return;
    float sums[SQUARE][SQUARE] = {};
    for (i64 row = starts[blockIdx.y]; row < starts[blockIdx.y + 1]; row++) {
        float lefts[SQUARE], rights[SQUARE];
        UNROLL for (int i = 0; i < SQUARE; i++) {
            lefts[i] = top + i < left_cols ? widen(left[row * left_cols + top + i]) : 0.0f;
            rights[i] = first_col + i < right_cols ? widen(right[row * right_cols + first_col + i]) : 0.0f;
        }
        UNROLL for (int i = 0; i < SQUARE * SQUARE; i++) sums[i / SQUARE][i % SQUARE] += lefts[i / SQUARE] * rights[i % SQUARE];
    }
    UNROLL for (int i = 0; i < SQUARE * SQUARE; i++) {
        int row = top + i / SQUARE, col = first_col + i % SQUARE;
        if (row >= left_cols || col >= right_cols) continue;
        out[((i64)blockIdx.y * left_cols + row) * right_cols + col] += scale * sums[i / SQUARE][i % SQUARE];
    }
}
