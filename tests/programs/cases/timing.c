/* Ranks that are early, late, or busy in the host MPI. */
#include "cases.h"

#include <unistd.h>

/* Rank 1 cannot enter until rank 0, which is already inside, lets the host MPI match a message. */
CASE(waiting_drives_the_host) {
    if (size_of(WORLD) < 2) return;
    MPI_Comm comm = duplicate_world();
    /* The first round also covers the wait while a communicator is being set up. */
    for (int round = 0; round < 4; round++) {
        size_t len = typical_block(round % 3);
        unsigned char *message = guarded_alloc(len, HEAP);
        MPI_Request request = MPI_REQUEST_NULL;
        if (rank_in(comm) == 0) MPI_Irecv(message, (int)len, MPI_BYTE, 1, 0, comm, &request);
        if (rank_in(comm) == 1) {
            fill_payload(message, len, round, 1, 0);
            usleep(20000);
            MPI_Ssend(message, (int)len, MPI_BYTE, 0, 0, comm);
        }
        checked_alltoall(len, round, comm);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        if (rank_in(comm) == 0) check_payload(message, len, round, 1, 0);
        guarded_free(message, len, HEAP);
    }
    MPI_Comm_free(&comm);
}

/* A rank that has returned serves Sidestep no further, yet its peers must finish before they release it. */
CASE(receive_straight_after_returning) {
    FOR_EACH_BLOCK(block) {
        int self = rank_in(WORLD), ranks = size_of(WORLD);
        size_t len = block * ranks;
        BUFFERS(send, recv, len, HEAP);
        for (int round = 0; round < 2 * ranks; round++) {
            int releaser = round / 2;
            fill_blocks(send, block, round, WORLD);
            /* The releaser is the last to enter, then the first. */
            if ((self == releaser) == (round % 2 == 0)) usleep(2000);
            alltoall_bytes(send, recv, block, WORLD);
            if (self != releaser) MPI_Recv(NULL, 0, MPI_BYTE, releaser, 0, WORLD, MPI_STATUS_IGNORE);
            for (int peer = 0; self == releaser && peer < ranks; peer++)
                if (peer != self) MPI_Send(NULL, 0, MPI_BYTE, peer, 0, WORLD);
            check_blocks(recv, block, round, WORLD);
        }
    }
}

/* Until a rank enters, its buffer holds the last result, however far ahead its peers are. */
CASE(no_write_before_entry) {
    for (enum memory memory = HEAP; memory <= ALLOC_MEM; memory++) {
        FOR_EACH_BLOCK(block) {
            size_t len = block * size_of(WORLD);
            BUFFERS(send, recv, len, memory);
            for (int round = 0; round < 4; round++) {
                fill_blocks(send, block, round, WORLD);
                alltoall_bytes(send, recv, block, WORLD);
                if (round % size_of(WORLD) == rank_in(WORLD)) usleep(10000);
                check_blocks(recv, block, round, WORLD);
            }
        }
    }
}

/* Nothing but the calls themselves keeps the ranks in step. */
CASE(back_to_back) {
    unsigned char send[200 * MAX_RANKS], recv[200 * MAX_RANKS];
    for (size_t call = 0; call < 5 * options.calls; call++) {
        size_t block = call * 37 % 200;
        doing("back_to_back: call %zu", call);
        fill_blocks(send, block, call, WORLD);
        alltoall_bytes(send, recv, block, WORLD);
        check_blocks(recv, block, call, WORLD);
    }
}

/* A pending wildcard receive would take any message that the library sent on the user's communicator. */
CASE(wildcard_receive_pending) {
    MPI_Comm comm = duplicate_world();
    MPI_Request request;
    MPI_Status status;
    int received = 0, sent = 42;
    MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &request);
    FOR_EACH_BLOCK(block) checked_alltoall(block, block, comm);
    MPI_Send(&sent, 1, MPI_INT, rank_in(comm), 7, comm);
    MPI_Wait(&request, &status);
    CHECK(received == sent && status.MPI_TAG == 7, "the receive took a message with tag %d", status.MPI_TAG);
    MPI_Comm_free(&comm);
}

/* Longer than any liveness check waits: silence is not death. */
CASE(very_late_rank) {
    checked_alltoall(8, 0, WORLD);
    if (rank_in(WORLD) == 1) sleep(3);
    checked_alltoall(typical_block(2), 1, WORLD);
}
