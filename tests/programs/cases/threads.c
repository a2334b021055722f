/* Cases for MPI_THREAD_MULTIPLE: run them with --threads. */
#include "cases.h"

#include <pthread.h>

static MPI_Comm comms[THREADS];

void in_threads(void *(*run)(void *index)) {
    int level;
    MPI_Query_thread(&level);
    CHECK(level == MPI_THREAD_MULTIPLE, "this case needs --threads");
    pthread_t threads[THREADS];
    for (size_t i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], NULL, run, (void *)i), "no thread");
    for (size_t i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

static void *mix_on_own_communicator(void *index) {
    run_mix(comms[(size_t)index], options.seed + (size_t)index, options.calls / THREADS);
    return NULL;
}

/* The threads also race through the set-up of their communicators, and of the process. */
CASE(concurrent_communicators) {
    for (int i = 0; i < THREADS; i++) MPI_Comm_split(WORLD, 0, i % 2 ? -rank_in(WORLD) : 0, &comms[i]);
    in_threads(mix_on_own_communicator);
    for (int i = 0; i < THREADS; i++) MPI_Comm_free(&comms[i]);
}

/* Marks both ends of each allocation, so that two which overlap are found out. */
static void *churn_allocations(void *index) {
    struct {
        unsigned char *bytes;
        size_t len;
        uint64_t salt;
    } held[32] = {0};
    uint64_t random = scramble(options.seed, (size_t)index);
    size_t allocations = 100000 / THREADS, mark = 16;
    for (size_t i = 0; i < allocations + LENGTH(held); i++) {
        size_t slot = i < allocations ? below(&random, LENGTH(held)) : i - allocations;
        if (held[slot].bytes) {
            check_payload(held[slot].bytes, mark, held[slot].salt, 0, 0);
            check_payload(held[slot].bytes + held[slot].len - mark, mark, held[slot].salt, 0, 1);
            CHECK(MPI_Free_mem(held[slot].bytes) == MPI_SUCCESS, "MPI_Free_mem failed");
        }
        if (i >= allocations) continue;
        held[slot].len = 2 * mark + below(&random, (size_t)1 << below(&random, 22));
        held[slot].salt = random;
        int code = MPI_Alloc_mem((MPI_Aint)held[slot].len, MPI_INFO_NULL, &held[slot].bytes);
        CHECK(code == MPI_SUCCESS && held[slot].bytes, "MPI_Alloc_mem of %zu bytes failed", held[slot].len);
        CHECK((uintptr_t)held[slot].bytes % sizeof(double) == 0, "MPI_Alloc_mem gave unaligned memory");
        fill_payload(held[slot].bytes, mark, held[slot].salt, 0, 0);
        fill_payload(held[slot].bytes + held[slot].len - mark, mark, held[slot].salt, 0, 1);
    }
    return NULL;
}

CASE(alloc_mem_as_allocator) {
    struct usage before = current_usage();
    in_threads(churn_allocations);
    struct usage after = current_usage();
    /* Threads bring stacks and heaps of their own, so the bounds only rule out a cost per allocation. */
    CHECK(after.descriptors <= before.descriptors + 16, "descriptors: %zu, then %zu", before.descriptors,
          after.descriptors);
    CHECK(after.mappings <= before.mappings + 100, "mappings: %zu, then %zu", before.mappings, after.mappings);
    CHECK(after.resident <= before.resident + 256 * MIB, "resident bytes: %zu, then %zu", before.resident,
          after.resident);
}
