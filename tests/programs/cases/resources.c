/* Bounds on memory, mappings and descriptors. */
#include "cases.h"

#include <stdio.h>

/* Resident memory counts the peers' pages that this rank has touched too, so the bound errs on the strict side. */
CASE(bounded_memory) {
    size_t block = options.max_block, len = block * size_of(WORLD);
    BUFFERS(send, recv, len, HEAP);
    MPI_Datatype strided, padded;
    MPI_Type_vector((int)(block / 128), 64, 128, MPI_BYTE, &strided);
    MPI_Type_create_resized(strided, 0, (MPI_Aint)block, &padded);
    MPI_Type_commit(&padded);
    fill_blocks(send, block, 1, WORLD);
    reset_peak_memory();

    alltoall_bytes(send, recv, block, WORLD);
    check_blocks(recv, block, 1, WORLD);
    alltoall_bytes(MPI_IN_PLACE, send, block, WORLD);
    check_blocks(send, block, 1, WORLD);
    /* Two swaps undo each other. */
    for (int swap = 0; swap < 2; swap++) {
        ledger_add_uniform(WORLD, block / 2);
        MPI_Alltoall(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, send, 1, padded, WORLD);
    }
    check_blocks(send, block, 1, WORLD);

    size_t growth = peak_memory_growth();
    printf("rank %d: the peak grew by %zu KiB\n", rank_in(WORLD), growth / KIB);
    CHECK(growth <= 32 * MIB, "resident memory grew by %zu KiB", growth / KIB);
    MPI_Type_free(&strided);
    MPI_Type_free(&padded);
}

static void make_use_and_free_communicators(size_t count) {
    for (size_t i = 0; i < count; i++) {
        doing("communicator %zu of %zu", i, count);
        MPI_Comm comm;
        /* Handles are reused, so state that outlived one would meet ranks in the other order. */
        MPI_Comm_split(WORLD, 0, i % 2 ? -rank_in(WORLD) : 0, &comm);
        checked_alltoall(typical_block(i % 50 ? i % 3 % 2 : 2), i, comm);
        MPI_Comm_free(&comm);
    }
}

CASE(communicator_churn) {
    make_use_and_free_communicators(options.calls / 10);
    struct usage before = current_usage();
    make_use_and_free_communicators(options.calls);
    struct usage after = current_usage();
    /* MPICH's pool of messages may grow by more than the slack, once. A leak grows in a second round too. */
    int has_grown = after.heap > before.heap + 128 * KIB, any_has_grown;
    MPI_Allreduce(&has_grown, &any_has_grown, 1, MPI_INT, MPI_LOR, WORLD);
    if (any_has_grown) make_use_and_free_communicators(options.calls);
    if (has_grown) before.heap = after.heap, after.heap = current_usage().heap;
    CHECK(after.descriptors <= before.descriptors, "descriptors: %zu, then %zu", before.descriptors, after.descriptors);
    /* The slack is for pools, the host MPI's included, that reach their full size late. */
    CHECK(after.mappings <= before.mappings + 8, "mappings: %zu, then %zu", before.mappings, after.mappings);
    CHECK(after.heap <= before.heap + 128 * KIB, "heap bytes: %zu, then %zu", before.heap, after.heap);
    CHECK(after.resident <= before.resident + 4 * MIB, "resident bytes: %zu, then %zu", before.resident,
          after.resident);
}
