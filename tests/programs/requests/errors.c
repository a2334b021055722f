/* Errors reach the communicator's handler, once, even after it has been freed. */
#include "requests.h"

static int raised, raised_class;

static int class_of(int code) {
    int class;
    MPI_Error_class(code, &class);
    return class;
}

static void note_error(MPI_Comm *comm, int *code, ...) {
    (void)comm;
    raised++, raised_class = class_of(*code);
}

static MPI_Comm noting_errors(void) {
    MPI_Errhandler handler;
    MPI_Comm comm = duplicate_world();
    MPI_Comm_create_errhandler(note_error, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    MPI_Errhandler_free(&handler);
    return comm;
}

static void check_raised(int code, int returned, int class) {
    CHECK(class_of(code) == returned, "the class is %d, not %d", class_of(code), returned);
    CHECK(raised == 1 && raised_class == class, "the handler ran %d times, last with %d", raised, raised_class);
    raised = 0;
}

/* The second request fails. */
static void look_at_failure(MPI_Request *requests) {
    MPI_Status statuses[2] = {{.MPI_ERROR = -1}, {.MPI_ERROR = -1}};
    int code, flag;
    do code = MPI_Request_get_status_all(2, requests, &flag, statuses);
    while (!flag);
    check_raised(code, MPI_ERR_IN_STATUS, MPI_ERR_TRUNCATE);
    CHECK(statuses[0].MPI_ERROR == MPI_SUCCESS && statuses[1].MPI_ERROR == MPI_ERR_TRUNCATE, "a wrong look");
    check_raised(MPI_Request_get_status(requests[1], &flag, statuses), MPI_ERR_TRUNCATE, MPI_ERR_TRUNCATE);
}

/* Rank 0 has blocks of 8 bytes, and the others of 4. */
CASE(mismatched_requests) {
    for (int way = 0; way < 8; way++) {
        doing("a mismatch, way %d", way);
        int send[2 * MAX_RANKS] = {0}, recv[2 * MAX_RANKS], count = rank_in(WORLD) ? 1 : 2, ended, indices[2];
        MPI_Comm comm = noting_errors();
        MPI_Request requests[2] = {MPI_REQUEST_NULL};
        MPI_Status statuses[2] = {{.MPI_ERROR = -1}, {.MPI_ERROR = -1}};
        MPI_Ialltoall(send, count, MPI_INT, recv, count, MPI_INT, comm, &requests[1]);
        if (way >= 4) MPI_Comm_free(&comm);
        if (way == 0) look_at_failure(requests);
        if (way % 4 == 0) check_raised(MPI_Wait(&requests[1], statuses), MPI_ERR_TRUNCATE, MPI_ERR_TRUNCATE);
        if (way % 4 == 1) check_raised(MPI_Waitany(2, requests, indices, statuses), MPI_ERR_TRUNCATE, MPI_ERR_TRUNCATE);
        if (way % 4 == 2) {
            check_raised(MPI_Waitall(2, requests, statuses), MPI_ERR_IN_STATUS, MPI_ERR_TRUNCATE);
            CHECK(statuses[0].MPI_ERROR == MPI_SUCCESS && statuses[1].MPI_ERROR == MPI_ERR_TRUNCATE, "wrong statuses");
        }
        if (way % 4 == 3) {
            check_raised(MPI_Waitsome(2, requests, &ended, indices, statuses), MPI_ERR_IN_STATUS, MPI_ERR_TRUNCATE);
            CHECK(ended == 1 && indices[0] == 1 && statuses[0].MPI_ERROR == MPI_ERR_TRUNCATE, "a wrong status");
        }
        CHECK(requests[1] == MPI_REQUEST_NULL, "the failed request is left");
        if (way < 4) MPI_Comm_free(&comm);
    }
}

/* The peers start only after rank 0 has tried. The request comes to no harm. */
CASE(misused_request) {
    MPI_Comm comm = noting_errors();
    MPI_Request request;
    struct exchange exchange = exchange_new(PERSISTENT, comm, 8, 1);
    exchange_init(&exchange, &request);
    if (rank_in(WORLD) != 0) MPI_Barrier(WORLD);
    exchange_start(&exchange, &request);
    if (rank_in(WORLD) == 0) {
        check_raised(MPI_Start(&request), MPI_ERR_REQUEST, MPI_ERR_REQUEST);
        check_raised(MPI_Request_free(&request), MPI_ERR_REQUEST, MPI_ERR_REQUEST);
        MPI_Barrier(WORLD);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    exchange_end(&exchange, &request);
    MPI_Comm_free(&comm);
}
