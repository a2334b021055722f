/* What a request may be left alone across, and what it may outlive. */
#include "requests.h"

#include <glob.h>

static void check_progress_threads(int expected) {
    glob_t threads;
    int count = 0;
    CHECK(glob("/proc/self/task/*/comm", 0, NULL, &threads) == 0, "cannot list the threads");
    for (char **path = threads.gl_pathv; *path; path++) count += lines_with(*path, "sidestep-progr");
    globfree(&threads);
    CHECK(count == expected, "there are %d progress threads, not %d", count, expected);
}

/* Rank 0 is in the host's barrier until the others have completed theirs. It must be the first case. */
CASE(across_a_barrier) {
    check_progress_threads(0);
    for (enum kind kind = NONBLOCKING; kind <= PERSISTENT; kind++) FOR_EACH_BLOCK(block) {
        MPI_Request request;
        struct exchange exchange = exchange_new(kind, WORLD, block, block);
        exchange_start(&exchange, &request);
        if (rank_in(WORLD) == 0) MPI_Barrier(WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        if (rank_in(WORLD) != 0) MPI_Barrier(WORLD);
        exchange_end(&exchange, &request);
    }
    /* Two teams have needed it. A thread takes its name only once it runs, as rank 0's must have. */
    if (rank_in(WORLD) == 0) check_progress_threads(1);
}

/* Each rank starts only once the one before it has returned from all its starts, the communicator's first too. */
CASE(starting_never_waits) {
    enum { COUNT = 20 };
    int self = rank_in(WORLD);
    MPI_Comm comm = duplicate_world();
    struct exchange exchanges[COUNT];
    MPI_Request requests[COUNT];
    for (int i = 0; i < COUNT; i++) {
        exchanges[i] = exchange_new(i % 5 == 4 ? PERSISTENT : NONBLOCKING, comm, typical_block(i % 3), i);
        exchange_init(&exchanges[i], &requests[i]);
    }
    if (self > 0) MPI_Recv(NULL, 0, MPI_BYTE, self - 1, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < COUNT; i++) exchange_start(&exchanges[i], &requests[i]);
    if (self + 1 < size_of(WORLD)) MPI_Send(NULL, 0, MPI_BYTE, self + 1, 0, WORLD);
    checked_alltoall(100, 1, comm);
    for (int i = COUNT - 1; i >= 0; i--) {
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        exchange_end(&exchanges[i], &requests[i]);
    }
    MPI_Comm_free(&comm);
}

/* The requests have one size, so a mix-up would show only in the bytes. The last is the host's. */
CASE(started_in_any_order) {
    enum { COUNT = 4 };
    uint64_t own = scramble(options.seed, rank_in(WORLD));
    FOR_EACH_BLOCK(block) {
        struct exchange exchanges[COUNT];
        MPI_Request requests[COUNT + 1], shuffled[COUNT + 1];
        for (int i = 0; i < COUNT; i++) {
            exchanges[i] = exchange_new(PERSISTENT, WORLD, block, i);
            exchange_init(&exchanges[i], &requests[i]);
        }
        MPI_Send_init(NULL, 0, MPI_BYTE, MPI_PROC_NULL, 0, WORLD, &requests[COUNT]);
        for (int round = 0, order[COUNT + 1]; round < 5; round++) {
            shuffle(&own, order, COUNT + 1);
            for (int i = 0; i <= COUNT; i++) shuffled[i] = requests[order[i]];
            for (int i = 0; i < COUNT; i++) exchange_fill(&exchanges[i]);
            MPI_Startall(COUNT + 1, shuffled);
            MPI_Waitall(COUNT + 1, shuffled, MPI_STATUSES_IGNORE);
            for (int i = 0; i <= COUNT; i++) requests[order[i]] = shuffled[i];
            for (int i = 0; i < COUNT; i++) exchange_check(&exchanges[i]);
        }
        for (int i = 0; i < COUNT; i++) exchange_end(&exchanges[i], &requests[i]);
        MPI_Request_free(&requests[COUNT]);
    }
}

/* Every other int, under `depth` further constructors. */
static MPI_Datatype strided(int count, int depth) {
    MPI_Datatype type, outer;
    MPI_Type_vector(count, 1, 2, MPI_INT, &type);
    for (int level = 0; level <= depth; level++, type = outer) {
        MPI_Type_create_resized(type, 0, 2 * count * (MPI_Aint)sizeof(int), &outer);
        MPI_Type_free(&type);
    }
    MPI_Type_commit(&type);
    return type;
}

/* The second datatype is deeper than Sidestep decodes. Others take the freed handles before the peers come. */
CASE(freed_before_the_wait) {
    enum { COUNT = 20000 };
    static int send[2 * COUNT * MAX_RANKS], recv[2 * COUNT * MAX_RANKS];
    int self = rank_in(WORLD), ranks = size_of(WORLD);
    for (enum kind kind = NONBLOCKING; kind <= PERSISTENT; kind++) for (int depth = 0; depth <= 24; depth += 24) {
        MPI_Comm comm = duplicate_world();
        MPI_Datatype type = strided(COUNT, depth);
        MPI_Request request;
        if (kind == PERSISTENT) MPI_Alltoall_init(send, 1, type, recv, 1, type, comm, MPI_INFO_NULL, &request);
        for (int round = 0; round <= (int)kind; round++) {
            for (int i = 0; i < 2 * COUNT * ranks; i++) send[i] = 32 * i + 2 * self + round, recv[i] = -1;
            ledger_add_uniform(WORLD, COUNT * sizeof(int));
            if (self > 0) MPI_Recv(NULL, 0, MPI_BYTE, self - 1, 0, WORLD, MPI_STATUS_IGNORE);
            kind == PERSISTENT ? MPI_Start(&request) : MPI_Ialltoall(send, 1, type, recv, 1, type, comm, &request);
            if (round == 0) MPI_Type_free(&type), MPI_Comm_free(&comm);
            MPI_Datatype other = strided(3, depth);
            if (self + 1 < ranks) MPI_Send(NULL, 0, MPI_BYTE, self + 1, 0, WORLD);
            checked_alltoall(8, depth, WORLD);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
            MPI_Type_free(&other);
            for (int i = 0; i < 2 * COUNT * ranks; i++) {
                int from = i / (2 * COUNT), sent = 32 * (self * 2 * COUNT + i % (2 * COUNT)) + 2 * from + round;
                CHECK(recv[i] == (i % 2 ? -1 : sent), "kind %d, depth %d: int %d is %d", kind, depth, i, recv[i]);
            }
        }
        if (kind == PERSISTENT) MPI_Request_free(&request);
    }
}

CASE(after_every_constructor) {
    int ranks = size_of(WORLD), self = rank_in(WORLD), one = 1, none[MAX_RANKS] = {0};
    MPI_Comm comms[12], half, inter;
    MPI_Group group;
    MPI_Comm_group(WORLD, &group);
    MPI_Comm_dup(WORLD, &comms[0]);
    MPI_Comm_dup_with_info(WORLD, MPI_INFO_NULL, &comms[1]);
    MPI_Comm_create(WORLD, group, &comms[2]);
    MPI_Comm_create_group(WORLD, group, 0, &comms[3]);
    MPI_Comm_split(WORLD, 0, -self, &comms[4]);
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &comms[5]);
    MPI_Cart_create(WORLD, 1, &ranks, &one, 0, &comms[6]);
    MPI_Cart_sub(comms[6], &one, &comms[7]);
    MPI_Graph_create(WORLD, ranks, none, none, 0, &comms[8]);
    MPI_Dist_graph_create(WORLD, 1, &self, &one, &self, &one, MPI_INFO_NULL, 0, &comms[9]);
    MPI_Dist_graph_create_adjacent(WORLD, 1, &self, &one, 1, &self, &one, MPI_INFO_NULL, 0, &comms[10]);
    MPI_Comm_split(WORLD, self % 2, 0, &half);
    MPI_Intercomm_create(half, 0, WORLD, 1 - self % 2, 0, &inter);
    MPI_Intercomm_merge(inter, self % 2, &comms[11]);
    for (size_t i = 0; i < LENGTH(comms); i++) {
        MPI_Request request;
        struct exchange exchange = exchange_new(NONBLOCKING, comms[i], 100, i);
        exchange_start(&exchange, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        exchange_end(&exchange, &request);
        MPI_Comm_free(&comms[i]);
    }
    MPI_Comm_free(&inter);
    MPI_Comm_free(&half);
    MPI_Group_free(&group);
}

/* As a job's last case. */
CASE(left_at_the_end) {
    static MPI_Request request;
    static struct exchange exchange;
    exchange = exchange_new(PERSISTENT, duplicate_world(), 8, 1);
    exchange_start(&exchange, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

/* Calls that look alike: several at a time, and on communicators of either order that get one handle in turn. */
CASE(repeats) {
    enum { OPEN = 3 };
    for (int round = 0; round < 6; round++) {
        MPI_Comm comm;
        MPI_Request requests[OPEN];
        struct exchange exchanges[OPEN];
        MPI_Comm_split(WORLD, 0, round % 2 ? rank_in(WORLD) : -rank_in(WORLD), &comm);
        for (int i = 0; i < OPEN; i++) exchanges[i] = exchange_new(NONBLOCKING, comm, typical_block(round / 2), i);
        for (int call = 0; call < 10; call++) {
            for (int i = 0; i < OPEN; i++) exchange_start(&exchanges[i], &requests[i]);
            MPI_Waitall(OPEN, requests, MPI_STATUSES_IGNORE);
            for (int i = 0; i < OPEN; i++) exchange_check(&exchanges[i]);
        }
        for (int i = 0; i < OPEN; i++) exchange_end(&exchanges[i], &requests[i]);
        MPI_Comm_free(&comm);
    }
}
