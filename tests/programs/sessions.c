/* Two alltoalls in a session. With an argument, MPI_Init and a third follow, and a request that outlasts MPI_Finalize. */
#include <mpi.h>
#include <stdio.h>

#if MPI_VERSION >= 4
static int is_wrong(MPI_Comm comm, int is_blocking) {
    int self, send[2], recv[2];
    MPI_Request request;
    MPI_Comm_rank(comm, &self);
    send[0] = send[1] = self;
    if (is_blocking) {
        MPI_Alltoall(send, 1, MPI_INT, recv, 1, MPI_INT, comm);
    } else {
        MPI_Ialltoall(send, 1, MPI_INT, recv, 1, MPI_INT, comm, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    return recv[0] != 0 || recv[1] != 1;
}

int main(int argc, char **argv) {
    MPI_Session session;
    MPI_Group group;
    MPI_Comm comm;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "test", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    int wrong = is_wrong(comm, 1) + is_wrong(comm, 0);
    if (argc > 1) {
        int self, recv[2] = {-1, -1};
        MPI_Request request;
        MPI_Comm_rank(comm, &self);
        int send[2] = {self, self};
        MPI_Init(&argc, &argv);
        wrong += is_wrong(MPI_COMM_WORLD, 1);
        MPI_Alltoall_init(send, 1, MPI_INT, recv, 1, MPI_INT, comm, MPI_INFO_NULL, &request);
        MPI_Finalize();
        MPI_Start(&request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Request_free(&request);
        wrong += recv[0] != 0 || recv[1] != 1;
    }
    MPI_Comm_free(&comm);
    MPI_Group_free(&group);
    MPI_Session_finalize(&session);
    return wrong;
}
#else
int main(void) { return puts("this MPI has no sessions"); }
#endif
