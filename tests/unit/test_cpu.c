/* The CPU back end against the plain loops of plain_ops.h. Every case runs at 1, 2, 3 and 5 threads, which must give
 * the same bits, and checks all of its arrays, so a store to padding or to an input fails too. */
#include "check.h"
#include "cpu/plain_ops.h"

static nt__backend *backends[4];
static dice draws;
static char described[256]; /* the case, for messages */
#define DESCRIBE(...) snprintf(described, sizeof described, __VA_ARGS__)

/* ---- Arrays with a twin in doubles ---- */

typedef struct {
    const char *name;
    size_t count, bytes;
    nt__dtype type;
    char *allocation;
    void *data;     /* aligned only to an element, and ends where its allocation does */
    double *wanted; /* what `data` should hold */
    double slack;   /* the error allowed beyond half a step of `type`; below 0, the array is not checked */
} tensor;

static tensor tensors[16];
static size_t tensor_count;

static void *must_have(void *memory) {
    if (!memory) abort();
    return memory;
}

static double get(const tensor *t, size_t i) {
    return t->type == NT__F32 ? ((float *)t->data)[i] : decode_short(((uint16_t *)t->data)[i], t->type);
}

static void set(tensor *t, size_t i, double value) {
    if (t->type == NT__F32) ((float *)t->data)[i] = (float)value;
    else ((uint16_t *)t->data)[i] = encode_short(value, t->type);
    t->wanted[i] = get(t, i);
}

/* Random numbers in [-size, size). */
static tensor *make(const char *name, size_t count, nt__dtype type, double size) {
    tensor *t = &tensors[tensor_count++];
    size_t shift = (1 + roll(&draws, 16)) * nt__sizeof(type), bytes = count * nt__sizeof(type);
    char *allocation = must_have(malloc(shift + bytes));
    *t = (tensor){name, count, bytes, type, allocation, allocation + shift, must_have(calloc(count + 1, 8)), 0};
    for (size_t i = 0; i < count; i++) set(t, i, size * roll_real(&draws));
    return t;
}

static void *element(const tensor *t, size_t i) { return (char *)t->data + i * nt__sizeof(t->type); }

/* Compares each array with its twin, which then takes over the rounded values. */
static void compare_all(void) {
    for (tensor *t = tensors; t < tensors + tensor_count; t++) {
        for (size_t i = 0; i < t->count && t->slack >= 0; i++) {
            double found = get(t, i), wanted = t->wanted[i];
            t->wanted[i] = found;
            if (found == wanted || (isnan(found) && isnan(wanted))) continue;
            bool near = isfinite(wanted) && fabs(found - wanted) <= spacing(wanted, t->type) / 2 + t->slack;
            if (!CHECK_THAT(near, "%s: %s[%zu] is %.9g, wanted %.9g", described, t->name, i, found, wanted)) break;
        }
        t->slack = fmin(t->slack, 0);
    }
}

static void free_all(void) {
    for (; tensor_count > 0; tensor_count--) {
        free(tensors[tensor_count - 1].allocation);
        free(tensors[tensor_count - 1].wanted);
    }
}

/* Drives EVERYWHERE: called before each back end's turn and after the last, it restores and compares the arrays. */
static bool next_turn(size_t turn) {
    static char *before[NT__COUNT(tensors)], *after[NT__COUNT(tensors)];
    bool more = turn < NT__COUNT(backends);
    for (size_t i = 0; i < tensor_count; i++) {
        tensor *t = &tensors[i];
        if (turn == 0) before[i] = memcpy(must_have(malloc(t->bytes + 1)), t->data, t->bytes);
        else if (turn == 1) after[i] = memcpy(must_have(malloc(t->bytes + 1)), t->data, t->bytes);
        else if (t->slack >= 0) {
            CHECK_THAT(!memcmp(after[i], t->data, t->bytes), "%s: %s has other bits on %s", described, t->name,
                       backends[turn - 1]->name);
        }
        if (more) {
            memcpy(t->data, before[i], t->bytes);
        } else {
            free(before[i]);
            free(after[i]);
        }
    }
    return more;
}
#define EVERYWHERE(operation, op) \
    for (size_t turn = 0; next_turn(turn); turn++) backends[turn]->operation(backends[turn], op)

static bool coin(void) { return roll(&draws, 2); }
static nt__dtype any_type(void) { return coin() ? NT__F32 : coin() ? NT__BF16 : NT__F16; }
static size_t one_of(const size_t *choices, size_t count) { return choices[roll(&draws, count)]; }
#define ONE_OF(...) one_of((size_t[]){__VA_ARGS__}, NT__COUNT(((size_t[]){__VA_ARGS__})))

/* Elements from the first of a matrix to its last. */
static size_t extent(size_t rows, size_t columns, size_t stride) { return rows ? (rows - 1) * stride + columns : 0; }

/* ---- Conversions and exp ---- */

static bool same_short(uint16_t found, uint16_t wanted, nt__dtype type) {
    return found == wanted || (isnan(decode_short(found, type)) && isnan(decode_short(wanted, type)));
}

static void every_16_bit_value_widens_exactly(void) {
    static uint16_t shorts[65536], others[65536];
    static float floats[65536];
    static double doubles[65536];
    for (size_t i = 0; i < 65536; i++) shorts[i] = (uint16_t)i;
    for (nt__dtype type = NT__BF16; type <= NT__F16; type++) {
        nt__dtype other = type == NT__BF16 ? NT__F16 : NT__BF16;
        nt__cast(floats, NT__F32, shorts, type, 65536);
        nt__cast(doubles, NT__F64, shorts, type, 65536);
        nt__cast(others, other, shorts, type, 65536);
        for (size_t i = 0; i < 65536; i++) {
            double wanted = decode_short(shorts[i], type);
            bool exact = floats[i] == wanted && doubles[i] == wanted && !signbit(floats[i]) == !signbit(wanted);
            CHECK_THAT(isnan(wanted) ? isnan(floats[i]) && isnan(doubles[i]) : exact, "type %d: %zx", type, i);
            CHECK_THAT(same_short(others[i], encode_short(wanted, other), other), "type %d: %zx", type, i);
        }
    }
}

/* Each high half of an fp32, with the low halves that lie on and beside the ties of both types. */
static void narrowing_rounds_to_nearest_even(void) {
    static const uint32_t lows[] = {0,      1,      0xFFF,  0x1000, 0x1001, 0x2000, 0x3000,
                                    0x4000, 0x7FFF, 0x8000, 0x8001, 0xEFFF, 0xF000, 0xFFFF};
    static uint16_t shorts[65536];
    static float floats[65536];
    for (size_t low = 0; low < NT__COUNT(lows); low++) {
        for (uint32_t i = 0; i < 65536; i++) memcpy(&floats[i], &(uint32_t){i << 16 | lows[low]}, 4);
        for (nt__dtype type = NT__BF16; type <= NT__F16; type++) {
            nt__cast(shorts, type, floats, NT__F32, 65536);
            for (size_t i = 0; i < 65536; i++) {
                CHECK_THAT(same_short(shorts[i], encode_short(floats[i], type), type), "type %d: %a gave %x", type,
                           floats[i], shorts[i]);
            }
        }
    }
}

