/* The collectives over MPI, against sums worked out on the spot. */
#include "ranks.h"

/* Small whole numbers, which every type holds and adds exactly. */
static double value_of(size_t rank, size_t index) { return (double)(nt__mix(rank, index) % 31) - 15; }

static void check_exact_sums(nt__process_group *group, nt__collective_kind kind, size_t count, nt__dtype type) {
    static double values[8 * 3000], stored[8 * 3000];
    size_t size = (size_t)group->size, rank = (size_t)group->rank,
           total = kind == NT__ALL_REDUCE ? count : count * size;
    for (size_t i = 0; i < total; i++) values[i] = value_of(rank, i);
    nt__cast(stored, type, values, NT__F64, total);
    nt__collective(group, (nt__collective_op){kind, stored, count, type, 0}, "a test");
    nt__cast(values, NT__F64, stored, type, total);
    for (size_t i = 0; i < total; i++) {
        double wanted = kind == NT__ALL_GATHER ? value_of(i / count, i) : 0;
        for (size_t r = 0; r < size && kind != NT__ALL_GATHER; r++) wanted += value_of(r, i);
        if (kind != NT__REDUCE_SCATTER || i / count == rank) CHECK_NEAR(values[i], wanted, 0);
    }
}

static void every_kind_type_and_size_is_exact(void) {
    static const size_t sizes[] = {2, 3, 7}, counts[] = {0, 1, 5, 512, 2999};
    for (size_t i = 0; i < NT__COUNT(sizes); i++) {
        nt_world *world = first_ranks(sizes[i]);
        if (!world) continue;
        nt__worker worker = {.s = &(nt__settings){.dp = sizes[i], .tp = 1, .pp = 1, .cp = 1, .ep = 1, .kv_heads = 1}};
        nt_error err;
        nt__grid_init(&worker.grid, worker.s, (size_t)job.rank);
        worker.backend = nt__cpu_open(1, &err);
        if (!worker.backend || !nt__grid_connect(&worker.grid, world, worker.backend, &worker.pool, &err)) abort();
        for (size_t c = 0; c < NT__COUNT(counts) * 3 * 4; c++) {
            check_exact_sums(&worker.grid.replicas, (nt__collective_kind)(c % 3), counts[c / 12],
                             (nt__dtype)(c / 3 % 4));
        }
        nt__worker_close(&worker);
        nt_world_close(world);
    }
    pool_failures();
}

/* The sender's pages are untouched but for the marks, so only the receiver pays for the memory. */
static void a_message_past_2_gib_arrives_whole(void) {
    size_t bytes = ((size_t)2 << 30) + 12345, marks[] = {0, (size_t)1 << 30, (size_t)2 << 30, bytes - 1};
    nt_world *world = first_ranks(2);
    if (world) {
        unsigned char *data = mmap(NULL, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (data == MAP_FAILED) abort();
        for (size_t i = 0; i < NT__COUNT(marks) && job.rank == 0; i++) data[marks[i]] = (unsigned char)(i + 1);
        data[bytes] = (unsigned char)job.rank;
        nt__host_transfer(world, job.rank == 0 ? NT__SEND : NT__RECEIVE, data, bytes, 1 - job.rank);
        for (size_t i = 0; i < NT__COUNT(marks); i++) CHECK(data[marks[i]] == i + 1);
        CHECK(data[bytes] == job.rank);
        munmap(data, bytes + 1);
        nt_world_close(world);
    }
    pool_failures();
}

static void all_ranks_get_the_first_failure(void) {
    nt_world *world = first_ranks(5);
    if (world) {
        nt_error err;
        CHECK(nt_world_agree(world, true, &err));
        CHECK(!nt_world_agree(world, job.rank < 2 || nt__input_error(&err, "fault %d", job.rank), &err));
        CHECK(err.status == 2 && !strcmp(err.message, "rank 2: fault 2"));
        nt_world_close(world);
    }
    pool_failures();
}

static void a_world_is_refused_unknown_permissions(void) {
    nt_error err;
    CHECK(!nt_world_open(8, NULL, NULL, &err) && err.status == 2);
    CHECK_CONTAINS(err.message, "permissions: found 8");
}

static void no_world_opens_once_mpi_has_ended(void) {
    MPI_Comm comm = MPI_COMM_WORLD;
    nt_error opened, adopted;
    CHECK(!nt_world_open(0, NULL, NULL, &opened) && !nt_world_adopt(&comm, 0, NULL, NULL, &adopted));
    CHECK_CONTAINS(opened.message, "MPI has ended");
    CHECK_CONTAINS(adopted.message, "MPI has ended");
}

SUITE(test_mpi_collectives) {
    start_job();
    RUN(every_kind_type_and_size_is_exact);
    RUN(a_message_past_2_gib_arrives_whole);
    RUN(all_ranks_get_the_first_failure);
    RUN(a_world_is_refused_unknown_permissions);
    MPI_Finalize();
    RUN(no_world_opens_once_mpi_has_ended);
    return finish();
}
