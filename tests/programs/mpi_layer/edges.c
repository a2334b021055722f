/* Corners of the MPI library that no ordinary program reaches:  edges CASE [ARGUMENT] */
#include "case.h"
#include "check.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <malloc.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

#define WORLD MPI_COMM_WORLD
enum { RANKS = 2 };

static int rank;
static const char *argument;

static void one_call(MPI_Comm comm) {
    int send[RANKS] = {10 * rank, 10 * rank + 1}, recv[RANKS];
    CHECK(MPI_Alltoall(send, 1, MPI_INT, recv, 1, MPI_INT, comm) == MPI_SUCCESS);
    CHECK(recv[0] == rank && recv[1] == 10 + rank);
}

/* Six calls that the host must refuse, on rank 0 alone, and then a good one. */
CASE(invalid_arguments) {
    int send[2 * RANKS] = {0}, recv[2 * RANKS], counts[RANKS] = {1, -1}, places[RANKS] = {0, 1};
    MPI_Datatype uncommitted;
    MPI_Type_contiguous(2, MPI_INT, &uncommitted);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    if (rank == 0) {
        CHECK(MPI_Alltoall(send, -1, MPI_INT, recv, -1, MPI_INT, WORLD) != MPI_SUCCESS);
        CHECK(MPI_Alltoall(send, 1, MPI_DATATYPE_NULL, recv, 1, MPI_INT, WORLD) != MPI_SUCCESS);
        CHECK(MPI_Alltoall(send, 1, uncommitted, recv, 2, MPI_INT, WORLD) != MPI_SUCCESS);
        CHECK(MPI_Alltoall(send, 1, MPI_INT, MPI_IN_PLACE, 1, MPI_INT, WORLD) != MPI_SUCCESS);
        CHECK(MPI_Alltoall(send, 1, MPI_INT, recv, 1, MPI_INT, MPI_COMM_NULL) != MPI_SUCCESS);
        CHECK(MPI_Alltoallv(send, counts, places, MPI_INT, recv, counts, places, MPI_INT, WORLD) != MPI_SUCCESS);
    }
    MPI_Type_free(&uncommitted);
    one_call(WORLD);
}

/* The standard forbids it, but Open MPI does not refuse it, and would wait there for the other rank. */
CASE(one_rank_aliases_its_buffers) {
    for (int count = 1; count <= 1 << 20; count <<= 10) {
        int *send = malloc(2 * RANKS * count * sizeof(int)), *recv = rank == 0 ? send : send + RANKS * count;
        for (int i = 0; i < RANKS * count; i++) send[i] = RANKS * i + rank;
        CHECK(MPI_Alltoall(send, count, MPI_INT, recv, count, MPI_INT, WORLD) == MPI_SUCCESS);
        for (int i = 0; i < RANKS * count; i++) CHECK(recv[i] == RANKS * (rank * count + i % count) + i / count);
        free(send);
    }
}

static jmp_buf recovery;
static int raised;

static void leave_by_jump(MPI_Comm *comm, int *code, ...) {
    (void)comm;
    MPI_Error_class(*code, &raised);
    longjmp(recovery, 1);
}

/* A handler that never returns leaves no guard set. */
CASE(handler_jumps) {
    static MPI_Comm comm;
    MPI_Errhandler handler;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_create_errhandler(leave_by_jump, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    int send[2 * RANKS] = {0}, recv[2 * RANKS];
    if (!setjmp(recovery)) MPI_Alltoall(send, rank + 1, MPI_INT, recv, rank + 1, MPI_INT, comm);
    CHECK(raised == MPI_ERR_TRUNCATE);
    one_call(WORLD);
#ifdef MPICH
    /* Open MPI reads a freed communicator's memory. */
    static MPI_Comm freed;
    freed = comm;
    MPI_Comm_free(&comm);
    MPI_Comm_set_errhandler(WORLD, handler);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, handler);
    if (!setjmp(recovery) && rank == 0) MPI_Alltoall(send, 1, MPI_INT, recv, 1, MPI_INT, freed);
    CHECK(rank != 0 || raised == MPI_ERR_COMM);
#endif
    one_call(WORLD);
}

