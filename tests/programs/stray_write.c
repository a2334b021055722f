/* A faulty alltoall, to prove that the tests notice one: it writes a byte past the receive buffer. */
#include <mpi.h>

int MPI_Alltoall(const void *send, int send_count, MPI_Datatype send_type, void *recv, int recv_count,
                 MPI_Datatype recv_type, MPI_Comm comm) {
    int ranks, size;
    MPI_Comm_size(comm, &ranks);
    MPI_Type_size(recv_type, &size);
    ((char *)recv)[ranks * size * recv_count] = 0;
    return PMPI_Alltoall(send, send_count, send_type, recv, recv_count, recv_type, comm);
}