static void doubles_are_rounded_once(void) {
    for (nt__dtype type = NT__BF16; type <= NT__F16; type++) {
        for (uint16_t below = 0; isfinite(decode_short(below + 1, type)); below++) {
            double tie = (decode_short(below, type) + decode_short(below + 1, type)) / 2;
            double near_tie[3] = {tie * (1 - 1e-12), tie, -tie * (1 + 1e-12)};
            uint16_t found[3];
            nt__cast(found, type, near_tie, NT__F64, 3);
            CHECK(found[0] == below && found[1] == below + below % 2 && found[2] == 0x8000 + below + 1);
        }
    }
    float floats[2];
    nt__cast(floats, NT__F32, (double[]){0.1, -1e300}, NT__F64, 2);
    CHECK(floats[0] == 0.1f && floats[1] == -INFINITY);
}

static float vector_exp(float x) { return nt__first_lane(nt__exp(nt__splat(x))); }

static void exp_is_accurate_and_safe(void) {
    for (int i = 0; i < 200000; i++) {
        float x = roll_real(&draws) * (i % 2 ? 87.0f : 1.0f);
        CHECK_NEAR(vector_exp(x), exp((double)x), 2 * spacing(exp((double)x), NT__F32));
    }
    CHECK(vector_exp(0) == 1 && isnan(vector_exp(NAN)));
    CHECK(vector_exp(-88) == 0 && vector_exp(-1e10f) == 0 && vector_exp(-FLT_MAX) == 0 && vector_exp(-INFINITY) == 0);
    CHECK(vector_exp(89) == INFINITY && vector_exp(1e10f) == INFINITY && vector_exp(INFINITY) == INFINITY);
}

static void axpby_scales_adds_and_transposes(void) {
    static const double norms_sq[] = {0, 6.25};
    for (int trial = 0; trial < 60; trial++) {
        nt__axpby_op op = {.rows = ONE_OF(0, 1, 3, 70, 130), .columns = roll(&draws, 150), .transposed = coin()};
        op.to_type = any_type(), op.from_type = any_type();
        op.beta = coin() ? 0 : -0.75f;
        op.norm_sq = coin() ? &norms_sq[trial % 2] : NULL;
        op.alpha = op.norm_sq == norms_sq ? 3e-7f : 1.5f;
        op.to_stride = op.columns + roll(&draws, 3);
        op.from_stride = (op.transposed ? op.rows : op.columns) + roll(&draws, 3);
        DESCRIBE("axpby %zu x %zu", op.rows, op.columns);
        tensor *to = make("to", op.rows * op.to_stride, op.to_type, 1);
        tensor *from = make("from", (op.transposed ? op.columns : op.rows) * op.from_stride, op.from_type, 1);
        op.to = to->data;
        op.from = from->data;
        EVERYWHERE(axpby, &op);
        double alpha = !op.norm_sq ? 1.5 : trial % 2 ? 0.6 : 3;
        for (size_t i = 0; i < op.rows * op.columns; i++) {
            size_t row = i / op.columns, column = i % op.columns;
            double x = from->wanted[op.transposed ? column * op.from_stride + row : row * op.from_stride + column];
            to->wanted[row * op.to_stride + column] = alpha * x + op.beta * to->wanted[row * op.to_stride + column];
        }
        to->slack = 2e-6;
        compare_all();
        free_all();
    }
}

static void copy_converts_and_adds(void) {
    for (int trial = 0; trial < 60; trial++) {
        nt__copy_op op = {.rows = ONE_OF(0, 1, 3, 40), .to_type = any_type(), .from_type = any_type(), .add = coin()};
        op.columns = trial % 6 ? roll(&draws, 70) : 50000 / nt__max(op.rows, 1);
        op.to_stride = op.columns + roll(&draws, 3);
        op.from_stride = op.columns + roll(&draws, 3);
        DESCRIBE("copy %zu x %zu", op.rows, op.columns);
        tensor *to = make("to", op.rows * op.to_stride, op.to_type, 1);
        tensor *from = make("from", op.rows * op.from_stride, op.from_type, 1);
        op.to = to->data;
        op.from = from->data;
        EVERYWHERE(copy, &op);
        for (size_t i = 0; i < op.rows * op.columns; i++) {
            double *wanted = &to->wanted[i / op.columns * op.to_stride + i % op.columns];
            *wanted = (op.add ? *wanted : 0) + from->wanted[i / op.columns * op.from_stride + i % op.columns];
        }
        to->slack = op.add ? 2e-7 : 0;
        compare_all();
        free_all();
    }
}

/* ---- Matmul ---- */

static tensor *make_operand(const char *name, size_t rows, size_t columns, size_t *stride, nt__dtype type) {
    *stride = columns + ONE_OF(0, 0, 1, 7);
    if (rows < 70 && roll(&draws, 8) == 0) *stride = nt__round_up(columns, 512); /* such rows are packed */
    return make(name, extent(rows, columns, *stride), type, 1);
}

/* Bit 0 of `form` transposes B, and bit 1 A. */
static void check_matmul(size_t m, size_t n, size_t k, size_t form, nt__dtype type) {
    nt__matmul_op op = {.m = m, .n = n, .k = k, .b_transposed = form & 1, .a_transposed = form & 2, .type = type};
    op.out_type = roll(&draws, 3) ? type : NT__F32;
    DESCRIBE("matmul %zu x %zu x %zu, form %zu, types %d and %d", m, n, k, form, type, op.out_type);
    tensor *a = make_operand("a", op.a_transposed ? k : m, op.a_transposed ? m : k, &op.a_stride, type);
    tensor *b = make_operand("b", op.b_transposed ? n : k, op.b_transposed ? k : n, &op.b_stride, type);
    tensor *out = make_operand("out", m, n, &op.out_stride, op.out_type);
    tensor *addend = coin() ? out : coin() ? make("addend", out->count, op.out_type, 1) : NULL;
    op.a = a->data;
    op.b = b->data;
    op.out = out->data;
    op.addend = addend ? addend->data : NULL;
    for (size_t i = 0; i < out->count && addend != out; i++) {
        if (i % op.out_stride >= n) continue;
        set(out, i, NAN); /* it must not be read */
        if (addend) out->wanted[i] = addend->wanted[i];
    }
    EVERYWHERE(matmul, &op);
    plain_matmul(&op, out->wanted, a->wanted, b->wanted);
    out->slack = 1e-6 + 1e-7 * (double)k;
    compare_all();
    free_all();
}

static void matmul_at_small_sizes(void) {
    for (size_t trial = 0; trial < 600; trial++) {
        size_t m = roll(&draws, 30), n = roll(&draws, 120), k = roll(&draws, 40);
        check_matmul(m, n, k, trial % 4, any_type());
    }
}

static void matmul_across_blocks_and_slices(void) {
    static const size_t shapes[][3] = {{101, 131, 67}, {21, 50, 1301}, {2100, 19, 21}, {13, 1700, 35},
                                       {64, 96, 128},  {9, 350, 600},  {7, 1535, 383}}; /* the last fills a slice */
    for (size_t i = 0; i < NT__COUNT(shapes); i++) {
        for (size_t form = 0; form < 3; form++) {
            check_matmul(shapes[i][0], shapes[i][1], shapes[i][2], form, NT__F32);
            check_matmul(shapes[i][0], shapes[i][1], shapes[i][2], form, coin() ? NT__BF16 : NT__F16);
        }
    }
}

/* On AVX-512, whole tiles of these slices prefetch inside the micro-kernel. The last two shapes fill a slice. */
static void matmul_with_large_slices(void) {
    static const size_t shapes[][3] = {{9, 700, 767}, {9, 1535, 383}, {17, 767, 767}};
    for (size_t i = 0; i < NT__COUNT(shapes); i++) {
        for (size_t form = 0; form < 3; form++) {
            check_matmul(shapes[i][0], shapes[i][1], shapes[i][2], form, NT__F32);
            check_matmul(shapes[i][0], shapes[i][1], shapes[i][2], form, i ? NT__F16 : NT__BF16);
        }
    }
}

