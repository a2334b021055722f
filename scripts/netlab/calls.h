/* What the lab's MPI programs share: their arguments, their checked blocks and their clock. */
#pragma once

#include "../../benches/timing.h"

#include <string.h>

enum { SECOND = 1000000000, NAP_NS = 200000 };

struct run {
    int rank, ranks, block, warm_up, calls, fills;
    int64_t notice;
    unsigned char *send, *recv, *expected;
};

static struct run start_run(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    require(argc == 5, "needs four arguments");
    struct run run = {.block = atoi(argv[1]), .warm_up = atoi(argv[2]), .calls = atoi(argv[3]), .notice = atoll(argv[4])};
    MPI_Comm_rank(MPI_COMM_WORLD, &run.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &run.ranks);
    run.send = calloc(run.block, run.ranks), run.recv = calloc(run.block, run.ranks), run.expected = malloc(run.block);
    require(run.send && run.recv && run.expected, "has no memory for its buffers");
    return run;
}

static void fill(const struct run *run, unsigned char *block, int from, int to) {
    uint64_t word = (uint64_t)run->fills << 48 | (uint64_t)from << 38 | (uint64_t)to << 28;
    size_t len = run->block;
    for (; len >= sizeof word; len -= sizeof word, block += sizeof word, word++) memcpy(block, &word, sizeof word);
    memset(block, run->fills + 3 * from + 7 * to, len);
}

static void fill_blocks(struct run *run) {
    run->fills++;
    for (int peer = 0; peer < run->ranks; peer++) fill(run, run->send + (size_t)peer * run->block, run->rank, peer);
}

static void check_blocks(const struct run *run) {
    for (int peer = 0; peer < run->ranks; peer++) {
        fill(run, run->expected, peer, run->rank);
        require(!memcmp(run->expected, run->recv + (size_t)peer * run->block, run->block), "received wrong bytes");
    }
}

/* Sleeps until a start that all ranks agree on, and gives it. */
static int64_t begin_span(const struct run *run) {
    int64_t start = greatest_napping(now_ns(), NAP_NS) + run->notice;
    struct timespec time = {start / SECOND, start % SECOND};
    while (now_ns() < start) clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
    return start;
}

/* Gives the time until the last rank came here. */
static int64_t end_span(const struct run *run, int64_t start, bool is_timed) {
    int64_t end = greatest_napping(now_ns(), NAP_NS);
    if (run->rank == 0 && is_timed) printf("call %lld %lld\n", (long long)start, (long long)end);
    return end - start;
}
