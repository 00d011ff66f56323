/* Part of test_cpu.c: products in bf16. They use the bf16 micro-kernel in a build that has one, faster or not. */

static void bf16_matmul_in_every_form(void) {
    for (size_t trial = 0; trial < 240; trial++) {
        size_t m = roll(&draws, 60), n = roll(&draws, 120), k = roll(&draws, 100);
        check_matmul(m, n, k, trial % 4, NT__BF16);
    }
    /* Several slices under several bands, several blocks each way, and a full slice of pairs. */
    static const size_t shapes[][3] = {{101, 35, 1601}, {2100, 19, 21}, {13, 1700, 35}, {7, 700, 767}};
    for (size_t i = 0; i < NT__COUNT(shapes); i++) {
        for (size_t form = 0; form < 3; form++) check_matmul(shapes[i][0], shapes[i][1], shapes[i][2], form, NT__BF16);
    }
}

static void bf16_attention_at_model_sizes(void) {
    static const size_t shapes[][4] = {/* heads, kv heads, head size, rows */
                                       {3, 1, 64, 200},
                                       {1, 1, 256, 130},
                                       {1, 1, 16, 401},
                                       {2, 2, 130, 51},
                                       {1, 1, 7, 99}};
    for (size_t i = 0; i < NT__COUNT(shapes); i++) {
        const size_t *s = shapes[i];
        nt__attention_op op = {.batch = 1, .heads = s[0], .kv_heads = s[1], .head_dim = s[2], .type = NT__BF16};
        op.queries = op.keys = s[3];
        check_attention(op, ONE_OF(0, 60));
    }
}

/* a . b as each element of a product of five rows, which is too many for [cpu-thin]. */
static float bf16_dot(nt__backend *backend, const float a[4], const float b[4]) {
    uint16_t rows[5][4], column[4];
    float out[5];
    for (size_t i = 0; i < 5; i++) nt__cast(rows[i], NT__BF16, a, NT__F32, 4);
    nt__cast(column, NT__BF16, b, NT__F32, 4);
    nt__matmul_op op = {.m = 5, .n = 1, .k = 4, .a = rows, .b = column, .out = out, .type = NT__BF16};
    op.a_stride = 4;
    op.b_stride = op.out_stride = 1;
    backend->matmul(backend, &op);
    for (size_t i = 1; i < 5; i++) CHECK(out[i] == out[0]);
    return out[0];
}

/* Only the bf16 instructions take subnormal numbers as 0, so this also shows which micro-kernel ran. */
static void the_back_end_chooses_the_micro_kernel(void) {
    nt__backend *cpu = must_have(nt__cpu_open(1, &(nt_error){0}));
    CHECK(cpu->fast_bf16 == (strstr(cpu->name, " for bfloat16") != NULL));
    for (size_t kernel = 0; kernel < NT__COUNT(nt__micro_kernels); kernel++) {
        cpu->fast_bf16 = kernel > 0;
        CHECK(bf16_dot(cpu, (float[4]){0x1p-130f}, (float[4]){0x1p100f}) == (kernel ? 0 : 0x1p-30f));
        CHECK(bf16_dot(cpu, (float[4]){0, 0x1p-70f}, (float[4]){0, 0x1p-70f}) == (kernel ? 0 : 0x1p-140f));
        /* The sum is finer than bf16, and the pair (3, 0) has the bits of a subnormal fp32. */
        CHECK(bf16_dot(cpu, (float[4]){3, 0, 0, 0x1p-10f}, (float[4]){1, 7, 7, 0x1p-10f}) == 3 + 0x1p-20f);
    }
    cpu->close(cpu);
}