static void matmul_with_few_rows(void) {
    for (size_t m = 1; m <= 9; m++) check_matmul(m, 500 + m, 128 + 5 * (m - 1), 1, (nt__dtype)(m % 3));
    check_matmul(NT__GEMV_ROWS, 2 * NT__GEMV_BAND, 19, 1, NT__BF16); /* full bands */
    check_matmul(2, 2 * NT__GEMV_BAND + 1, 19, 1, NT__F32);
    check_matmul(1, 21, 3000, 1, NT__F16);                   /* some threads get an empty band */
    check_matmul(1, 2 * NT__GEMV_BAND + 5, 37, 0, NT__BF16); /* one row times a matrix that is not transposed */
    check_matmul(1, 21, NT__GEMV_DEPTH, 0, NT__F32);
}

/* ---- Attention ---- */

typedef struct {
    nt__attention_op op;
    plain_attention_arrays plain;
    tensor *q, *kv, *out, *lse, *dq, *dkv;
    int32_t *starts;
} attention_case;

/* A row of `kv` is the keys, then the values, then perhaps padding. */
static attention_case make_attention(nt__attention_op op, size_t document_length) {
    size_t width = op.heads * op.head_dim, kv_width = op.kv_heads * op.head_dim, rows = op.batch * op.queries;
    op.q_stride = width + ONE_OF(0, 3);
    op.kv_stride = 2 * kv_width + ONE_OF(0, 5);
    op.scale = 1 / sqrtf((float)op.head_dim);
    DESCRIBE("attention %zu x %zu/%zu x %zu, %zu queries at %zu, %zu keys at %zu, window %zu, documents %zu, type %d",
             op.batch, op.heads, op.kv_heads, op.head_dim, op.queries, op.query_offset, op.keys, op.key_offset,
             op.window, document_length, op.type);
    attention_case c = {.starts = must_have(calloc(rows + 1, sizeof(int32_t)))};
    for (size_t n = 0; n < rows && document_length; n++) {
        size_t position = op.query_offset + n % op.queries;
        if (n % op.queries == 0) c.starts[n] = (int32_t)(position - roll(&draws, nt__min(position, 40) + 1));
        else c.starts[n] = roll(&draws, document_length) ? c.starts[n - 1] : (int32_t)position;
        op.doc_starts = c.starts;
    }
    c.q = make("q", rows * op.q_stride, op.type, 4);
    c.kv = make("kv", op.batch * op.keys * op.kv_stride + kv_width, op.type, 1);
    c.out = make("out", rows * width, op.type, 1);
    c.lse = make("lse", rows * op.heads, NT__F32, 1);
    c.dq = make("dq", c.q->count, op.type, 1);
    c.dkv = make("dkv", c.kv->count, op.type, 1);
    tensor *d_out = make("d_out", c.out->count, op.type, 1);
    tensor *scratch_floats = make("scratch", nt__attention_scratch(&op, true), NT__F32, NAN);
    scratch_floats->slack = -1;
    op.q = c.q->data;
    op.k = c.kv->data;
    op.v = element(c.kv, kv_width);
    op.out = c.out->data;
    op.lse = c.lse->data;
    op.d_out = d_out->data;
    op.dq = c.dq->data;
    op.dk = c.dkv->data;
    op.dv = element(c.dkv, kv_width);
    op.scratch = scratch_floats->data;
    c.op = op;
    c.plain = (plain_attention_arrays){c.q->wanted,   c.kv->wanted,  c.kv->wanted + kv_width,
                                       c.out->wanted, c.lse->wanted, d_out->wanted,
                                       c.dq->wanted,  c.dkv->wanted, c.dkv->wanted + kv_width};
    return c;
}

/* The bf16 micro-kernel rounds each weight of a sum over keys or queries, by up to 2^-8 of itself. */
static void check_attention(nt__attention_op shape, size_t document_length) {
    attention_case c = make_attention(shape, document_length);
    double rounding = shape.type == NT__BF16 && backends[0]->fast_bf16 ? 0x1p-8 : 0;
    EVERYWHERE(attention_forward, &c.op);
    plain_attention(&c.op, c.plain);
    c.out->slack = 3e-6 + rounding;
    c.lse->slack = 6e-6;
    compare_all();

    if (c.op.batch == 1 && roll(&draws, 4) == 0) c.op.keys = c.op.keys * 2 / 3; /* fewer than out and lse stem from */
    EVERYWHERE(attention_backward, &c.op);
    for (size_t i = 0; i < c.dq->count; i++) c.dq->wanted[i] *= i % c.op.q_stride >= c.op.heads * c.op.head_dim;
    for (size_t i = 0; i < c.op.batch * c.op.keys * c.op.kv_stride; i++) {
        c.dkv->wanted[i] *= i % c.op.kv_stride >= 2 * c.op.kv_heads * c.op.head_dim;
    }
    plain_attention_backward(&c.op, c.plain);
    c.dq->slack = 1e-5 + rounding;
    c.dkv->slack = 5e-5 + 4 * rounding;
    compare_all();
    free_all();
    free(c.starts);
}

static void attention_with_any_mask(void) {
    for (int trial = 0; trial < 120; trial++) {
        nt__attention_op op = {.batch = ONE_OF(1, 1, 2), .kv_heads = ONE_OF(1, 1, 2), .type = any_type()};
        op.heads = op.kv_heads * ONE_OF(1, 1, 2, 3);
        op.head_dim = ONE_OF(2, 6, 16, 22, 32);
        op.queries = roll(&draws, ONE_OF(6, 40, 220));
        op.keys = coin() ? op.queries : roll(&draws, ONE_OF(3, 220));
        op.key_offset = ONE_OF(0, 0, 37, 2000000000);
        op.query_offset = op.key_offset + ONE_OF(0, 0, 5, op.keys);
        op.key_offset += ONE_OF(0, 0, 0, 21, 300);
        op.window = ONE_OF(0, 0, 0, 1, 17, 100);
        check_attention(op, ONE_OF(0, 0, 3, 60));
    }
}

static void attention_at_model_sizes(void) {
    static const size_t shapes[][5] = {/* batch, heads, kv heads, head size, rows */
                                       {2, 2, 1, 32, 256}, {1, 1, 1, 48, 256}, {1, 3, 1, 64, 200}, {1, 1, 1, 256, 70},
                                       {1, 2, 1, 16, 801}, {1, 1, 1, 130, 50}, {6, 3, 3, 8, 100}};
    for (size_t i = 0; i < NT__COUNT(shapes); i++) {
        const size_t *s = shapes[i];
        check_attention(
            (nt__attention_op){
                .batch = s[0], .heads = s[1], .kv_heads = s[2], .head_dim = s[3], .queries = s[4], .keys = s[4]},
            0);
    }
    nt__attention_op op = {.batch = 1, .heads = 3, .kv_heads = 1, .head_dim = 10, .queries = 777, .keys = 790};
    op.query_offset = 13;
    op.window = 150;
    op.type = NT__BF16;
    check_attention(op, 300);
}

static void attention_against_a_long_cache(void) {
    for (size_t trial = 0; trial < 6; trial++) {
        nt__attention_op op = {.batch = 1, .heads = 4, .kv_heads = 2, .keys = 500, .type = (nt__dtype)(trial % 3)};
        op.head_dim = trial % 2 ? 64 : 40;
        op.queries = 1 + trial / 2;
        op.query_offset = 450;
        op.window = ONE_OF(0, 333);
        check_attention(op, 0);
    }
}

