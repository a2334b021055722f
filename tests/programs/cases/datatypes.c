/* Datatypes that the random mix does not make. */
#include "cases.h"

#include <stdlib.h>

/* The receive type is one column, resized so that elements interleave: the call transposes a matrix. */
CASE(interleaved_columns) {
    FOR_EACH_BLOCK(block) {
        int self = rank_in(WORLD), ranks = size_of(WORLD), columns = 3, width = columns * ranks;
        int rows = (int)(block / sizeof(int) / columns), per_peer = rows * columns;
        size_t len = sizeof(int) * rows * width;
        int *send = (int *)guarded_alloc(len, HEAP), *recv = (int *)guarded_alloc(len, HEAP);
        for (int i = 0; i < rows * width; i++) send[i] = i * MAX_RANKS + self;

        MPI_Datatype column, narrow;
        MPI_Type_vector(rows, 1, width, MPI_INT, &column);
        MPI_Type_create_resized(column, 0, sizeof(int), &narrow);
        MPI_Type_free(&column);
        MPI_Type_commit(&narrow);
        ledger_add_uniform(WORLD, per_peer * sizeof(int));
        MPI_Alltoall(send, per_peer, MPI_INT, recv, columns, narrow, WORLD);
        MPI_Type_free(&narrow);

        for (int row = 0; row < rows; row++) {
            for (int at = 0; at < width; at++) {
                int expected = (self * per_peer + at % columns * rows + row) * MAX_RANKS + at / columns;
                CHECK(recv[row * width + at] == expected, "wrong value in row %d, column %d", row, at);
            }
        }
        guarded_free((unsigned char *)send, len, HEAP);
        guarded_free((unsigned char *)recv, len, HEAP);
    }
}

