/* Makes 10 calls that reach every rank. Given a path, it then sends only to the rank before it,
 * until that file exists. It checks that MPI_Finalize takes less than 5 s. */
#include "support.h"

#include <time.h>
#include <unistd.h>

static void send_to_previous(void) {
    int rank = rank_in(MPI_COMM_WORLD), size = size_of(MPI_COMM_WORLD), sent = 1, received;
    int send_counts[MAX_RANKS] = {0}, receive_counts[MAX_RANKS] = {0}, places[MAX_RANKS] = {0};
    send_counts[(rank + size - 1) % size] = receive_counts[(rank + 1) % size] = 1;
    MPI_Alltoallv(&sent, send_counts, places, MPI_INT, &received, receive_counts, places, MPI_INT, MPI_COMM_WORLD);
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    for (int call = 0; call < 10; call++) checked_alltoall(call % 2 ? 256 * KIB : 8, call, MPI_COMM_WORLD);
    for (int is_over = argc < 2; !is_over; usleep(1000)) {
        send_to_previous();
        is_over = access(argv[1], F_OK) == 0;
        MPI_Allreduce(MPI_IN_PLACE, &is_over, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD);
    }
    double start = seconds();
    MPI_Finalize();
    CHECK(seconds() - start < 5, "MPI_Finalize took %.1f s", seconds() - start);
    return 0;
}
