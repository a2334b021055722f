/* Calls that hosts run, although the standard forbids them or few programs make them. */
#include "cases.h"

#include <stdlib.h>

static void alltoallv_bytes(const void *send, void *recv, size_t block, bool is_typed) {
    int counts[MAX_RANKS], places[MAX_RANKS];
    MPI_Datatype types[MAX_RANKS];
    size_t sent[MAX_RANKS];
    for (int peer = 0; peer < MAX_RANKS; peer++)
        sent[peer] = counts[peer] = (int)block, places[peer] = peer * (int)block, types[peer] = MPI_BYTE;
    ledger_add(WORLD, sent);
    int code = is_typed ? MPI_Alltoallw(send, counts, places, types, recv, counts, places, types, WORLD)
                        : MPI_Alltoallv(send, counts, places, MPI_BYTE, recv, counts, places, MPI_BYTE, WORLD);
    CHECK(code == MPI_SUCCESS, "the call returned %d", code);
}

/* Each form with the receive buffer `shift` bytes from the send buffer, on all ranks and then on the even ones. */
static void exchange_shifted(size_t block, ptrdiff_t shift) {
    size_t len = block * size_of(WORLD);
    unsigned char *memory = guarded_alloc(3 * len, HEAP), *send = memory + len;
    for (int call = 0; call < 6; call++) {
        doing("blocks of %zu bytes, shifted by %td, call %d", block, shift, call);
        unsigned char *recv = send + (call >= 3 && rank_in(WORLD) % 2 ? (ptrdiff_t)len : shift);
        if (call % 3 == 0) alltoall_bytes(send, send + len, block, WORLD); /* so that the next is a repeat */
        fill_blocks(send, block, call, WORLD);
        if (call % 3 == 0)
            alltoall_bytes(send, recv, block, WORLD);
        else
            alltoallv_bytes(send, recv, block, call % 3 == 2);
        check_blocks(recv, block, call, WORLD);
    }
    guarded_free(memory, 3 * len, HEAP);
}

/* Rank 0 has the same blocks on both sides, and gets only `sent` bytes in each from the others. */
static void alias_with_room(size_t room, size_t sent) {
    doing("aliased blocks of %zu bytes that get %zu", room, sent);
    int self = rank_in(WORLD), ranks = size_of(WORLD), sends[MAX_RANKS], rooms[MAX_RANKS], places[MAX_RANKS];
    size_t len = room * ranks, lens[MAX_RANKS];
    unsigned char *send = guarded_alloc(len, HEAP), *recv = self ? guarded_alloc(len, HEAP) : send;
    for (int peer = 0; peer < ranks; peer++)
        sends[peer] = (int)(lens[peer] = self ? sent : room), rooms[peer] = (int)room, places[peer] = peer * (int)room;
    fill_blocks(send, room, 1, WORLD);
    ledger_add(WORLD, lens);
    MPI_Alltoallv(send, sends, places, MPI_BYTE, recv, rooms, places, MPI_BYTE, WORLD);
    for (int peer = 0; peer < ranks; peer++) check_payload(recv + peer * room, peer ? sent : room, 1, peer, self);
    if (self) guarded_free(recv, len, HEAP);
    guarded_free(send, len, HEAP);
}

CASE(aliased_buffers) {
    FOR_EACH_BLOCK(block) {
        exchange_shifted(block, 0);
        alias_with_room(typical_block(2), block);
    }
}

/* Sends two ints from the hole of the receive type. MPICH 4.0 would pack some of these types short, by their handles. */
CASE(interleaved_buffers) {
    MPI_Datatype pairs[800], holed;
    MPI_Type_vector(2, 1, 3, MPI_INT, &holed);
    MPI_Type_commit(&holed);
    for (int i = 0; i < (int)LENGTH(pairs); i++) {
        int data[4] = {0, i, -i, 0};
        MPI_Type_contiguous(2, MPI_INT, &pairs[i]);
        MPI_Type_commit(&pairs[i]);
        ledger_add_uniform(MPI_COMM_SELF, 2 * sizeof(int));
        MPI_Alltoall(data + 1, 1, pairs[i], data, 1, holed, MPI_COMM_SELF);
        CHECK(data[0] == i && data[3] == -i, "type %d gave %d and %d", i, data[0], data[3]);
    }
    for (size_t i = 0; i < LENGTH(pairs); i++) MPI_Type_free(&pairs[i]);
    MPI_Type_free(&holed);
}