/* Predefined, and still not contiguous: padding lies inside one and after the other. */
CASE(predefined_pairs) {
    int self = rank_in(WORLD), count = 3;
#define EXCHANGE_PAIRS(first, datatype)                                                           \
    do {                                                                                          \
        struct {                                                                                  \
            first value;                                                                          \
            int index;                                                                            \
        } send[3 * MAX_RANKS], recv[3 * MAX_RANKS], expected[3 * MAX_RANKS];                      \
        memset(send, 0, sizeof send);                                                             \
        memset(recv, GUARD, sizeof recv);                                                         \
        memset(expected, GUARD, sizeof expected);                                                 \
        for (int i = 0; i < count * size_of(WORLD); i++) {                                        \
            send[i].value = (first)self, send[i].index = i;                                       \
            expected[i].value = (first)(i / count), expected[i].index = self * count + i % count; \
        }                                                                                         \
        ledger_add_uniform(WORLD, count * (sizeof(first) + sizeof(int)));                         \
        MPI_Alltoall(send, count, datatype, recv, count, datatype, WORLD);                        \
        CHECK(!memcmp(recv, expected, sizeof recv), "wrong data or padding in " #datatype);       \
    } while (0)
    EXCHANGE_PAIRS(short, MPI_SHORT_INT);
    EXCHANGE_PAIRS(double, MPI_DOUBLE_INT);
#undef EXCHANGE_PAIRS
}

static MPI_Datatype bytes_at(const void *start, size_t len) {
    MPI_Aint address;
    MPI_Datatype type;
    MPI_Get_address(start, &address);
    MPI_Type_create_hindexed(1, (int[]){(int)len}, &address, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    return type;
}

/* Every block is an allocation of its own, found by absolute address from MPI_BOTTOM. */
CASE(absolute_addresses) {
    FOR_EACH_BLOCK(block) {
        int self = rank_in(WORLD), ranks = size_of(WORLD), ones[MAX_RANKS], zeros[MAX_RANKS] = {0};
        unsigned char *send[MAX_RANKS], *recv[MAX_RANKS];
        MPI_Datatype send_types[MAX_RANKS], recv_types[MAX_RANKS];
        for (int peer = 0; peer < ranks; peer++) {
            ones[peer] = 1;
            send[peer] = guarded_alloc(block, HEAP);
            recv[peer] = guarded_alloc(block, peer % 2 ? ALLOC_MEM : HEAP);
            send_types[peer] = bytes_at(send[peer], block);
            recv_types[peer] = bytes_at(recv[peer], block);
            fill_payload(send[peer], block, block, self, peer);
        }
        ledger_add_uniform(WORLD, block);
        MPI_Alltoallw(MPI_BOTTOM, ones, zeros, send_types, MPI_BOTTOM, ones, zeros, recv_types, WORLD);
        for (int peer = 0; peer < ranks; peer++) {
            check_payload(recv[peer], block, block, peer, self);
            MPI_Type_free(&send_types[peer]);
            MPI_Type_free(&recv_types[peer]);
            guarded_free(send[peer], block, HEAP);
            guarded_free(recv[peer], block, peer % 2 ? ALLOC_MEM : HEAP);
        }
    }
}

/* A positive count of a type of no bytes matches a count of zero. */
CASE(empty_type) {
    MPI_Datatype empty;
    MPI_Type_contiguous(0, MPI_INT, &empty);
    MPI_Type_commit(&empty);
    BUFFERS(send, recv, 0, HEAP);
    ledger_add_uniform(WORLD, 0);
    MPI_Alltoall(send, 5, empty, recv, 0, MPI_INT, WORLD);
    ledger_add_uniform(WORLD, 0);
    MPI_Alltoall(send, 0, MPI_INT, recv, 5, empty, WORLD);
    MPI_Type_free(&empty);
}

/* Send blocks may overlap: here every peer gets the same bytes. */
CASE(one_block_for_all) {
    FOR_EACH_BLOCK(block) {
        int ranks = size_of(WORLD), counts[MAX_RANKS], zeros[MAX_RANKS] = {0}, displacements[MAX_RANKS];
        unsigned char *send = guarded_alloc(block, ALLOC_MEM), *recv = guarded_alloc(block * ranks, HEAP);
        for (int peer = 0; peer < ranks; peer++) counts[peer] = (int)block, displacements[peer] = peer * (int)block;
        fill_payload(send, block, block, rank_in(WORLD), 0);
        ledger_add_uniform(WORLD, block);
        MPI_Alltoallv(send, counts, zeros, MPI_BYTE, recv, counts, displacements, MPI_BYTE, WORLD);
        for (int peer = 0; peer < ranks; peer++) check_payload(recv + peer * block, block, block, peer, 0);
        guarded_free(send, block, ALLOC_MEM);
        guarded_free(recv, block * ranks, HEAP);
    }
}

/* A peer's share of `axis` in an array whose other two axes have one share each. */
static MPI_Datatype share_of(const int share[3], int axis, int peer, int ranks) {
    int whole[3] = {share[0], share[1], share[2]}, first[3] = {0};
    MPI_Datatype type;
    whole[axis] *= ranks, first[axis] = peer * share[axis];
    MPI_Type_create_subarray(3, whole, share, first, MPI_ORDER_C, MPI_INT, &type);
    MPI_Type_commit(&type);
    return type;
}

/* An FFT's transpose, strided on both sides. One side in MPI_Alloc_mem's memory is enough for a single copy. */
CASE(transpose_in_alloc_mem) {
    enum { PLANES = 23, ROWS = 13, ROW = 271 };
    const enum memory memories[][2] = {{ALLOC_MEM, ALLOC_MEM}, {ALLOC_MEM, HEAP}, {HEAP, ALLOC_MEM}};
    int self = rank_in(WORLD), ranks = size_of(WORLD), ones[MAX_RANKS], zeros[MAX_RANKS] = {0};
    int share[3] = {PLANES, ROWS, ROW}, count = PLANES * ROWS * ROW * ranks;
    MPI_Datatype send_types[MAX_RANKS], recv_types[MAX_RANKS];
    for (int peer = 0; peer < ranks; peer++) {
        ones[peer] = 1;
        send_types[peer] = share_of(share, 2, peer, ranks), recv_types[peer] = share_of(share, 1, peer, ranks);
    }
    for (size_t choice = 0; choice < LENGTH(memories); choice++) {
        int *send = (int *)guarded_alloc(sizeof(int) * count, memories[choice][0]);
        int *recv = (int *)guarded_alloc(sizeof(int) * count, memories[choice][1]);
        for (int i = 0; i < count; i++) send[i] = i * MAX_RANKS + self;
        ledger_add_uniform(WORLD, sizeof(int) * PLANES * ROWS * ROW);
        MPI_Alltoallw(send, ones, zeros, send_types, recv, ones, zeros, recv_types, WORLD);
        for (int i = 0; i < count; i++) {
            int plane = i / ROW / ROWS / ranks, peer = i / ROW / ROWS % ranks, row = i / ROW % ROWS;
            int source = ((plane * ROWS + row) * ranks + self) * ROW + i % ROW;
            CHECK(recv[i] == source * MAX_RANKS + peer, "wrong value at %d, with choice %zu", i, choice);
        }
        guarded_free((unsigned char *)send, sizeof(int) * count, memories[choice][0]);
        guarded_free((unsigned char *)recv, sizeof(int) * count, memories[choice][1]);
    }
    for (int peer = 0; peer < ranks; peer++) MPI_Type_free(&send_types[peer]), MPI_Type_free(&recv_types[peer]);
}
