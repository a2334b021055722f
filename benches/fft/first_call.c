/* Times a communicator's first MPI_Alltoall: the process's very first, then those on duplicates and splits.
 *
 * usage: first_call BYTES_PER_PEER
 * Prints a line for each kind of communicator: its name and the microseconds. */
#include "../timing.h"

#include <string.h>

enum { LATER = 15, LONGEST_BLOCK = 1 << 26 };

static double time_first_call(MPI_Comm comm, int len, char *send, char *recv) {
    static int call;
    int rank, ranks;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &ranks);
    call++;
    for (int peer = 0; peer < ranks; peer++) memset(send + (size_t)peer * len, call + 16 * rank + peer, (size_t)len);
    memset(recv, 0, (size_t)len * ranks);
    int64_t start = start_together();
    MPI_Alltoall(send, len, MPI_BYTE, recv, len, MPI_BYTE, comm);
    double time = microseconds_since(start);
    for (size_t at = 0; at < (size_t)len * ranks; at++)
        if (recv[at] != (char)(call + 16 * (int)(at / len) + rank)) give_up("wrong data");
    return time;
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    require_one_machine();
    char *end = NULL;
    long len = argc == 2 ? strtol(argv[1], &end, 10) : 0;
    if (len < 1 || len > LONGEST_BLOCK || *end) give_up("usage: first_call BYTES_PER_PEER, from 1 to 67108864");
    char *send = malloc((size_t)len * ranks), *recv = malloc((size_t)len * ranks);
    require(send && recv, "out of memory");
    /* The clock and the host's reduction have first calls too. */
    for (int round = 0; round < 3; round++) microseconds_since(start_together());

    double world = time_first_call(MPI_COMM_WORLD, (int)len, send, recv), duplicates[LATER], splits[LATER];
    MPI_Comm made[LATER][2];
    for (int index = 0; index < LATER; index++) {
        MPI_Comm_dup(MPI_COMM_WORLD, &made[index][0]);
        duplicates[index] = time_first_call(made[index][0], (int)len, send, recv);
        MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &made[index][1]);
        splits[index] = time_first_call(made[index][1], (int)len, send, recv);
    }
    if (rank == 0) printf("world %.1f\ndup %.1f\nsplit %.1f\n", world, median(duplicates, LATER), median(splits, LATER));
    for (int index = 0; index < LATER; index++) MPI_Comm_free(&made[index][0]), MPI_Comm_free(&made[index][1]);
    free(send), free(recv);
    MPI_Finalize();
    return 0;
}