CASE(overlapping_buffers) {
    FOR_EACH_BLOCK(block) {
        exchange_shifted(block, 8);
        exchange_shifted(block, -(ptrdiff_t)block);
    }
}

/* The same arrays and buffers, with one number or the datatype's meaning changed from call to call. */
CASE(nearly_repeated_alltoallv) {
    int send[4] = {1, 2, 3, 4}, recv[4], count = 1, from = 0, to = 0;
    for (int call = 0; call < 12; call++) {
        static MPI_Datatype type;
        int offset = call / 6;
        if (call % 6 == 0) {
            MPI_Type_create_indexed_block(1, 1, &offset, MPI_INT, &type);
            MPI_Type_commit(&type);
            count = 1, from = to = 0;
        }
        count += call % 6 == 2, from += call % 6 == 3, to += call % 6 == 4;
        if (call % 6 == 5) count = 1, from = to = 0;
        memset(recv, 0, sizeof recv);
        ledger_add(MPI_COMM_SELF, (size_t[]){0});
        MPI_Alltoallv(send, &count, &from, type, recv, &count, &to, MPI_INT, MPI_COMM_SELF);
        for (int i = 0; i < 4; i++) {
            int expected = i >= to && i < to + count ? send[i - to + from + offset] : 0;
            CHECK(recv[i] == expected, "call %d left %d at %d, not %d", call, recv[i], i, expected);
        }
        if (call % 6 == 5) MPI_Type_free(&type);
    }
}

/* Before a communicator's first real call, and after it. */
CASE(empty_call_on_one_rank) {
    MPI_Comm comm = duplicate_world();
    for (int round = 0; round < 2; round++) {
        if (rank_in(comm) == 0) alltoall_bytes(NULL, NULL, 0, comm);
        MPI_Barrier(comm);
        checked_alltoall(8, round, comm);
    }
    MPI_Comm_free(&comm);
}

/* Two ints in the wrong order, then a gap of one. */
static MPI_Datatype swapped_pair(void) {
    MPI_Datatype pair, padded;
    MPI_Type_create_indexed_block(2, 1, (int[]){1, 0}, MPI_INT, &pair);
    MPI_Type_create_resized(pair, 0, 3 * sizeof(int), &padded);
    MPI_Type_free(&pair);
    MPI_Type_commit(&padded);
    return padded;
}

/* Sends two ints to each rank, and checks where `type` puts them. `pitch` and `places` are in ints. */
static void receive_pairs(MPI_Datatype type, int pitch, const int places[2]) {
    int self = rank_in(WORLD), send[2 * MAX_RANKS], recv[3 * MAX_RANKS] = {0}, expected[3 * MAX_RANKS] = {0};
    for (int peer = 0; peer < size_of(WORLD); peer++) {
        for (int i = 0; i < 2; i++) {
            send[2 * peer + i] = 1000 * self + 10 * peer + i + 1;
            expected[pitch * peer + places[i]] = 1000 * peer + 10 * self + i + 1;
        }
    }
    ledger_add_uniform(WORLD, 2 * sizeof(int));
    MPI_Alltoall(send, 2, MPI_INT, recv, 1, type, WORLD);
    CHECK(!memcmp(recv, expected, sizeof recv), "the ints are not where the datatype puts them");
    ledger_add_uniform(WORLD, 2 * sizeof(int));
    MPI_Alltoall(MPI_IN_PLACE, 0, MPI_INT, recv, 1, type, WORLD);
    ledger_add_uniform(WORLD, 2 * sizeof(int));
    MPI_Alltoall(recv, 1, type, send, 2, MPI_INT, WORLD);
    for (int peer = 0; peer < size_of(WORLD); peer++)
        CHECK(send[2 * peer + 1] == 1000 * peer + 10 * self + 2, "the int of rank %d is wrong", peer);
}

