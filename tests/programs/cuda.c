/* Hands GPU pointers to MPI_Alltoall and its kin. It loads the driver itself, so it builds anywhere.
 *
 *   cuda all     every rank's buffers are on the GPU
 *   cuda mixed   the odd ranks never load CUDA
 *   cuda late    CUDA is loaded after the first alltoall
 *   cuda passed  calls go to a host MPI without CUDA support, which must never see a GPU block
 *   cuda started as "all", with nonblocking calls, for a host MPI with CUDA support
 *   cuda own     as "all", in a context that is not the primary one
 *   cuda reset   as "all", then the GPU is reset, and host calls and MPI_Finalize follow
 */
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { UNTOUCHED = -1 };
enum form { PLAIN, IN_PLACE, STRIDED, VARYING, ROOMY, TYPED };

/* A call of either kind, to its end. */
#define ALLTOALL(v, ...)                                                                     \
    (starts ? MPI_Ialltoall##v(__VA_ARGS__, MPI_COMM_WORLD, &open) || MPI_Wait(&open, MPI_STATUS_IGNORE) \
            : MPI_Alltoall##v(__VA_ARGS__, MPI_COMM_WORLD))

static int rank, size, on_gpu, starts;
static int (*gpu_allocate)(void **, size_t), (*gpu_free)(void *), (*gpu_reset)(int);
static int (*gpu_copy)(void *, const void *, size_t);

static void require(int holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "rank %d: %s\n", rank, what);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void load_cuda(int has_own_context) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context;
    require(driver != NULL, "there is no CUDA driver");
    int (*init)(unsigned) = dlsym(driver, "cuInit");
    int (*retain)(void **, int) = dlsym(driver, "cuDevicePrimaryCtxRetain");
    int (*create)(void **, unsigned, int) = dlsym(driver, "cuCtxCreate_v2");
    int (*make_current)(void *) = dlsym(driver, "cuCtxSetCurrent");
    gpu_allocate = dlsym(driver, "cuMemAlloc_v2");
    gpu_free = dlsym(driver, "cuMemFree_v2");
    gpu_reset = dlsym(driver, "cuDevicePrimaryCtxReset_v2");
    gpu_copy = dlsym(driver, "cuMemcpy");
    require(init(0) == 0, "no GPU");
    int failed = has_own_context ? create(&context, 0, 0) : retain(&context, 0);
    require(!failed && make_current(context) == 0, "no context");
    on_gpu = 1;
}

/* Gives the buffer that MPI gets for these ints. */
static int *lend(int *host, size_t bytes) {
    void *gpu;
    if (!on_gpu) return host;
    require(gpu_allocate(&gpu, bytes) == 0 && gpu_copy(gpu, host, bytes) == 0, "cannot fill");
    return gpu;
}

static void take_back(int *host, int *lent, size_t bytes) {
    if (on_gpu) require(gpu_copy(host, lent, bytes) == 0 && gpu_free(lent) == 0, "cannot read");
}

static int value(int call, int from, int to, int index) {
    return (int)((((unsigned)call * 31 + from) * 31 + to) * 1000003u + index) & 0x7fffffff;
}

static int count_of(enum form form, int count, int from, int to) {
    return form >= VARYING ? count * ((from + 2 * to) % 3) / 2 : count;
}

/* Each block has room for twice `count` ints. A strided one takes every other place, and so does a
 * typed one from an odd rank. */