/* A score of thousands overflows exp unless the largest is taken off first; a NaN must reach the output. */
static void attention_with_extreme_scores(void) {
    for (size_t queries = 1; queries <= 21; queries += 20) {
        nt__attention_op shape = {
            .batch = 1, .heads = 1, .kv_heads = 1, .head_dim = 4, .keys = 200, .query_offset = 200};
        shape.queries = queries;
        attention_case c = make_attention(shape, 0);
        for (size_t i = 0; i < c.q->count; i++) set(c.q, i, 1);
        set(c.kv, 150 * c.op.kv_stride, 9000);
        backends[0]->attention_forward(backends[0], &c.op);
        for (size_t i = 0; i < c.out->count; i++) CHECK(get(c.out, i) == c.plain.v[150 * c.op.kv_stride + i % 4]);
        set(c.kv, 70 * c.op.kv_stride, NAN);
        backends[0]->attention_forward(backends[0], &c.op);
        for (size_t i = 0; i < c.out->count; i++) CHECK(isnan(get(c.out, i)) && isnan(get(c.lse, i / 4)));
        free_all();
        free(c.starts);
    }
}

/* A product with a weight of 0 still spreads a NaN. So if the NaN in the first and last row of every input stays near
 * them, the masked tiles in between were never multiplied. */
static void attention_skips_masked_tiles(void) {
    const size_t rows = 600, reach = 150;
    for (size_t trial = 0; trial < 4; trial++) {
        nt__attention_op shape = {.batch = 1, .heads = 1, .kv_heads = 1, .head_dim = 4, .keys = rows};
        shape.queries = trial < 2 ? rows : 1;
        shape.query_offset = trial < 2 ? 0 : rows / 2;
        shape.window = trial % 2 ? 20 : 0;
        attention_case c = make_attention(shape, trial % 2 ? 0 : 8);
        for (size_t row = 0; row < rows; row += rows - 1) {
            for (size_t i = 0; i < 8; i++) set(c.kv, row * c.op.kv_stride + i, NAN);
            if (trial < 2) set(c.q, row * c.op.q_stride, NAN);
        }
        backends[0]->attention_forward(backends[0], &c.op);
        if (trial < 2) backends[0]->attention_backward(backends[0], &c.op);
        else CHECK(!isnan(get(c.out, 0)));
        for (size_t row = reach; row < rows - reach && trial < 2; row++) {
            double dk = get(c.dkv, row * c.op.kv_stride), dv = get(c.dkv, row * c.op.kv_stride + 4);
            CHECK_THAT(!isnan(get(c.out, row * 4) + get(c.dq, row * c.op.q_stride) + dk + dv), "row %zu", row);
        }
        free_all();
        free(c.starts);
    }
}

/* ---- Row kernels ---- */

static void embedding_of_a_shard(void) {
    int32_t tokens[600];
    for (int trial = 0; trial < 24; trial++) {
        nt__embed_op op = {.rows = ONE_OF(0, 7, 600),
                           .width = ONE_OF(1, 19, 64),
                           .first = ONE_OF(0, 10),
                           .count = ONE_OF(0, 25, 25, 25),
                           .tokens = tokens,
                           .padding_idx = coin() ? 12 : -1,
                           .type = any_type()};
        op.grad_type = coin() ? NT__F32 : op.type;
        DESCRIBE("embedding %zu x %zu, types %d and %d", op.rows, op.width, op.type, op.grad_type);
        for (size_t n = 0; n < op.rows; n++) tokens[n] = (int32_t)roll(&draws, 40);
        tensor *x = make("x", op.rows * op.width, op.type, 1), *table = make("table", op.count * op.width, op.type, 1);
        tensor *d_table = make("d_table", table->count, op.grad_type, 1);
        op.x = x->data;
        op.table = table->data;
        op.d_table = d_table->data;
        EVERYWHERE(embed_backward, &op);
        EVERYWHERE(embed_forward, &op);
        for (size_t i = 0; i < x->count; i++) {
            size_t token = (size_t)tokens[i / op.width], at = (token - op.first) * op.width + i % op.width;
            bool here = token >= op.first && token < op.first + op.count;
            if (here && (int32_t)token != op.padding_idx) d_table->wanted[at] += x->wanted[i];
            x->wanted[i] = here ? table->wanted[at] : 0;
        }
        d_table->slack = 5e-6;
        compare_all();
        free_all();
    }
}

static void check_rmsnorm(size_t rows, size_t width, nt__dtype type) {
    nt__rmsnorm_op op = {
        .rows = rows, .width = width, .eps = 0.01f, .type = type, .grad_type = coin() ? NT__F32 : type};
    DESCRIBE("rmsnorm %zu x %zu, types %d and %d", rows, width, type, op.grad_type);
    tensor *x = make("x", rows * width, type, 2), *weight = make("weight", width, type, 1);
    tensor *y = make("y", x->count, type, 1), *r = make("r", rows, NT__F32, 1);
    op.x = x->data;
    op.weight = weight->data;
    op.y = y->data;
    op.rstd = r->data;
    EVERYWHERE(rmsnorm_forward, &op);
    plain_rmsnorm(&op, y->wanted, r->wanted, x->wanted, weight->wanted);
    y->slack = r->slack = 3e-6;
    compare_all();

    tensor *dy = make("dy", x->count, type, 1), *addend = coin() ? make("addend", x->count, type, 1) : NULL;
    tensor *dx = coin() ? y : addend && coin() ? addend : dy, *d_weight = make("d_weight", width, op.grad_type, 1);
    op.dy = dy->data;
    op.addend = addend ? addend->data : NULL;
    op.dx = dx->data;
    op.d_weight = d_weight->data;
    EVERYWHERE(rmsnorm_backward, &op);
    double *sums = must_have(calloc(x->count + 1, sizeof *sums));
    if (addend) memcpy(sums, addend->wanted, x->count * sizeof *sums);
    plain_rmsnorm_backward(&op, sums, d_weight->wanted, dy->wanted, x->wanted, weight->wanted, r->wanted);
    memcpy(dx->wanted, sums, x->count * sizeof *sums);
    free(sums);
    dx->slack = 5e-6;
    d_weight->slack = 1e-6 + 1e-7 * (double)rows;
    compare_all();
    free_all();
}

static void rmsnorm_both_ways(void) {
    for (int trial = 0; trial < 40; trial++) {
        size_t rows = ONE_OF(0, 1, 5, 70, 333);
        check_rmsnorm(rows, 1 + roll(&draws, 100), any_type());
    }
    check_rmsnorm(2500, 32, NT__F32);
    check_rmsnorm(3001, 64, NT__BF16); /* a row for each token and head */
    check_rmsnorm(2111, 128, NT__F32);
}

/* One row's d_weight does not fit the workspace. With x = dy = weight = r = 1, each row adds 1 to it, and dx is 0. */
static void rmsnorm_wider_than_the_workspace(void) {
    size_t width = NT__WORKSPACE_FLOATS + 5, wrong = 0;
    float *ones = must_have(malloc(2 * width * sizeof *ones)), *results = must_have(calloc(3 * width, sizeof *results));
    for (size_t i = 0; i < 2 * width; i++) ones[i] = 1;
    nt__rmsnorm_op op = {.rows = 2,
                         .width = width,
                         .x = ones,
                         .weight = ones,
                         .rstd = ones,
                         .dy = ones,
                         .dx = results + width,
                         .d_weight = results};
    backends[0]->rmsnorm_backward(backends[0], &op);
    for (size_t i = 0; i < 3 * width; i++) wrong += results[i] != (i < width ? 2.0f : 0.0f);
    CHECK(wrong == 0);
    free(ones);
    free(results);
}