static void nest(int levels) {
    MPI_Datatype type = swapped_pair(), outer;
    for (int depth = 0; depth < levels; depth++) {
        MPI_Type_contiguous(1, type, &outer);
        MPI_Type_free(&type);
        type = outer;
    }
    MPI_Type_commit(&type);
    receive_pairs(type, 3, (int[]){1, 0});

    int send[3] = {1, 2, 3}, recv[2];
    MPI_Aint address;
    MPI_Get_address(send, &address);
    MPI_Type_create_hindexed_block(1, 1, &address, type, &outer);
    MPI_Type_commit(&outer);
    ledger_add_uniform(MPI_COMM_SELF, sizeof recv);
    MPI_Alltoall(MPI_BOTTOM, 1, outer, recv, 2, MPI_INT, MPI_COMM_SELF);
    CHECK(recv[0] == 2 && recv[1] == 1, "from MPI_BOTTOM came %d and %d", recv[0], recv[1]);
    MPI_Type_free(&outer);
    MPI_Type_free(&type);
}

CASE(deep_datatype) { nest(13); }

/* Nested more deeply than Sidestep follows. */
CASE(undecodable_datatype) { nest(24); }

static int call_on_communicator(MPI_Comm comm, int key, void *value, void *extra) {
    (void)key, (void)value, (void)extra;
    for (int salt = 0; salt < 3; salt++) checked_alltoall(8, salt, comm);
    return MPI_SUCCESS;
}

static int call_with_datatype(MPI_Datatype type, int key, void *value, void *extra) {
    (void)key, (void)value, (void)extra;
    receive_pairs(type, 3, (int[]){1, 0});
    return MPI_SUCCESS;
}

/* When the program sets its attribute, which decides whether it is deleted before Sidestep's. */
enum order { NO_EARLIER_CALL, BEFORE_THE_CALL, AFTER_THE_CALL, BY_RANK };

static void free_communicator(enum order order, bool has_request) {
    int key, self = rank_in(WORLD);
    MPI_Comm comm;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, call_on_communicator, &key, NULL);
    MPI_Comm_split(WORLD, 0, self, &comm);
    bool is_late = order == AFTER_THE_CALL || (order == BY_RANK && self % 2);
    if (!is_late) MPI_Comm_set_attr(comm, key, NULL);
    if (order != NO_EARLIER_CALL) checked_alltoall(8, 7, comm);
    if (is_late) MPI_Comm_set_attr(comm, key, NULL);
    /* MPICH then runs the callbacks only when the request goes. */
    if (has_request) MPI_Recv_init(NULL, 0, MPI_INT, self, 0, comm, &request);
    MPI_Comm_free(&comm);
    if (has_request) MPI_Request_free(&request);
    MPI_Comm_free_keyval(&key);

    MPI_Comm_split(WORLD, 0, -self, &comm);
    checked_alltoall(8, 8, comm);
    MPI_Comm_free(&comm);
}

static void free_datatype(enum order order, bool has_request) {
    int key, data[3];
    MPI_Datatype type = swapped_pair();
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Type_create_keyval(MPI_TYPE_NULL_COPY_FN, call_with_datatype, &key, NULL);
    if (order != AFTER_THE_CALL) MPI_Type_set_attr(type, key, NULL);
    if (order != NO_EARLIER_CALL) receive_pairs(type, 3, (int[]){1, 0});
    if (order == AFTER_THE_CALL) MPI_Type_set_attr(type, key, NULL);
    if (has_request) MPI_Recv_init(data, 1, type, 0, 0, MPI_COMM_SELF, &request);
    MPI_Type_free(&type);
    if (has_request) MPI_Request_free(&request);
    MPI_Type_free_keyval(&key);

    /* One of them gets the handle. */
    MPI_Datatype others[2];
    for (int i = 0; i < 2; i++) MPI_Type_contiguous(2, MPI_INT, &others[i]), MPI_Type_commit(&others[i]);
    for (int i = 0; i < 2; i++) receive_pairs(others[i], 2, (int[]){0, 1});
    for (int i = 0; i < 2; i++) MPI_Type_free(&others[i]);
}

/* A delete callback calls with the object that is being freed, and the next object reuses the handle. */
CASE(calls_while_freeing) {
    for (enum order order = NO_EARLIER_CALL; order <= BY_RANK; order++) {
        for (int has_request = 0; has_request <= (order != BY_RANK); has_request++) {
            doing("freeing in order %d, request %d", order, has_request);
            free_communicator(order, has_request);
            free_datatype(order, has_request);
        }
    }
}
