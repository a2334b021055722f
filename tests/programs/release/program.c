/* A program for the first release, whose header lies beside it. Neither may change.
 * usage: mpirun -np 2 program HOST:PORT */
#include "sidestep.h"

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(claim) \
    ((claim) ? (void)0 : (fprintf(stderr, "line %d: %s: %s\n", __LINE__, #claim, sidestep_last_error()), exit(1)))
#define OK(call) REQUIRE((call) == SIDESTEP_OK)

enum { RANKS = 2, COUNT = 50000, TOTAL = RANKS * COUNT };

static int rank;

static int allgather(const void *send, void *recv, size_t bytes, void *comm) {
    return MPI_Allgather(send, (int)bytes, MPI_BYTE, recv, (int)bytes, MPI_BYTE, *(MPI_Comm *)comm);
}

static void fill(int *send, int step) {
    for (int i = 0; i < TOTAL; i++) send[i] = step + rank * TOTAL + i;
}

static void check(const int *recv, int step) {
    for (int i = 0; i < TOTAL; i++) REQUIRE(recv[i] == step + i / COUNT * TOTAL + rank * COUNT + i % COUNT);
}

static void every_form(sidestep_team_t *team, int *send, int *recv) {
    sidestep_alltoall_args_t args = {
        .struct_size = sizeof args, .send = send, .recv = recv, .element_size = sizeof(int), .count = COUNT};
    sidestep_request_t *request;
    sidestep_status_t status;

    fill(send, 1);
    OK(sidestep_alltoall(team, &args));
    check(recv, 1);

    fill(send, 2);
    OK(sidestep_alltoall_start(team, &args, &request));
    while ((status = sidestep_request_test(request)) == SIDESTEP_IN_PROGRESS) {}
    OK(status);
    REQUIRE(sidestep_request_start(request) == SIDESTEP_ERR_INVALID_ARGUMENT);
    OK(sidestep_request_free(request));
    check(recv, 2);

    /* A persistent request is not collective, and matches the other rank's blocking calls. */
    if (rank == 0) OK(sidestep_alltoall_init(team, &args, &request));
    for (int step = 3; step < 5; step++) {
        fill(send, step);
        OK(rank == 0 ? sidestep_request_start(request) : sidestep_alltoall(team, &args));
        if (rank == 0) OK(sidestep_request_wait(request));
        check(recv, step);
    }
    if (rank == 0) OK(sidestep_request_free(request));

    fill(recv, 5);
    args.send = NULL, args.flags = SIDESTEP_IN_PLACE;
    OK(sidestep_alltoall(team, &args));
    check(recv, 5);

    /* Rank r receives r + 1 elements from each rank, the last rank's first. */
    size_t send_counts[] = {1, 2}, recv_counts[] = {rank + 1, rank + 1}, recv_offsets[] = {10, 0};
    fill(send, 6);
    args.send = send, args.flags = 0, args.count = 0;
    args.send_counts = send_counts, args.recv_counts = recv_counts, args.recv_offsets = recv_offsets;
    OK(sidestep_alltoall(team, &args));
    for (int i = 0; i <= rank; i++) REQUIRE(recv[10 + i] == 6 + rank + i && recv[i] == 6 + TOTAL + rank + i);

    OK(sidestep_team_synchronize(team));
    sidestep_counters_t counters = {.struct_size = sizeof counters};
    OK(sidestep_team_counters(team, &counters));
    REQUIRE(counters.bytes_shm == (5 * COUNT + send_counts[1 - rank]) * sizeof(int));
    REQUIRE(counters.bytes_eager + counters.bytes_staged + counters.bytes_direct == counters.bytes_shm);
    REQUIRE(counters.bytes_verbs + counters.bytes_ucx + counters.bytes_cuda + counters.forced_sends == 0);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm comm = MPI_COMM_WORLD;
    MPI_Comm_rank(comm, &rank);
    REQUIRE(argc == 2 && *sidestep_version() && *sidestep_status_string(SIDESTEP_ERR_PEER_LOST));

    sidestep_context_t *context;
    const char *settings[] = {"SIDESTEP_FLOW=sideways", NULL};
    sidestep_context_params_t context_params = {.struct_size = sizeof context_params, .settings = settings};
    REQUIRE(sidestep_context_create(&context_params, &context) == SIDESTEP_ERR_SETTING && !context);
    REQUIRE(strstr(sidestep_last_error(), "SIDESTEP_FLOW"));
    settings[0] = "SIDESTEP_PROGRESS_THREAD=on";
    OK(sidestep_context_create(&context_params, &context));

    sidestep_team_t *team;
    sidestep_team_params_t team_params = {
        .struct_size = sizeof team_params, .rank = rank, .size = RANKS, .allgather = allgather, .user = &comm};
    OK(sidestep_team_create(context, &team_params, &team));
    void *memory;
    OK(sidestep_mem_alloc(context, 2 * TOTAL * sizeof(int), &memory));
    every_form(team, memory, (int *)memory + TOTAL);
    OK(sidestep_mem_free(context, memory));
    OK(sidestep_team_destroy(team));

    sidestep_rendezvous_params_t place = {.struct_size = sizeof place, .address = argv[1], .rank = rank,
        .size = RANKS, .job = "old", .secret = "shared", .timeout_ms = 100000};
    OK(sidestep_team_rendezvous(context, &place, &team));
    int told_rank, told_size;
    OK(sidestep_team_rank(team, &told_rank));
    OK(sidestep_team_size(team, &told_size));
    REQUIRE(told_rank == rank && told_size == RANKS);
    static int ordinary[2 * TOTAL];
    sidestep_mem_t *registration;
    OK(sidestep_mem_register(context, ordinary, sizeof ordinary, &registration));
    every_form(team, ordinary, ordinary + TOTAL);
    OK(sidestep_mem_deregister(registration));
    OK(sidestep_team_destroy(team));
    OK(sidestep_context_destroy(context));

    sidestep_partition_t *partition;
    sidestep_partition_params_t absent_gpu = {.struct_size = sizeof absent_gpu, .device = 9999, .sm_count = 8};
    REQUIRE(sidestep_partition_create(&absent_gpu, &partition, NULL) == SIDESTEP_ERR_GPU);
    REQUIRE(sidestep_partition_sm_count(partition, &told_size) == SIDESTEP_ERR_INVALID_ARGUMENT);
    REQUIRE(sidestep_partition_stream(partition, SIDESTEP_STREAM_SEND, &memory) == SIDESTEP_ERR_INVALID_ARGUMENT);
    OK(sidestep_partition_destroy(partition));
    MPI_Finalize();
    return 0;
}