static void bias_both_ways(void) {
    for (int trial = 0; trial < 40; trial++) {
        nt__bias_op op = {.rows = ONE_OF(0, 1, 15, 33, 300), .width = ONE_OF(0, 1, 21, 128, 391), .type = any_type()};
        op.grad_type = coin() ? NT__F32 : op.type;
        DESCRIBE("bias %zu x %zu, types %d and %d", op.rows, op.width, op.type, op.grad_type);
        tensor *y = make("y", op.rows * op.width, op.type, 1), *bias = make("bias", op.width, op.type, 1);
        tensor *d_bias = make("d_bias", op.width, op.grad_type, 1);
        op.y = y->data;
        op.bias = bias->data;
        op.d_bias = d_bias->data;
        EVERYWHERE(bias_backward, &op);
        EVERYWHERE(bias_forward, &op);
        for (size_t i = 0; i < y->count; i++) {
            d_bias->wanted[i % op.width] += y->wanted[i];
            y->wanted[i] += bias->wanted[i % op.width];
        }
        y->slack = 2e-7;
        d_bias->slack = 1e-6 + 3e-8 * (double)op.rows;
        compare_all();
        free_all();
    }
}

static void rope_both_ways(void) {
    for (int trial = 0; trial < 30; trial++) {
        nt__rope_op op = {.rows = ONE_OF(0, 9, 150),
                          .heads = ONE_OF(1, 3),
                          .head_dim = ONE_OF(2, 10, 32, 48, 64),
                          .period = ONE_OF(1, 50),
                          .inverse = coin(),
                          .type = any_type()};
        bool biased = trial % 3 == 0;
        op.stride = op.heads * op.head_dim + (biased ? op.head_dim * ONE_OF(0, 2) : ONE_OF(0, 11));
        DESCRIBE("rope %zu x %zu x %zu, type %d", op.rows, op.heads, op.head_dim, op.type);
        tensor *x = make("x", op.rows * op.stride, op.type, 1);
        tensor *table = make("table", op.period * op.head_dim, NT__F32, 1);
        op.x = x->data;
        op.table = table->data;
        tensor *bias = make("bias", op.stride, op.type, 1);
        if (biased) op.bias = bias->data;
        EVERYWHERE(rope, &op);
        for (size_t i = 0; biased && i < x->count; i++) x->wanted[i] += bias->wanted[i % op.stride];
        plain_rope(&op, x->wanted, table->wanted);
        x->slack = biased ? 1e-6 : 2e-7;
        compare_all();
        free_all();
    }
}

#define ACTIVATIONS (NT__RELU_SQUARED + 1)

static void swiglu_both_ways(void) {
    for (int trial = 0; trial < 15 * ACTIVATIONS; trial++) {
        nt__swiglu_op op = {.rows = ONE_OF(0, 3, 150), .width = ONE_OF(0, 1, 21, 64, 99), .type = any_type()};
        op.activation = (nt__activation)(trial % ACTIVATIONS);
        DESCRIBE("swiglu %zu x %zu, type %d, activation %d", op.rows, op.width, op.type, op.activation);
        tensor *y = make("y", op.rows * op.width, op.type, 1), *gate_up = make("gate_up", 2 * y->count, op.type, 4);
        if (y->count) set(gate_up, 0, coin() ? -500 : coin() ? -88 : NAN);
        op.gate_up = gate_up->data;
        op.y = y->data;
        EVERYWHERE(swiglu_forward, &op);
        plain_swiglu(&op, y->wanted, gate_up->wanted, NULL, NULL);
        y->slack = 5e-6;
        compare_all();

        tensor *dy = make("dy", y->count, op.type, 1), *d_gate_up = gate_up;
        if (coin()) d_gate_up = make("d_gate_up", gate_up->count, op.type, 1);
        bool y_again = coin();
        op.y = y_again ? dy->data : NULL;
        op.dy = dy->data;
        op.d_gate_up = d_gate_up->data;
        EVERYWHERE(swiglu_backward, &op);
        plain_swiglu(&op, y_again ? dy->wanted : NULL, gate_up->wanted, d_gate_up->wanted, dy->wanted);
        dy->slack = d_gate_up->slack = 5e-6;
        compare_all();
        free_all();
    }
}

/* With up = dy = 1 the results are f and f' themselves. */
static void activations_are_accurate_everywhere(void) {
    enum { COUNT = 20001 };
    static float gate_up[2][COUNT], d_gate_up[2][COUNT], y[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        gate_up[0][i] = i % 2 ? 12 * roll_real(&draws) : ldexpf(roll_real(&draws), (int)roll(&draws, 60) - 20);
        gate_up[1][i] = 1;
    }
    gate_up[0][0] = 0;
    for (int kind = 0; kind < ACTIVATIONS; kind++) {
        nt__swiglu_op op = {1, COUNT, gate_up, y, gate_up[1], d_gate_up, NT__F32, .activation = (nt__activation)kind};
        backends[0]->swiglu_backward(backends[0], &op);
        for (size_t i = 0; i < COUNT; i++) {
            double x = gate_up[0][i], f = plain_activation(op.activation, x), slope = plain_slope(op.activation, x);
            CHECK_THAT(fabs(y[i] - f) <= 5e-7 * fmax(fabs(f), fmin(fabs(x), 1)), "%d: f(%.9g) is %.9g", kind, x, y[i]);
            CHECK_THAT(fabs(d_gate_up[0][i] - slope) <= 1e-6 * fmax(slope, 1), "%d: f'(%.9g) is %.9g", kind, x,
                       d_gate_up[0][i]);
        }
    }
}

/* ---- Loss ---- */

#define LOSS_ROWS 9

/* The shards hold `stride` columns each, so the last ones are part padding or all padding. */
static void check_loss(size_t vocabulary, size_t shards, size_t stride, nt__dtype type, bool with_z) {
    DESCRIBE("loss over %zu in %zu shards of %zu, type %d, z-loss %d", vocabulary, shards, stride, type, with_z);
    int32_t labels[LOSS_ROWS];
    for (size_t n = 0; n < LOSS_ROWS; n++) labels[n] = n == 4 ? -100 : (int32_t)roll(&draws, vocabulary);
    const float scale = 0.25f, z_weight = 1e-3f, weights[LOSS_ROWS] = {0.5f, 0, 1, 0.75f, 1, 0.1f, 0.9f, 0.3f, 0.6f};
    tensor *logits = make("logits", shards * LOSS_ROWS * stride, type, coin() ? 4 : 300);
    tensor *losses = make("losses", shards * LOSS_ROWS, NT__F32, 1);
    tensor *z_losses = with_z ? make("z_losses", shards * LOSS_ROWS, NT__F32, 1) : NULL;
    tensor *summaries = make("summaries", shards * LOSS_ROWS * 3, NT__F32, NAN);
    summaries->slack = -1;
    bool with_gradient = roll(&draws, 4);
    double *row = must_have(calloc(shards * stride, sizeof *row));
    for (size_t n = 0; n < LOSS_ROWS; n++) {
        for (size_t i = 0; i < shards * stride; i++) {
            size_t at = (i / stride * LOSS_ROWS + n) * stride + i % stride;
            if (i >= vocabulary) set(logits, at, NAN);
            row[i] = i < vocabulary ? logits->wanted[at] : 0;
        }
        double z_loss, own_scale = shards % 2 ? scale : scale * weights[n];
        double loss = plain_cross_entropy(row, vocabulary, labels[n], own_scale, with_z ? z_weight : 0, &z_loss);
        for (size_t shard = 0; shard < shards; shard++) {
            losses->wanted[shard * LOSS_ROWS + n] = loss;
            if (with_z) z_losses->wanted[shard * LOSS_ROWS + n] = z_loss;
        }
        for (size_t i = 0; i < shards * stride && with_gradient; i++) {
            logits->wanted[(i / stride * LOSS_ROWS + n) * stride + i % stride] = row[i];
        }
    }
    free(row);
    for (size_t pass = shards > 1 ? 0 : shards; pass < 2 * shards; pass++) {
        size_t shard = pass % shards, first = nt__min(shard * stride, vocabulary);
        nt__loss_op op = {LOSS_ROWS,
                          stride,
                          first,
                          nt__min(vocabulary - first, stride),
                          element(logits, shard * LOSS_ROWS * stride),
                          labels,
                          shard,
                          shards,
                          shards > 1 ? summaries->data : NULL,
                          element(losses, shard * LOSS_ROWS),
                          with_gradient ? &scale : NULL,
                          type,
                          z_weight,
                          with_z ? element(z_losses, shard * LOSS_ROWS) : NULL,
                          shards % 2 ? NULL : weights};
        if (pass < shards) EVERYWHERE(logit_summary, &op);
        else EVERYWHERE(cross_entropy, &op);
    }
    losses->slack = 3e-6;
    if (with_z) z_losses->slack = 1e-6;
    logits->slack = 3e-7;
    compare_all();
    free_all();
}

