/* Times MPI_Alltoall for scripts/lab, and checks every byte.
 *
 *   timer BLOCK_BYTES WARM_UP_CALLS CALLS NOTICE_NS
 *
 * Prints "call START END" for each timed call: from a start that all ranks agreed on to the last
 * rank's return, in nanoseconds on the monotonic clock. So the ranks must share one machine. */
#include "../../benches/timing.h"

#include <string.h>

enum { SECOND = 1000000000, NAP_NS = 200000 };

static void sleep_until(int64_t moment) {
    struct timespec time = {moment / SECOND, moment % SECOND};
    while (now_ns() < moment) clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
}

static void fill(unsigned char *block, size_t len, int call, int from, int to) {
    uint64_t word = (uint64_t)call << 48 | (uint64_t)from << 38 | (uint64_t)to << 28;
    for (; len >= sizeof word; len -= sizeof word, block += sizeof word, word++) memcpy(block, &word, sizeof word);
    memset(block, call + 3 * from + 7 * to, len);
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (argc != 5) give_up("needs four arguments");
    size_t block = strtoull(argv[1], NULL, 10);
    int warm_up = atoi(argv[2]), calls = atoi(argv[3]);
    int64_t notice = atoll(argv[4]);
    unsigned char *send = malloc(block * ranks), *recv = calloc(block, ranks), *expected = malloc(block);
    if (!send || !recv || !expected) give_up("has no memory for its buffers");

    for (int call = 1; call <= warm_up + calls; call++) {
        for (int peer = 0; peer < ranks; peer++) fill(send + peer * block, block, call, rank, peer);
        int64_t start = greatest_napping(now_ns(), NAP_NS) + notice;
        sleep_until(start);
        MPI_Alltoall(send, (int)block, MPI_BYTE, recv, (int)block, MPI_BYTE, MPI_COMM_WORLD);
        int64_t end = greatest_napping(now_ns(), NAP_NS);
        if (rank == 0 && call > warm_up) printf("call %lld %lld\n", (long long)start, (long long)end);
        for (int peer = 0; peer < ranks; peer++) {
            fill(expected, block, call, peer, rank);
            if (memcmp(expected, recv + peer * block, block)) give_up("received wrong bytes");
        }
    }
    free(send), free(recv), free(expected);
    MPI_Finalize();
    return 0;
}