static void exchange(enum form form, int count) {
    static int call;
    int room = form == PLAIN || form == IN_PLACE ? count : 2 * count;
    size_t bytes = ((size_t)size * room + 1) * sizeof(int);
    int *sent = malloc(bytes), *received = malloc(bytes), *expected = malloc(bytes);
    int sent_counts[size], received_counts[size], places[size];
    require(sent && received && expected, "out of memory");
    memset(sent, UNTOUCHED, bytes);
    memset(received, UNTOUCHED, bytes);
    memset(expected, UNTOUCHED, bytes);
    call++;
    for (int peer = 0; peer < size; peer++) {
        places[peer] = peer * (form == STRIDED ? count : room);
        sent_counts[peer] = count_of(form, count, rank, peer);
        received_counts[peer] = count_of(form, count, peer, rank);
        for (int i = 0; i < sent_counts[peer]; i++) sent[places[peer] + i] = value(call, rank, peer, i);
        int step = form == STRIDED || (form == TYPED && peer % 2) ? 2 : 1;
        for (int i = 0; i < received_counts[peer]; i++) {
            expected[peer * room + i * step] = value(call, peer, rank, i);
        }
    }

    int *from = lend(sent, bytes), *to = lend(received, bytes);
    MPI_Request open;
    MPI_Datatype spaced;
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &spaced);
    MPI_Type_commit(&spaced);
    if (form == IN_PLACE) {
        ALLTOALL(, MPI_IN_PLACE, 0, MPI_INT, from, count, MPI_INT);
    } else if (form == VARYING || form == ROOMY) {
        for (int peer = 0; form == ROOMY && peer < size; peer++) received_counts[peer] = room;
        ALLTOALL(v, from, sent_counts, places, MPI_INT, to, received_counts, places, MPI_INT);
    } else if (form == TYPED) {
        MPI_Datatype sent_types[size], received_types[size];
        for (int peer = 0; peer < size; peer++) {
            places[peer] *= sizeof(int);
            sent_types[peer] = MPI_INT;
            received_types[peer] = peer % 2 ? spaced : MPI_INT;
        }
        ALLTOALL(w, from, sent_counts, places, sent_types, to, received_counts, places, received_types);
    } else {
        ALLTOALL(, from, count, MPI_INT, to, count, form == STRIDED ? spaced : MPI_INT);
    }
    MPI_Type_free(&spaced);
    take_back(sent, from, bytes);
    take_back(received, to, bytes);
    require(memcmp(form == IN_PLACE ? sent : received, expected, bytes) == 0, "wrong data");
    free(sent);
    free(received);
    free(expected);
}

static void exchange_all(void) {
    const int counts[] = {0, 3, 5001, 700001};
    for (int i = 0; i < 4; i++) {
        /* The host may get the nonblocking calls, and need not accept spare room. It copies strided ints one by one. */
        for (enum form form = PLAIN; form <= TYPED; form++)
            if (!starts || (form != ROOMY && (i < 3 || (form != STRIDED && form != TYPED)))) exchange(form, counts[i]);
    }
}

static void pass_to_the_host(void) {
    int *host = calloc(size, sizeof(int)), *counts = calloc(size, sizeof(int)), *none = calloc(size, sizeof(int));
    require(host && counts && none, "out of memory");
    int *from = lend(host, size * sizeof(int)), *to = lend(host, size * sizeof(int));
    MPI_Comm half, inter;
    MPI_Request request;
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, 0, &half);
    MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, !(rank % 2), 0, &inter);
    require(!MPI_Alltoallv(from, counts, none, MPI_INT, to, counts, none, MPI_INT, inter), "empty, and refused");
    counts[0] = 1;
    require(MPI_Alltoallv(from, counts, none, MPI_INT, to, counts, none, MPI_INT, inter), "not refused");
    require(MPI_Alltoall(host, 1, MPI_INT, to, 1, MPI_INT, inter), "not refused");
    MPI_Comm later;
    MPI_Comm_dup(MPI_COMM_WORLD, &later);
    /* The world has a team for requests, from before CUDA was loaded. Its duplicate has none. */
    for (int i = 0; i < 2; i++) {
        MPI_Comm comm = i ? later : MPI_COMM_WORLD;
        require(!MPI_Ialltoall(host, 1, MPI_INT, counts, 1, MPI_INT, comm, &request), "on the host, and refused");
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        require(MPI_Ialltoall(from, 1, MPI_INT, to, 1, MPI_INT, comm, &request), "not refused");
    }
    int (*init)(void *, int, MPI_Datatype, void *, int, MPI_Datatype, MPI_Comm, MPI_Info, MPI_Request *) =
        dlsym(RTLD_DEFAULT, "MPI_Alltoall_init");
    require(init(from, 1, MPI_INT, to, 1, MPI_INT, later, MPI_INFO_NULL, &request), "not refused");
    require(!MPI_Alltoall(host, 1, MPI_INT, none, 1, MPI_INT, inter), "on the host, and refused");
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
    free(host);
    free(counts);
    free(none);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    require(argc == 2, "give all, mixed, late, passed, started, own or reset");
    starts = strcmp(argv[1], "started") == 0;
    int stays_on_host = strcmp(argv[1], "mixed") == 0 && rank % 2 == 1;

    if (strcmp(argv[1], "late") == 0) exchange(PLAIN, 3);
    if (!stays_on_host) load_cuda(strcmp(argv[1], "own") == 0);
    if (strcmp(argv[1], "passed") == 0) pass_to_the_host();
    exchange_all();
    if (strcmp(argv[1], "reset") == 0) {
        MPI_Barrier(MPI_COMM_WORLD);
        require(gpu_reset(0) == 0, "cannot reset");
    }
    on_gpu = 0;
    exchange(PLAIN, 5001);
    require(!stays_on_host || !dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), "CUDA has been loaded");
    return MPI_Finalize();
}