static void cross_entropy_over_shards(void) {
    static const size_t shapes[][3] = {{1, 1, 1},    {37, 1, 37},  {37, 1, 64}, {9001, 1, 9005},
                                       {100, 2, 50}, {100, 3, 41}, {70, 4, 32}, {8500, 2, 4300}};
    for (size_t i = 0; i < 6 * NT__COUNT(shapes); i++) {
        check_loss(shapes[i / 6][0], shapes[i / 6][1], shapes[i / 6][2], (nt__dtype)(i % 3), i % 2);
    }
}

static void loss_with_extreme_logits(void) {
    float logits[4][2] = {{1, -INFINITY}, {NAN, 2}, {INFINITY, 0}, {-3e38f, -3e38f}}, losses[4], summaries[2][4][3];
    const int32_t labels[4] = {0, 1, 1, 0};
    nt__loss_op op = {
        .rows = 4, .stride = 2, .count = 2, .logits = logits, .labels = labels, .shards = 1, .losses = losses};
    backends[0]->cross_entropy(backends[0], &op);
    CHECK(losses[0] == 0 && isnan(losses[1]) && !isfinite(losses[2]));
    CHECK_NEAR(losses[3], log(2), 1e-6);

    op.shards = 2;
    op.summaries = summaries[0][0];
    backends[0]->logit_summary(backends[0], &op);
    op.shard = 1;
    op.count = 0;
    backends[0]->logit_summary(backends[0], &op);
    CHECK(summaries[0][0][0] == 1 && summaries[0][0][1] == 1 && summaries[0][0][2] == 1);
    CHECK(summaries[1][0][0] == -INFINITY && summaries[1][0][1] == 0 && summaries[1][0][2] == 0);
}

/* ---- Finite differences: a backward pass is the slope of its own forward pass ---- */

typedef void forward_pass(const void *op);
static void attention_pass(const void *op) { backends[0]->attention_forward(backends[0], op); }
static void rmsnorm_pass(const void *op) { backends[0]->rmsnorm_forward(backends[0], op); }
static void swiglu_pass(const void *op) { backends[0]->swiglu_forward(backends[0], op); }

/* Checks the first `count` elements of dx against the slopes of y . dy. */
static void check_slopes(forward_pass *forward, const void *op, tensor *x, const tensor *dx, size_t count,
                         const tensor *y, const double *dy) {
    const double step = 1.0 / 128;
    for (size_t i = 0; i < count; i++) {
        double middle = get(x, i), slope = 0;
        for (int side = -1; side <= 1; side += 2) {
            set(x, i, middle + side * step);
            forward(op);
            for (size_t j = 0; j < y->count; j++) slope += side * get(y, j) * dy[j] / (2 * step);
        }
        set(x, i, middle);
        CHECK_THAT(fabs(get(dx, i) - slope) < 1e-3, "%s[%zu] is %g, but the slope is %g", dx->name, i, get(dx, i),
                   slope);
    }
}

static void attention_backward_is_the_slope(void) {
    nt__attention_op shape = {
        .batch = 1, .heads = 2, .kv_heads = 1, .head_dim = 6, .queries = 11, .keys = 11, .window = 7};
    attention_case c = make_attention(shape, 8);
    memset(c.dq->data, 0, c.dq->bytes); /* the padding's slope */
    memset(c.dkv->data, 0, c.dkv->bytes);
    attention_pass(&c.op);
    backends[0]->attention_backward(backends[0], &c.op);
    check_slopes(attention_pass, &c.op, c.q, c.dq, c.q->count, c.out, c.plain.d_out);
    check_slopes(attention_pass, &c.op, c.kv, c.dkv, c.kv->count, c.out, c.plain.d_out);
    free_all();
    free(c.starts);
}

static void row_backwards_are_the_slopes(void) {
    tensor *x = make("x", 114, NT__F32, 2), *dx = make("dx", 114, NT__F32, 1), *r = make("r", 3, NT__F32, 1);
    tensor *y = make("y", 57, NT__F32, 1), *dy = make("dy", 57, NT__F32, 1);
    tensor *weight = make("weight", 19, NT__F32, 1), *d_weight = make("d_weight", 19, NT__F32, 0);
    nt__rmsnorm_op norm = {.rows = 3,
                           .width = 19,
                           .eps = 0.01f,
                           .x = x->data,
                           .weight = weight->data,
                           .rstd = r->data,
                           .y = y->data,
                           .dy = dy->data,
                           .dx = dx->data,
                           .d_weight = d_weight->data};
    rmsnorm_pass(&norm);
    backends[0]->rmsnorm_backward(backends[0], &norm);
    check_slopes(rmsnorm_pass, &norm, x, dx, 57, y, dy->wanted);
    check_slopes(rmsnorm_pass, &norm, weight, d_weight, 19, y, dy->wanted);

    for (size_t i = 0; i < 114; i++) set(x, i, get(x, i) + copysign(0.01, get(x, i))); /* off ReLU's corner */
    for (int kind = 0; kind < ACTIVATIONS; kind++) {
        nt__swiglu_op gate = {3, 19, x->data, y->data, dy->data, dx->data, NT__F32, .activation = (nt__activation)kind};
        backends[0]->swiglu_backward(backends[0], &gate);
        check_slopes(swiglu_pass, &gate, x, dx, 114, y, dy->wanted);
    }
    free_all();
}

static void loss_pass(const void *op) { backends[0]->cross_entropy(backends[0], op); }

static void loss_gradient_is_the_slope(void) {
    tensor *logits = make("logits", 42, NT__F32, 2), *gradient = make("gradient", 42, NT__F32, 1);
    tensor *losses = make("losses and z-losses", 4, NT__F32, 1);
    nt__loss_op op = {.rows = 2,
                      .stride = 21,
                      .count = 21,
                      .labels = (int32_t[]){3, 20},
                      .shards = 1,
                      .losses = losses->data,
                      .scale = &(float){0.5f},
                      .z_loss_coef = 0.1f,
                      .z_losses = element(losses, 2)};
    op.logits = memcpy(gradient->data, logits->data, logits->bytes);
    loss_pass(&op);
    op.logits = logits->data;
    op.scale = NULL;
    check_slopes(loss_pass, &op, logits, gradient, 42, losses, (double[]){0.5, 0.5, 0.5, 0.5});
    free_all();
}

