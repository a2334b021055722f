#include "support.h"

#include <stdatomic.h>
#include <stdio.h>

static atomic_size_t calls, empty, passed, sent[MAX_RANKS];

void ledger_add(MPI_Comm comm, const size_t *bytes_to_peer) {
    MPI_Group group, world;
    MPI_Comm_group(comm, &group);
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    for (int peer = 0; peer < size_of(comm); peer++) {
        int world_rank;
        MPI_Group_translate_ranks(group, 1, &peer, world, &world_rank);
        sent[world_rank] += bytes_to_peer[peer];
    }
    MPI_Group_free(&group);
    MPI_Group_free(&world);
    calls++;
}

void ledger_add_uniform(MPI_Comm comm, size_t bytes_to_each) {
    size_t bytes[MAX_RANKS];
    for (int peer = 0; peer < MAX_RANKS; peer++) bytes[peer] = bytes_to_each;
    ledger_add(comm, bytes);
    empty += !bytes_to_each;
}

void ledger_add_passed(void) { passed++; }

void ledger_write(void) {
    check_guest_manners();
    char name[32];
    snprintf(name, sizeof name, "ledger-%d.json", rank_in(MPI_COMM_WORLD));
    FILE *file = fopen(name, "w");
    CHECK(file, "cannot write %s", name);
    fprintf(file, "{\"calls\": %zu, \"empty\": %zu, \"passed\": %zu", (size_t)calls, (size_t)empty, (size_t)passed);
    fprintf(file, ", \"sent\": [");
    for (int peer = 0; peer < size_of(MPI_COMM_WORLD); peer++)
        fprintf(file, "%s%zu", peer ? ", " : "", (size_t)sent[peer]);
    fprintf(file, "]}\n");
    CHECK(fclose(file) == 0, "cannot write %s", name);
}

void alltoall_bytes(const void *send, void *recv, size_t block, MPI_Comm comm) {
    ledger_add_uniform(comm, block);
    int code = MPI_Alltoall(send, (int)block, MPI_BYTE, recv, (int)block, MPI_BYTE, comm);
    CHECK(code == MPI_SUCCESS, "MPI_Alltoall returned %d", code);
}

void checked_alltoall(size_t block, uint64_t salt, MPI_Comm comm) {
    size_t len = block * size_of(comm);
    BUFFERS(send, recv, len, HEAP);
    fill_blocks(send, block, salt, comm);
    alltoall_bytes(send, recv, block, comm);
    check_blocks(recv, block, salt, comm);
}