/* As mpi4py does: calls the large-count functions that the process has, whether or not the host has them. */
CASE(large_counts_by_lookup) {
    typedef const MPI_Count *Counts;
    typedef const MPI_Aint *Places;
    int (*blocking)(void *, Counts, Places, MPI_Datatype, void *, Counts, Places, MPI_Datatype, MPI_Comm) =
        dlsym(RTLD_DEFAULT, "MPI_Alltoallv_c");
    int (*nonblocking)(void *, Counts, Places, MPI_Datatype, void *, Counts, Places, MPI_Datatype, MPI_Comm, MPI_Request *) =
        dlsym(RTLD_DEFAULT, "MPI_Ialltoallv_c");
    MPI_Count counts[RANKS] = {1, 1};
    MPI_Aint forward[RANKS] = {0, 1}, backward[RANKS] = {1, 0};
    int send[RANKS] = {10 * rank, 10 * rank + 1}, first[RANKS], second[RANKS];
    MPI_Request request;
    CHECK(blocking(send, counts, forward, MPI_INT, first, counts, backward, MPI_INT, WORLD) == MPI_SUCCESS);
    CHECK(nonblocking(send, counts, forward, MPI_INT, second, counts, backward, MPI_INT, WORLD, &request) == MPI_SUCCESS);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    /* The narrowed arrays of each request must not pile up. */
    size_t before = mallinfo2().uordblks;
    for (int i = 0; i < 20000; i++) {
        MPI_Count none[RANKS] = {0};
        nonblocking(send, none, (MPI_Aint[]){i, 0}, MPI_INT, second, none, backward, MPI_INT, WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    CHECK(mallinfo2().uordblks < before + 200000);
    CHECK(first[1] == rank && first[0] == 10 + rank && memcmp(first, second, sizeof first) == 0);
}

static int call_when_deleted(MPI_Comm comm, int key, void *value, void *extra) {
    (void)comm, (void)key, (void)value, (void)extra;
    one_call(WORLD);
    return MPI_SUCCESS;
}

CASE(call_inside_finalize) {
    int key;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, call_when_deleted, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    one_call(WORLD);
}

CASE(by_both_names) {
    int send[RANKS] = {10 * rank, 10 * rank + 1}, recv[RANKS];
    one_call(WORLD);
    CHECK(PMPI_Alltoall(send, 1, MPI_INT, recv, 1, MPI_INT, WORLD) == MPI_SUCCESS && recv[1] == 10 + rank);
    one_call(WORLD);
}

static void call_and_finalize(void) {
    one_call(WORLD);
    MPI_Finalize();
}

CASE(call_at_exit) {
    one_call(WORLD);
    atexit(call_and_finalize);
    exit(0);
}

/* The child frees memory that its parent still uses, and runs the exit handlers. */
CASE(child_frees_and_exits) {
    MPI_Comm comm;
    char *memory;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Alloc_mem(1 << 20, MPI_INFO_NULL, &memory);
    memory[0] = 1;
    one_call(comm);
    pid_t child = fork();
    if (child == 0) MPI_Free_mem(memory), exit(0);
    CHECK(waitpid(child, NULL, 0) == child && memory[0] == 1);
    one_call(comm);
    MPI_Free_mem(memory);
    MPI_Comm_free(&comm);
}

CASE(persistent) {
    int send[RANKS] = {10 * rank, 10 * rank + 1}, recv[RANKS];
    MPI_Request request;
#if defined OPEN_MPI && OMPI_MAJOR_VERSION < 5
#define MPI_Alltoall_init MPIX_Alltoall_init
#endif
    MPI_Alltoall_init(send, 1, MPI_INT, recv, 1, MPI_INT, WORLD, MPI_INFO_NULL, &request);
    MPI_Start(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Request_free(&request);
    CHECK(recv[0] == rank && recv[1] == 10 + rank);
}

static void merge_and_call(MPI_Comm inter) {
    MPI_Comm merged;
    int self, recv[RANKS + 1];
    MPI_Intercomm_merge(inter, 0, &merged);
    MPI_Comm_rank(merged, &self);
    MPI_Alltoall((int[]){self, self, self}, 1, MPI_INT, recv, 1, MPI_INT, merged);
    CHECK(recv[0] == 0 && recv[1] == 1 && recv[2] == 2);
    MPI_Comm_free(&merged);
    MPI_Comm_disconnect(&inter);
}

/* The spawned process does not have Sidestep, and so would never vote. */
CASE(spawn_a_stranger) {
    MPI_Comm inter;
    char *arguments[] = {"-u", "LD_PRELOAD", "OMPI_MCA_btl=self,tcp", "OMPI_MCA_btl_tcp_if_include=lo",
                         realpath("/proc/self/exe", NULL), NULL};
    MPI_Comm_spawn("env", arguments, 1, MPI_INFO_NULL, 0, WORLD, &inter, MPI_ERRCODES_IGNORE);
    merge_and_call(inter);
    one_call(WORLD);
}

static int is_shared(void *memory) {
    size_t page = getpagesize();
    return !madvise((void *)((uintptr_t)memory / page * page), page, MADV_REMOVE);
}

/* Prints whose memory each request got: only Sidestep's is shared, and so can have a hole punched. */
CASE(alloc_mem_hints) {
    const struct { MPI_Aint size, alignment; } requests[] = {{64, 0}, {1 << 20, 0}, {1 << 20, 256}, {1 << 20, 1 << 27}};
    for (int i = 0; i < LENGTH(requests); i++) {
        char value[32];
        void *memory;
        MPI_Info info;
        MPI_Info_create(&info);
        snprintf(value, sizeof value, "%ld", (long)requests[i].alignment);
        if (requests[i].alignment) MPI_Info_set(info, "mpi_minimum_memory_alignment", value);
        MPI_Alloc_mem(requests[i].size, info, &memory);
        int is_ours = is_shared((char *)memory + requests[i].size - 1);
        /* Some hosts ignore the hint. */
        CHECK(!is_ours || !requests[i].alignment || (uintptr_t)memory % requests[i].alignment == 0);
        if (rank == 0) printf("%s ", is_ours ? "ours" : "host");
        CHECK(PMPI_Free_mem(memory) == MPI_SUCCESS);
        MPI_Info_free(&info);
    }
}

/* Only rank 0 has the runtime. */
static void load_gpu_runtime(void) { CHECK(rank != 0 || dlopen(argument, RTLD_NOW)); }

CASE(gpu_runtime_before_the_vote) {
    load_gpu_runtime();
    one_call(WORLD);
}

enum { DEVICE_BYTES = 64 };
static int *device;
static volatile int device_accesses;

static void protect_device(int protection) { CHECK(mprotect(device, DEVICE_BYTES, protection) == 0); }

/* An inaccessible page passes for device memory. Only the host MPI may touch it, which opens it. */
static void on_device_access(int signal) {
    (void)signal;
    void *frames[64];
    int by_host = 0;
    for (int i = backtrace(frames, LENGTH(frames)) - 1; i >= 0; i--) {
        Dl_info frame;
        if (dladdr(frames[i], &frame) && strstr(frame.dli_fname, "/libmpi")) by_host = 1;
    }
    CHECK(by_host);
    device_accesses++;
    protect_device(PROT_READ | PROT_WRITE);
}

static void call_with_device(const void *send, MPI_Datatype send_type, void *recv, MPI_Datatype recv_type) {
    device_accesses = 0;
    if (rank == 0) protect_device(PROT_NONE);
#ifdef REQUESTS
    MPI_Request request;
    MPI_Ialltoall(send, 1, send_type, recv, 1, recv_type, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
#else
    MPI_Alltoall(send, 1, send_type, recv, 1, recv_type, WORLD);
#endif
    CHECK(device_accesses == (rank == 0));
}

CASE(gpu_runtime_after_the_vote) {
    one_call(WORLD);
    load_gpu_runtime();
    signal(SIGSEGV, on_device_access);
    device = mmap(NULL, DEVICE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MPI_Datatype spaced;
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &spaced);
    MPI_Type_commit(&spaced);
    int host[RANKS] = {10 * rank, 10 * rank + 1};
    device[1] = device[3] = -1;

    call_with_device(host, MPI_INT, device, spaced);
    CHECK(device[0] == rank && device[2] == 10 + rank);
    call_with_device(MPI_IN_PLACE, spaced, device, spaced);
    CHECK(device[0] == 10 * rank && device[2] == 10 * rank + 1);
    call_with_device(device, spaced, host, MPI_INT);
    CHECK(host[0] == rank && host[1] == 10 + rank && device[1] == -1 && device[3] == -1);
    MPI_Type_free(&spaced);
}

int main(int argc, char **argv) {
    int size;
    MPI_Init(&argc, &argv);
    MPI_Comm parent;
    MPI_Comm_get_parent(&parent);
    if (parent != MPI_COMM_NULL) return merge_and_call(parent), MPI_Finalize();
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    CHECK(size == RANKS && argc > 1);
    argument = argv[2];
    CHECK(run_case(argv[1]));
    MPI_Finalize();
}