/* ---- Sums and updates ---- */

static void sum_adds_to_its_total(void) {
    static const size_t counts[] = {0, 1, 33, 5000, 100003};
    for (size_t trial = 0; trial < 6 * NT__COUNT(counts); trial++) {
        tensor *x = make("x", counts[trial / 6], (nt__dtype)(trial % 3), 1);
        double wanted = 7, totals[NT__COUNT(backends)];
        for (size_t i = 0; i < x->count; i++) wanted += x->wanted[i] * (trial % 2 ? x->wanted[i] : 1);
        for (size_t i = 0; i < NT__COUNT(backends); i++) {
            totals[i] = 7;
            backends[i]->sum(backends[i], &(nt__sum_op){x->count, x->data, trial % 2, &totals[i], x->type});
            CHECK(totals[i] == totals[0]);
        }
        CHECK_NEAR(totals[0], wanted, 2e-6 * (double)x->count);
        free_all();
    }
}

typedef struct {
    nt__optimizer_op op;
    tensor *master, *gradient, *m, *v;
} update_case;

static update_case make_update(size_t count, nt__dtype state_type) {
    static const double squares = 64;
    update_case c = {.op = {.count = count,
                            .lr = 0.01f,
                            .weight_decay = 0.1f,
                            .beta1 = 0.9f,
                            .beta2 = 0.95f,
                            .eps = 1e-3f,
                            .bias_correction1 = 0.19f,
                            .bias_correction2 = 0.0975f,
                            .grad_norm_sq = &squares,
                            .unscale = 0.5f,
                            .key = 99,
                            .shard_map = {.run = count + 1},
                            .type = state_type,
                            .state_type = state_type}};
    c.master = make("master", count, state_type, 1);
    c.gradient = make("gradient", count, state_type, 1);
    c.m = make("m", count, state_type, 0.1);
    c.v = make("v", count, state_type, 0.1);
    for (size_t i = 0; i < count; i++) set(c.v, i, fabs(c.v->wanted[i]) + 0.01);
    c.op.master = c.master->data;
    c.op.gradient = c.gradient->data;
    c.op.exp_avg = c.m->data;
    c.op.exp_avg_sq = c.v->data;
    return c;
}

#include "cpu/guard.h"

static void update_follows_the_formulas(void) {
    const double squares[] = {64, 64, 64, 1e-3, INFINITY, NAN};
    for (size_t trial = 0; trial < 48; trial++) {
        update_case c = make_update(ONE_OF(0, 5, 1000, 9001), NT__F32);
        tensor *weight = make("weight", c.op.count, any_type(), 1);
        c.op.type = weight->type;
        c.op.weight = weight->type == NT__F32 ? NULL : weight->data;
        c.op.grad_norm_sq = &squares[trial % 6];
        c.op.max_norm = coin() ? 1 : 0;
        c.op.rule = (nt__update_rule)roll(&draws, 3);
        if (c.op.rule != NT__ADAMW) c.op.exp_avg_sq = NULL;
        if (c.op.rule == NT__SGD) c.op.exp_avg = NULL;
        DESCRIBE("update of %zu, squares %g, type %d", c.op.count, *c.op.grad_norm_sq, c.op.type);
        EVERYWHERE(update, &c.op);
        plain_update(&c.op, c.master->wanted, c.gradient->wanted, c.op.exp_avg ? c.m->wanted : NULL, c.v->wanted);
        if (c.op.weight && c.op.rule != NT__MUON && isfinite(*c.op.grad_norm_sq))
            memcpy(weight->wanted, c.master->wanted, c.op.count * sizeof(double));
        c.master->slack = weight->slack = 2e-7;
        c.m->slack = c.v->slack = c.gradient->slack = 3e-8;
        compare_all();
        free_all();
    }
}

/* The same step with an fp32 state gives the patterns to which [backend] says that the noise is added. */
static void stochastic_rounding_uses_the_stated_noise(void) {
    update_case c = make_update(9001, NT__BF16), exact = make_update(9001, NT__F32);
    tensor *rounded[] = {c.master, c.m, c.v, c.gradient},
           *unrounded[] = {exact.master, exact.m, exact.v, exact.gradient};
    for (size_t t = 0; t < 4; t++) nt__cast(unrounded[t]->data, NT__F32, rounded[t]->data, NT__BF16, 9001);
    c.op.shard_map = (nt__shard_map){((size_t)1 << 32) - 3000, 77, 200, 500, 17};
    c.op.start = 30;
    DESCRIBE("stochastic rounding");
    backends[0]->update(backends[0], &exact.op);
    EVERYWHERE(update, &c.op);
    for (size_t i = 0; i < 9001; i++) {
        size_t index = i < 470 ? 17 + 30 + i : c.op.shard_map.first + (i - 470) / 77 * 200 + (i - 470) % 77;
        uint32_t noise = nt__noise(c.op.key, index), bits;
        for (size_t t = 0; t < 4; t++) {
            memcpy(&bits, element(unrounded[t], i), sizeof bits);
            bits += t == 0 ? noise & 0xFFFF : noise >> 16;
            CHECK_THAT(((uint16_t *)rounded[t]->data)[i] == bits >> 16, "%s[%zu]", rounded[t]->name, i);
        }
    }
    free_all();
}

/* A step of a tenth of bf16's spacing, which rounding to nearest would lose. */
static void stochastic_rounding_is_unbiased(void) {
    update_case c = make_update(40000, NT__BF16);
    for (size_t i = 0; i < c.op.count; i++) {
        set(c.master, i, 1.5);
        set(c.gradient, i, 2);
    }
    c.op.rule = NT__SGD;
    c.op.exp_avg = c.op.exp_avg_sq = NULL;
    c.op.weight_decay = 0;
    c.op.lr = 0.1f / 128;
    backends[1]->update(backends[1], &c.op);
    double moved = 0;
    for (size_t i = 0; i < c.op.count; i++) moved += (1.5 - get(c.master, i)) * 128;
    CHECK_NEAR(moved / (double)c.op.count, 0.1, 0.006); /* 4 standard deviations */
    free_all();
}

/* A [40, 90] tensor is updated whole, and as two ranks' columns that are each cut once more at an odd place. */
static void update_ignores_how_a_tensor_is_cut(void) {
    for (nt__dtype type = NT__F32; type <= NT__BF16; type++) {
        dice start = draws;
        update_case whole = make_update(3600, type);
        draws = start;
        update_case source = make_update(3600, type);
        backends[0]->update(backends[0], &whole.op);
        for (size_t rank = 0; rank < 2; rank++) {
            nt__shard_map place = rank ? (nt__shard_map){37, 53, .stride = 90} : (nt__shard_map){0, 37, .stride = 90};
            update_case part = make_update(40 * place.run, type);
            tensor *from = source.master, *to = part.master; /* each is followed by its gradient, m and v */
            for (size_t i = 0; i < 4 * to->count; i++)
                set(to + i % 4, i / 4, get(from + i % 4, nt__global_index(place, i / 4)));
            for (size_t piece = 0; piece < 2; piece++) {
                nt__optimizer_op op = part.op;
                op.shard_map = place;
                op.start = piece ? 701 : 0;
                op.count = piece ? op.count - 701 : 701;
                op.master = element(part.master, op.start);
                op.gradient = element(part.gradient, op.start);
                op.exp_avg = element(part.m, op.start);
                op.exp_avg_sq = element(part.v, op.start);
                backends[1]->update(backends[1], &op);
            }
            for (size_t i = 0; i < 4 * to->count; i++)
                CHECK(get(to + i % 4, i / 4) == get(whole.master + i % 4, nt__global_index(place, i / 4)));
        }
        free_all();
    }
}

