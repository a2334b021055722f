/* Nonblocking and persistent alltoalls, started and waited for at once, and what Sidestep adds to the host's own tests.
 *
 * usage: requests BYTES_PER_PEER...
 * Prints the form, the size, the host's and Sidestep's microseconds, and their ratio. The sides take turns, and the host's
 * functions are taken from its library, so that no wrapper slows them. */
#include "../timing.h"

#include <dlfcn.h>
#include <string.h>

enum { TURNS = 61, TESTS = 200000 };

struct side {
    __typeof__(MPI_Ialltoall) *start_one;
    int (*init)(const void *, int, MPI_Datatype, void *, int, MPI_Datatype, MPI_Comm, MPI_Info, MPI_Request *);
    __typeof__(MPI_Start) *start;
    __typeof__(MPI_Wait) *wait;
    __typeof__(MPI_Test) *test;
    __typeof__(MPI_Request_free) *free;
    void *(*allocate)(size_t);
};

static int rank, ranks;

static struct side side_of(void *library, void *(*allocate)(size_t)) {
    void *init = dlsym(library, "MPI_Alltoall_init");
    return (struct side){dlsym(library, "MPI_Ialltoall"), init ? init : dlsym(library, "MPIX_Alltoall_init"),
                         dlsym(library, "MPI_Start"),     dlsym(library, "MPI_Wait"),
                         dlsym(library, "MPI_Test"),      dlsym(library, "MPI_Request_free"),
                         allocate};
}

static void time_calls(const struct side *sides, bool is_persistent, int block) {
    size_t len = (size_t)block * ranks;
    /* Short calls go back to back. A long one gets fresh data, or it would copy from the receiver's own cache. */
    int burst = block <= 1 << 14 ? 200 : 1;
    unsigned char *send[2], *recv[2];
    MPI_Request requests[2];
    double times[2][TURNS];
    for (int s = 0; s < 2; s++) {
        /* A copy's speed depends on how its two ends are aligned, so the sides have the same buffers if they can. */
        bool shares = s == 1 && sides[0].allocate == sides[1].allocate;
        send[s] = shares ? send[0] : sides[s].allocate(len), recv[s] = shares ? recv[0] : sides[s].allocate(len);
        require(send[s] && recv[s], "out of memory");
        if (is_persistent)
            sides[s].init(send[s], block, MPI_BYTE, recv[s], block, MPI_BYTE, MPI_COMM_WORLD, MPI_INFO_NULL, &requests[s]);
    }
    for (int turn = 0; turn < 2 * TURNS; turn++) {
        int s = turn % 2;
        memset(send[s], turn + rank, len);
        int64_t start = start_together();
        for (int call = 0; call < burst; call++) {
            is_persistent
                ? sides[s].start(&requests[s])
                : sides[s].start_one(send[s], block, MPI_BYTE, recv[s], block, MPI_BYTE, MPI_COMM_WORLD, &requests[s]);
            sides[s].wait(&requests[s], MPI_STATUS_IGNORE);
        }
        times[s][turn / 2] = microseconds_since(start) / burst;
        for (size_t at = 0; at < len; at++) require(recv[s][at] == (unsigned char)(turn + at / block), "wrong data");
    }
    for (int s = 0; s < 2; s++) {
        if (is_persistent) sides[s].free(&requests[s]);
        if (s == 1 || send[0] != send[1]) free(send[s]), free(recv[s]);
    }
    double host = median(times[0], TURNS), ours = median(times[1], TURNS);
    if (rank == 0) printf("%s %d %.2f %.2f %.2f\n", is_persistent ? "persistent" : "nonblocking", block, host, ours, host / ours);
}

/* While Sidestep has no request, as in a program that makes no such call. */
static void time_tests(const struct side *sides) {
    double times[2][TURNS];
    for (int turn = 0, is_over; turn < 2 * TURNS; turn++) {
        MPI_Request null = MPI_REQUEST_NULL;
        int64_t start = start_together();
        for (int test = 0; test < TESTS; test++) sides[turn % 2].test(&null, &is_over, MPI_STATUS_IGNORE);
        times[turn % 2][turn / 2] = microseconds_since(start) / TESTS;
    }
    double host = median(times[0], TURNS), ours = median(times[1], TURNS);
    if (rank == 0) printf("test 0 %.4f %.4f %.2f\n", host, ours, host / ours);
}

int main(int argc, char **argv) {
    /* Sidestep prepares for nonblocking calls only if a program imports one. */
    __typeof__(MPI_Ialltoall) *volatile imported = MPI_Ialltoall;
    Dl_info host;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    require_one_machine();
    require(imported && dladdr(dlsym(RTLD_DEFAULT, "PMPI_Comm_rank"), &host), "cannot find the host MPI");
    /* Under the shared heap, the host keeps glibc's memory. */
    struct side sides[2] = {side_of(dlopen(host.dli_fname, RTLD_LAZY), dlsym(dlopen("libc.so.6", RTLD_LAZY), "malloc")),
                            side_of(RTLD_DEFAULT, malloc)};
    time_tests(sides);
    for (int nth = 1; nth < argc; nth++) {
        char *end;
        long block = strtol(argv[nth], &end, 10);
        if (block < 1 || block > 1 << 30 || *end) give_up("usage: requests BYTES_PER_PEER..., from 1 to 2^30");
        for (int is_persistent = 0; is_persistent < 2; is_persistent++) time_calls(sides, is_persistent, (int)block);
    }
    MPI_Finalize();
    return 0;
}
