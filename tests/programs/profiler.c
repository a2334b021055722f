/* A PMPI tool of the usual kind. It wraps two forms of alltoall, and knows nothing of other tools. */
#include <mpi.h>
#include <stdio.h>

static int inits, blocking, nonblocking;

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided) {
    inits++;
    return PMPI_Init_thread(argc, argv, required, provided);
}

int MPI_Alltoall(const void *send, int send_count, MPI_Datatype send_type, void *recv, int recv_count,
                 MPI_Datatype recv_type, MPI_Comm comm) {
    blocking++;
    return PMPI_Alltoall(send, send_count, send_type, recv, recv_count, recv_type, comm);
}

int MPI_Ialltoall(const void *send, int send_count, MPI_Datatype send_type, void *recv, int recv_count,
                  MPI_Datatype recv_type, MPI_Comm comm, MPI_Request *request) {
    nonblocking++;
    return PMPI_Ialltoall(send, send_count, send_type, recv, recv_count, recv_type, comm, request);
}

int MPI_Finalize(void) {
    printf("profiler: %d init, %d blocking, %d nonblocking\n", inits, blocking, nonblocking);
    fflush(stdout);
    return PMPI_Finalize();
}
