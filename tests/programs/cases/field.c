/* Situations in which other communication libraries have failed in real use. */
#include "cases.h"

#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { UNTOUCHED = -1 };

static int value(int from, int to, int index) { return 10000 * from + 100 * to + index; }

static void check_ints(const int *actual, const int *expected, int count) {
    for (int i = 0; i < count; i++) CHECK(actual[i] == expected[i], "int %d is %d, not %d", i, actual[i], expected[i]);
}

static void idle_ranks_on(MPI_Comm comm) {
    int self = rank_in(comm), counts[MAX_RANKS] = {0}, displacements[MAX_RANKS] = {0};
    size_t sent[MAX_RANKS] = {0};
    bool swaps = self < 2 && size_of(comm) > 1;
    if (swaps) sent[1 - self] = counts[1 - self] = 1;
    char send = (char)('a' + self), recv = '-';
    ledger_add(comm, sent);
    MPI_Alltoallv(&send, counts, displacements, MPI_CHAR, &recv, counts, displacements, MPI_CHAR, comm);
    CHECK(recv == (swaps ? 'b' - self : '-'), "received '%c'", recv);
    checked_alltoall(8, 1, comm);
}

CASE(idle_ranks) { on_first_ranks(4, idle_ranks_on); }

static void in_place_nothing_for_self_on(MPI_Comm comm) {
    int self = rank_in(comm), counts[3], displacements[3], data[6], expected[6];
    size_t sent[3];
    for (int peer = 0; peer < 3; peer++) {
        counts[peer] = peer == self ? 0 : 2;
        sent[peer] = counts[peer] * sizeof(int);
        displacements[peer] = 2 * peer;
        for (int i = 0; i < 2; i++) {
            data[2 * peer + i] = value(self, peer, i);
            expected[2 * peer + i] = value(peer, self, i);
        }
    }
    ledger_add(comm, sent);
    MPI_Alltoallv(MPI_IN_PLACE, NULL, NULL, MPI_DATATYPE_NULL, data, counts, displacements, MPI_INT, comm);
    check_ints(data, expected, 2 * size_of(comm));
}

CASE(in_place_nothing_for_self) { on_first_ranks(3, in_place_nothing_for_self_on); }

/* Alltoallv counts displacements in elements, and alltoallw in bytes. */
static void in_place_displacements_on(MPI_Comm comm) {
    if (size_of(comm) < 2) return;
    int self = rank_in(comm), counts[] = {1, 1};
    const int before[16] = {value(self, 0, 0), UNTOUCHED, UNTOUCHED, value(self, 1, 0)};
    const int after[16] = {value(0, self, 0), UNTOUCHED, UNTOUCHED, value(1, self, 0)};
    int data[16];
    memcpy(data, before, sizeof data);

    ledger_add_uniform(comm, sizeof(int));
    MPI_Alltoallv(MPI_IN_PLACE, NULL, NULL, MPI_DATATYPE_NULL, data, counts, (int[]){0, 3}, MPI_INT, comm);
    check_ints(data, after, 16);

    ledger_add_uniform(comm, sizeof(int));
    MPI_Alltoallw(MPI_IN_PLACE, NULL, NULL, NULL, data, counts, (int[]){0, 12}, (MPI_Datatype[]){MPI_INT, MPI_INT},
                  comm);
    check_ints(data, before, 16);
}

CASE(in_place_displacements) { on_first_ranks(2, in_place_displacements_on); }

enum spacing { DENSE = 1, STRIDED = 2 };

/* Exchanges 2 ints per peer: as plain ints, or as one vector with a gap in the middle. */
static void exchange_int_pairs(enum spacing outgoing, enum spacing incoming) {
    int self = rank_in(WORLD), send[3 * MAX_RANKS], recv[3 * MAX_RANKS], expected[3 * MAX_RANKS];
    for (int i = 0; i < 3 * MAX_RANKS; i++) recv[i] = expected[i] = UNTOUCHED, send[i] = -2;
    for (int peer = 0; peer < size_of(WORLD); peer++) {
        for (int i = 0; i < 2; i++) {
            send[peer * (outgoing + 1) + i * outgoing] = value(self, peer, i);
            expected[peer * (incoming + 1) + i * incoming] = value(peer, self, i);
        }
    }
    MPI_Datatype vector;
    MPI_Type_vector(2, 1, 2, MPI_INT, &vector);
    MPI_Type_commit(&vector);
    ledger_add_uniform(WORLD, 2 * sizeof(int));
    MPI_Alltoall(send, outgoing == DENSE ? 2 : 1, outgoing == DENSE ? MPI_INT : vector, recv, incoming == DENSE ? 2 : 1,
                 incoming == DENSE ? MPI_INT : vector, WORLD);
    MPI_Type_free(&vector);
    check_ints(recv, expected, 3 * MAX_RANKS);
}

CASE(strided_receive) { exchange_int_pairs(DENSE, STRIDED); }

CASE(only_rank_0_strided) {
    enum spacing spacing = rank_in(WORLD) == 0 ? STRIDED : DENSE;
    exchange_int_pairs(spacing, spacing);
}

CASE(null_buffers) {
    int zeros[MAX_RANKS] = {0};
    MPI_Datatype types[MAX_RANKS];
    for (int peer = 0; peer < MAX_RANKS; peer++) types[peer] = MPI_INT;
    ledger_add_uniform(WORLD, 0);
    for (int call = 0; call < 2; call++) ledger_add(WORLD, (size_t[MAX_RANKS]){0});
    CHECK(MPI_Alltoall(NULL, 0, MPI_INT, NULL, 0, MPI_INT, WORLD) == MPI_SUCCESS, "alltoall failed");
    CHECK(MPI_Alltoallv(NULL, zeros, zeros, MPI_INT, NULL, zeros, zeros, MPI_INT, WORLD) == MPI_SUCCESS, "v failed");
    CHECK(MPI_Alltoallw(NULL, zeros, zeros, types, NULL, zeros, zeros, types, WORLD) == MPI_SUCCESS, "w failed");
}

CASE(communicators_never_freed) {
    for (int i = 0; i < 3; i++) {
        MPI_Comm comm = duplicate_world();
        checked_alltoall(typical_block(i), i, comm);
    }
}

CASE(fork_between_calls) {
    FOR_EACH_BLOCK(block) {
        int self = rank_in(WORLD), ranks = size_of(WORLD);
        size_t len = block * ranks;
        BUFFERS(send, recv, len, HEAP);
        fill_blocks(send, block, 1, WORLD);
        alltoall_bytes(send, recv, block, WORLD);

        CHECK(system("true") == 0, "system() failed");
        pid_t child = fork();
        CHECK(child >= 0, "fork() failed");
        if (child == 0) {
            for (int peer = 0; peer < ranks; peer++) check_payload(recv + peer * block, block, 1, peer, self);
            exit(0); /* not _exit: the library's exit handlers must not take the parent's state down */
        }
        int status;
        CHECK(waitpid(child, &status, 0) == child && status == 0, "the child ended with status %#x", status);

        fill_blocks(send, block, 2, WORLD);
        alltoall_bytes(send, recv, block, WORLD);
        check_blocks(recv, block, 2, WORLD);
    }
}

CASE(one_call) { checked_alltoall(options.max_block, 1, WORLD); }
