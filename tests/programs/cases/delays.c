/* Jobs for Sidestep to explain: rank 1 is late, absent or stopped. Ranks wait for files, not for a time to pass. */
#include "cases.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>
#include <unistd.h>

enum { CULPRIT = 1, NAP_US = 10000 };

static MPI_Comm named_communicator(void) {
    MPI_Comm comm = returning_errors();
    MPI_Comm_set_name(comm, "<i>rows</i>");
    MPI_Barrier(comm);
    return comm;
}

static void await_text(const char *path, const char *text, int times) {
    for (int found = 0; found < times; usleep(NAP_US)) found = lines_with(path, text);
}

static void announce(const char *news) {
    FILE *file = fopen("news", "a");
    CHECK(file && fprintf(file, "%s\n", news) > 0 && fclose(file) == 0, "cannot announce '%s'", news);
}

/* The sleep grows with the culprit's last call, so that it outweighs the wait for a core on any machine. */
static void rounds(bool culprit_sleeps) {
    MPI_Comm comm = named_communicator();
    double last_call = 0;
    for (size_t call = 0; call < options.calls; call++) {
        if (rank_in(comm) == CULPRIT && culprit_sleeps) usleep((useconds_t)(1e6 * (0.1 + 3 * last_call)));
        double start = MPI_Wtime();
        checked_alltoall(options.max_block, call, comm);
        last_call = MPI_Wtime() - start;
    }
    MPI_Comm_free(&comm);
}

CASE(nobody_sleeps) { rounds(false); }
CASE(one_rank_sleeps) { rounds(true); }

/* The harness keeps the job's stderr in a file of that name. */
CASE(absent_until_all_have_said_so) {
    MPI_Comm comm = named_communicator();
    if (rank_in(comm) == CULPRIT) await_text("stderr", "call 1 on", size_of(comm) - 1);
    checked_alltoall(8, 0, comm);
    if (rank_in(comm) == CULPRIT) await_text("stderr", "call 2 on \"<i>rows</i>\" for rank 1 ", size_of(comm) - 1);
    checked_alltoall(options.max_block, 1, comm);
    MPI_Comm_free(&comm);
}

/* The culprit kills the job once the others' reports show the wait. */
static void hang_and_die_after(size_t calls) {
    MPI_Comm comm = named_communicator();
    char path[64], call[32];
    for (size_t i = 0; i < calls; i++) checked_alltoall(8, i, comm);
    if (rank_in(comm) != CULPRIT) checked_alltoall(8, calls, comm);
    snprintf(call, sizeof call, "\"call\": %zu,", calls + 1);
    for (int rank = 0; rank < size_of(comm); rank++) {
        snprintf(path, sizeof path, "reports/rank-%d.json", rank);
        if (rank != CULPRIT) await_text(path, call, 1);
    }
    raise(SIGKILL);
}

CASE(killed_in_the_first_call) { hang_and_die_after(0); }
CASE(killed_in_the_fourth_call) { hang_and_die_after(3); }

static void stop(int signal) {
    (void)signal;
    raise(SIGSTOP);
}

/* The others' call must fail. Then the culprit goes on with its own, and must not reach their buffers. */
static void time_out(size_t calls, enum memory memory, bool stops_in_the_call) {
    MPI_Comm comm = named_communicator();
    size_t block = options.max_block, len = block * size_of(comm);
    BUFFERS(send, recv, len, memory);
    int culprit = getpid(), others = size_of(comm) - 1;
    char status[32];
    MPI_Bcast(&culprit, 1, MPI_INT, CULPRIT, comm);
    snprintf(status, sizeof status, "/proc/%d/status", culprit);
    fill_blocks(send, block, 1, comm);
    for (size_t i = 0; i < calls; i++) alltoall_bytes(send, recv, block, comm);

    if (rank_in(comm) != CULPRIT) {
        if (stops_in_the_call) await_text(status, "T (stopped)", 1);
    } else if (stops_in_the_call) {
        /* It counts this process's own time, so the call has surely begun, however busy the machine. */
        signal(SIGPROF, stop);
        setitimer(ITIMER_PROF, &(struct itimerval){.it_value.tv_usec = 10000}, NULL);
    } else {
        await_text("news", "gave up", others);
    }
    int code = MPI_Alltoall(send, (int)block, MPI_BYTE, recv, (int)block, MPI_BYTE, comm);
    CHECK(code != MPI_SUCCESS, "the call succeeded");
    memset(recv, GUARD, len);
    announce(rank_in(comm) == CULPRIT ? "the culprit gave up" : "a peer gave up");
    if (stops_in_the_call) kill(culprit, SIGCONT);
    await_text("news", "gave up", others + 1);
    check_untouched(recv, len);
}

CASE(absent_from_the_first_call) { time_out(0, HEAP, false); }
CASE(absent_from_the_second_call) { time_out(1, ALLOC_MEM, false); }
CASE(stopped_with_a_ring) { time_out(1, HEAP, true); }
CASE(stopped_with_the_users_buffer) { time_out(1, ALLOC_MEM, true); }
