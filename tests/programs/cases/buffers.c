/* Where the buffers come from. */
#include "call.h"
#include "cases.h"

#include <sys/mman.h>
#include <unistd.h>

static unsigned char *map(void *address, size_t len, int flags) {
    void *start = mmap(address, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    CHECK(start != MAP_FAILED, "cannot map %zu bytes", len);
    return start;
}

/* A registration cached by address would reach the old pages. */
CASE(remapped_at_the_same_address) {
    FOR_EACH_BLOCK(block) {
        size_t len = block * size_of(WORLD);
        unsigned char *send = map(NULL, len, 0), *recv = map(NULL, len, 0);
        for (int round = 0; round < 3; round++) {
            fill_blocks(send, block, round, WORLD);
            alltoall_bytes(send, recv, block, WORLD);
            check_blocks(recv, block, round, WORLD);
            CHECK(munmap(send, len) == 0 && map(send, len, MAP_FIXED_NOREPLACE) == send, "cannot map again");
            CHECK(munmap(recv, len) == 0 && map(recv, len, MAP_FIXED_NOREPLACE) == recv, "cannot map again");
        }
        munmap(send, len);
        munmap(recv, len);
    }
}

/* Both buffers end where an inaccessible page begins, so a copy that rounds its length up faults. */
CASE(read_only_send_buffer) {
    FOR_EACH_BLOCK(typical) {
        size_t page = (size_t)sysconf(_SC_PAGESIZE), block = typical - 1, len = block * size_of(WORLD);
        size_t room = (len + page - 1) / page * page;
        unsigned char *send = map(NULL, room + page, 0), *recv = map(NULL, room + page, 0);
        fill_blocks(send + room - len, block, block, WORLD);
        CHECK(!mprotect(send, room, PROT_READ) && !mprotect(send + room, page, PROT_NONE) &&
                  !mprotect(recv + room, page, PROT_NONE),
              "mprotect failed");
        alltoall_bytes(send + room - len, recv + room - len, block, WORLD);
        check_blocks(recv + room - len, block, block, WORLD);
        munmap(send, room + page);
        munmap(recv, room + page);
    }
}

static void exchange_between(enum memory send, enum memory recv, size_t block) {
    static uint64_t salt;
    doing("%zu bytes from %s to %s", block, send ? "MPI_Alloc_mem" : "malloc", recv ? "MPI_Alloc_mem" : "malloc");
    struct call call = call_of_bytes(WORLD, block, ++salt);
    call.send.memory = send;
    call.recv.memory = recv;
    call_check(&call);
}

CASE(alloc_mem_on_any_side) {
    enum memory odd = rank_in(WORLD) % 2 ? ALLOC_MEM : HEAP, even = odd == HEAP ? ALLOC_MEM : HEAP;
    FOR_EACH_BLOCK(block) {
        exchange_between(ALLOC_MEM, ALLOC_MEM, block);
        exchange_between(ALLOC_MEM, HEAP, block);
        exchange_between(HEAP, ALLOC_MEM, block);
        exchange_between(HEAP, HEAP, block);
        exchange_between(odd, odd, block);
        exchange_between(odd, even, block);

        struct call call = call_of_bytes(WORLD, block, block);
        call.in_place = true;
        call.recv.memory = odd;
        call_check(&call);
    }
}

CASE(one_call_in_alloc_mem) { exchange_between(ALLOC_MEM, ALLOC_MEM, options.max_block); }

/* The same memory is a window and an alltoall buffer, in turns. */
CASE(alloc_mem_as_window) {
    FOR_EACH_BLOCK(block) {
        int self = rank_in(WORLD), ranks = size_of(WORLD);
        size_t len = block * ranks;
        BUFFERS(send, recv, len, ALLOC_MEM);
        MPI_Win window;
        MPI_Win_create(recv, (MPI_Aint)len, 1, MPI_INFO_NULL, WORLD, &window);

        fill_blocks(send, block, 1, WORLD);
        MPI_Win_fence(0, window);
        for (int peer = 0; peer < ranks; peer++)
            MPI_Put(send + peer * block, (int)block, MPI_BYTE, peer, (MPI_Aint)(self * block), (int)block, MPI_BYTE,
                    window);
        MPI_Win_fence(0, window);
        check_blocks(recv, block, 1, WORLD);

        fill_blocks(send, block, 2, WORLD);
        alltoall_bytes(send, recv, block, WORLD);
        memset(send, 0, len);
        int next = (self + 1) % ranks;
        MPI_Win_fence(0, window);
        MPI_Get(send, (int)block, MPI_BYTE, next, 0, (int)block, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        check_payload(send, block, 2, 0, next);

        MPI_Win_free(&window);
    }
}

/* Rank 0 sends rank 1 one block of `len` bytes. Where the MPI has large counts, rank 1 uses one. */
static void send_huge_block(unsigned char *buffer, size_t len) {
    doing("one block of %zu bytes", len);
    int self = rank_in(WORLD), none[2] = {0}, counts[2] = {self == 1, self == 0};
    MPI_Datatype mebibyte, whole;
    MPI_Type_contiguous((int)MIB, MPI_BYTE, &mebibyte);
    MPI_Type_create_struct(2, (int[]){(int)(len / MIB), (int)(len % MIB)}, (MPI_Aint[]){0, (MPI_Aint)(len / MIB * MIB)},
                           (MPI_Datatype[]){mebibyte, MPI_BYTE}, &whole);
    MPI_Type_commit(&whole);
    char unused;

    ledger_add(WORLD, (size_t[]){0, self == 0 ? len : 0});
    if (self == 0) {
        fill_payload(buffer, len, len, 0, 1);
        MPI_Alltoallv(buffer, counts, none, whole, &unused, none, none, MPI_BYTE, WORLD);
    } else {
        memset(buffer + len, GUARD, GUARD_BYTES);
#if MPI_VERSION >= 4
        MPI_Alltoallv_c(&unused, (MPI_Count[]){0, 0}, (MPI_Aint[]){0, 0}, MPI_BYTE, buffer,
                        (MPI_Count[]){(MPI_Count)len, 0}, (MPI_Aint[]){0, 0}, MPI_BYTE, WORLD);
#else
        MPI_Alltoallv(&unused, none, none, MPI_BYTE, buffer, counts, none, whole, WORLD);
#endif
        check_payload(buffer, len, len, 0, 1);
        check_untouched(buffer + len, GUARD_BYTES);
    }
    MPI_Type_free(&mebibyte);
    MPI_Type_free(&whole);
}

CASE(huge_blocks) {
    CHECK(size_of(WORLD) == 2, "this case is for 2 ranks");
    size_t room = 4097 * MIB;
    unsigned char *buffer = map(NULL, room, 0);
    madvise(buffer, room, MADV_HUGEPAGE);
    send_huge_block(buffer, 2048 * MIB + 100);
    send_huge_block(buffer, 4096 * MIB + 100);
    munmap(buffer, room);
}
