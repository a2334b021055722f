/* Faults of an RDMA link, for the guest of scripts/rxe. TEST_LINK is the number of rank 1's device. */
#include "cases.h"

#include <stdlib.h>
#include <unistd.h>

enum { MOST_SECONDS_TO_AN_ERROR = 30, SECONDS_FOR_TWO_RESENDS = 3 };

static void shell(const char *command) { CHECK(system(command) == 0, "`%s` failed", command); }

/* The calls follow each other with no pause, so the fault strikes while data is under way. */
static _Noreturn void outlive(enum fate fate) {
    MPI_Comm comm = returning_errors();
    size_t block = options.max_block, len = block * size_of(comm);
    unsigned char *send = guarded_alloc(len, HEAP), *recv = guarded_alloc(len, HEAP);
    fill_blocks(send, block, 1, comm);
    alltoall_bytes(send, recv, block, comm);
    check_blocks(recv, block, 1, comm);
    MPI_Barrier(comm);

    bool is_victim = rank_in(comm) == VICTIM;
    if (is_victim && fate == CUT_OFF) shell("(sleep 0.3; rxe-link \"$TEST_LINK\" down) &");
    if (is_victim && fate == KILLED) die_after(300000);
    double entered;
    do entered = MPI_Wtime();
    while (MPI_Alltoall(send, (int)block, MPI_BYTE, recv, (int)block, MPI_BYTE, comm) == MPI_SUCCESS);
    double waited = MPI_Wtime() - entered;
    memset(recv, GUARD, len);
    CHECK(waited <= MOST_SECONDS_TO_AN_ERROR, "the error took %.1f s", waited);

    /* With the cable back, any WRITE that is still being sent again would arrive. */
    meet("failed", fate);
    if (is_victim) shell("rxe-link \"$TEST_LINK\" up");
    meet("mended", fate);
    sleep(SECONDS_FOR_TWO_RESENDS);
    check_untouched(recv - GUARD_BYTES, len + 2 * GUARD_BYTES);
    meet("survived", fate);
    _exit(0);
}

CASE(peer_killed_in_a_transfer) { outlive(KILLED); }
CASE(cable_pulled_in_a_transfer) { outlive(CUT_OFF); }

CASE(rank_a_minute_late) {
    checked_alltoall(8, 1, WORLD);
    if (rank_in(WORLD) == VICTIM) sleep(61);
    checked_alltoall(options.max_block, 2, WORLD);
}

/* The victim gets its data, finishes and closes, but no ACK of its ever arrives. Byte 28 is RoCE's opcode. */
CASE(last_acks_lost) {
    checked_alltoall(8, 1, WORLD);
    MPI_Barrier(WORLD);
    if (rank_in(WORLD) == VICTIM)
        shell("tc qdisc add dev \"port$TEST_LINK\" ingress && tc filter add dev \"port$TEST_LINK\" ingress "
              "protocol ip u32 match ip dport 4791 0xffff match u8 0x11 0xff at 28 action drop");
    MPI_Barrier(WORLD);
    checked_alltoall(options.max_block, 2, WORLD);
}