static void update_restores_the_float_mode(void) {
    update_case c = make_update(100, NT__F32);
    backends[0]->update(backends[0], &c.op);
    volatile float smallest = FLT_MIN;
    CHECK(smallest / 4 * 4 == FLT_MIN);
    free_all();
}

/* ---- Memory and the table ---- */

/* Rows that lie over 2^32 elements apart, in address space that is reserved but hardly touched. */
static void strides_beyond_32_bits(void) {
    const size_t far = ((size_t)1 << 32) + 24, bytes = 6 * far * sizeof(uint16_t);
    uint16_t *rows = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0), dense[6][8], found[48], wanted[48];
    if (!CHECK(rows != MAP_FAILED)) return;
    for (size_t i = 0; i < 6; i++) CHECK(mprotect(rows + (i << 32), 1 << 16, PROT_READ | PROT_WRITE) == 0);
    for (size_t i = 0; i < 48; i++) dense[i / 8][i % 8] = encode_short(roll_real(&draws), NT__BF16);
    nt__backend *cpu = backends[1];
    cpu->copy(cpu, &(nt__copy_op){6, 8, rows, dense, NT__BF16, NT__BF16, far, 8, false});
    CHECK(!memcmp(rows + 5 * far, dense[5], sizeof dense[5]));

    for (size_t form = 0; form < 4; form++) {
        nt__matmul_op op = {form == 3 ? 2 : 6, 6,        6,      dense, dense, 8,        8,
                            form == 2,         form % 2, wanted, NULL,  6,     NT__BF16, .out_type = NT__BF16};
        cpu->matmul(cpu, &op);
        op.a = op.b = rows;
        op.a_stride = op.b_stride = far;
        op.out = found;
        cpu->matmul(cpu, &op);
        CHECK(!memcmp(found, wanted, op.m * 6 * sizeof *found));
    }

    float lse[6];
    nt__attention_op op = {.batch = 1,
                           .heads = 1,
                           .kv_heads = 1,
                           .head_dim = 8,
                           .queries = 6,
                           .keys = 6,
                           .scale = 1,
                           .q = dense,
                           .k = dense,
                           .v = dense,
                           .q_stride = 8,
                           .kv_stride = 8,
                           .out = wanted,
                           .lse = lse,
                           .type = NT__BF16};
    cpu->attention_forward(cpu, &op);
    op.q = op.k = op.v = rows;
    op.q_stride = op.kv_stride = far;
    op.out = found;
    cpu->attention_forward(cpu, &op);
    CHECK(!memcmp(found, wanted, sizeof found));

    const int32_t token = (int32_t)(3 * far / 8);
    cpu->embed_forward(
        cpu,
        &(nt__embed_op){
            .rows = 1, .width = 8, .count = INT32_MAX, .tokens = &token, .x = found, .table = rows, .type = NT__BF16});
    CHECK(!memcmp(found, dense[3], sizeof dense[3]));
    munmap(rows, bytes);
}

static void memory_and_the_table(void) {
    nt__backend *cpu = backends[0];
    CHECK_CONTAINS(cpu->name, ", 1 thread");
    CHECK(cpu->on_host && cpu->has_bf16 && !cpu->nccl_open && cpu->synchronize(cpu, &(nt_error){0}));
    CHECK(cpu->memory > 0 && cpu->memory <= (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE));
    CHECK(cpu->allocate(cpu, (size_t)1 << 60) == NULL);
    cpu->release(cpu, must_have(cpu->allocate(cpu, 0)), 0);

    char *memory = must_have(cpu->allocate(cpu, 1000)), host[6];
    CHECK((uintptr_t)memory % 256 == 0 && memory[0] == 0 && memory[999] == 0);
    cpu->start_timer(cpu);
    cpu->upload(cpu, memory + 1, "abcde", 6);
    cpu->zero(cpu, memory + 2, 2);
    cpu->download(cpu, host, memory + 1, 6);
    CHECK(cpu->stop_timer(cpu) >= 0 && !memcmp(host, "a\0\0de", 6));
    cpu->release(cpu, memory, 1000);
}

#include "cpu/bf16.h"
#include "cpu/fp8.h"
#include "cpu/mamba.h"
#include "cpu/merge.h"

int main(void) {
    static const int threads[NT__COUNT(backends)] = {1, 2, 3, 5};
    nt_error err;
    for (size_t i = 0; i < NT__COUNT(backends); i++) {
        backends[i] = must_have(nt__cpu_open(threads[i], &err));
        backends[i]->fast_bf16 = NT__COUNT(nt__micro_kernels) > 1;
    }
    RUN(every_16_bit_value_widens_exactly);
    RUN(narrowing_rounds_to_nearest_even);
    RUN(doubles_are_rounded_once);
    RUN(exp_is_accurate_and_safe);
    RUN(copy_converts_and_adds);
    RUN(axpby_scales_adds_and_transposes);
    RUN(matmul_at_small_sizes);
    RUN(matmul_across_blocks_and_slices);
    RUN(matmul_with_few_rows);
    RUN(bf16_matmul_in_every_form);
    RUN(bf16_attention_at_model_sizes);
    RUN(the_back_end_chooses_the_micro_kernel);
    RUN(fp8_codes_and_their_boundaries);
    RUN(fp8_scale_is_the_least_power_of_two_or_sixteen);
    RUN(fp8_cast_writes_both_copies);
    RUN(fp8_matmul_across_blocks);
    RUN(attention_with_any_mask);
    RUN(attention_at_model_sizes);
    RUN(attention_against_a_long_cache);
    RUN(attention_with_extreme_scores);
    RUN(attention_skips_masked_tiles);
    RUN(merge_weighs_by_the_sums_of_exponentials);
    RUN(embedding_of_a_shard);
    RUN(rmsnorm_both_ways);
    RUN(rmsnorm_wider_than_the_workspace);
    RUN(bias_both_ways);
    RUN(rope_both_ways);
    RUN(conv_both_ways);
    RUN(scan_both_ways);
    RUN(softplus_is_accurate_everywhere);
    RUN(swiglu_both_ways);
    RUN(activations_are_accurate_everywhere);
    RUN(cross_entropy_over_shards);
    RUN(loss_with_extreme_logits);
    RUN(attention_backward_is_the_slope);
    RUN(row_backwards_are_the_slopes);
    RUN(loss_gradient_is_the_slope);
    RUN(sum_adds_to_its_total);
    RUN(sum_takes_doubles);
    RUN(update_skips_a_bad_loss_and_a_spike);
    RUN(update_follows_the_formulas);
    RUN(stochastic_rounding_uses_the_stated_noise);
    RUN(stochastic_rounding_is_unbiased);
    RUN(update_ignores_how_a_tensor_is_cut);
    RUN(update_restores_the_float_mode);
    RUN(strides_beyond_32_bits);
    RUN(memory_and_the_table);
    RUN(matmul_with_large_slices);
    for (size_t i = 0; i < NT__COUNT(backends); i++) backends[i]->close(backends[i]);
    return finish();
}
