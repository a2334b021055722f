/* Forms a team over MPI's allgather, and makes a blocking alltoall and a persistent one.
 *
 *   mpicc mpi_bootstrap.c $(pkg-config --cflags --libs sidestep) && mpirun -np 4 ./a.out */
#include <mpi.h>
#include <sidestep.h>
#include <stdio.h>

static void check(sidestep_status_t status) {
    if (status < 0) {
        fprintf(stderr, "%s: %s\n", sidestep_status_string(status), sidestep_last_error());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static int allgather(const void *send, void *recv, size_t bytes, void *comm) {
    return MPI_Allgather(send, (int)bytes, MPI_BYTE, recv, (int)bytes, MPI_BYTE, *(MPI_Comm *)comm);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm comm = MPI_COMM_WORLD;
    int rank, size, wrong = 0;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);

    sidestep_context_t *context;
    sidestep_team_t *team;
    sidestep_team_params_t params = {
        .struct_size = sizeof params, .rank = rank, .size = size, .allgather = allgather, .user = &comm};
    check(sidestep_context_create(NULL, &context));
    check(sidestep_team_create(context, &params, &team));

    /* Any memory will do; peers reach this directly. */
    void *memory;
    check(sidestep_mem_alloc(context, 2 * size * sizeof(int), &memory));
    int *send = memory, *recv = send + size;
    sidestep_alltoall_args_t args = {
        .struct_size = sizeof args, .send = send, .recv = recv, .element_size = sizeof(int), .count = 1};

    for (int peer = 0; peer < size; peer++) send[peer] = rank * size + peer;
    check(sidestep_alltoall(team, &args));
    for (int peer = 0; peer < size; peer++) wrong += recv[peer] != peer * size + rank;

    sidestep_request_t *request;
    check(sidestep_alltoall_init(team, &args, &request));
    for (int step = 0; step < 10; step++) {
        for (int peer = 0; peer < size; peer++) send[peer] = step * size + rank;
        check(sidestep_request_start(request));
        /* Compute here. */
        check(sidestep_request_wait(request));
        for (int peer = 0; peer < size; peer++) wrong += recv[peer] != step * size + peer;
    }
    printf("rank %d of %d: %s\n", rank, size, wrong ? "WRONG" : "correct");

    check(sidestep_request_free(request));
    check(sidestep_mem_free(context, memory));
    check(sidestep_team_destroy(team));
    check(sidestep_context_destroy(context));
    MPI_Finalize();
    return wrong != 0;
}
