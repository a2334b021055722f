/* Replaces the allocator, and counts the requests that come from Sidestep's code. The host MPI's do not count. */
#include "support.h"

#include <errno.h>
#include <link.h>
#include <string.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t),
    *__libc_memalign(size_t, size_t);

static uintptr_t code_start, code_end;
static _Thread_local size_t allocations;

#define COUNT() (allocations += (uintptr_t)__builtin_return_address(0) - code_start < code_end - code_start)

void *malloc(size_t len) { return COUNT(), __libc_malloc(len); }
void *calloc(size_t count, size_t len) { return COUNT(), __libc_calloc(count, len); }
void *realloc(void *old, size_t len) { return COUNT(), __libc_realloc(old, len); }

int posix_memalign(void **start, size_t alignment, size_t len) {
    COUNT();
    *start = __libc_memalign(alignment, len);
    return *start ? 0 : ENOMEM;
}

static int find_code(struct dl_phdr_info *object, size_t size, void *unused) {
    (void)size, (void)unused;
    for (int i = 0; strstr(object->dlpi_name, "libsidestep_mpi") && i < object->dlpi_phnum; i++) {
        if (object->dlpi_phdr[i].p_type != PT_LOAD || !(object->dlpi_phdr[i].p_flags & PF_X)) continue;
        code_start = object->dlpi_addr + object->dlpi_phdr[i].p_vaddr;
        code_end = code_start + object->dlpi_phdr[i].p_memsz;
    }
    return 0;
}

/* A call whose peers are late may allocate, to check that they live. On a busy machine some are. */
static size_t prompt_calls, prompt_allocations;

#define OBSERVE(call)                                           \
    do {                                                        \
        ledger_add_uniform(comm, block);                        \
        size_t before = allocations;                            \
        double start = MPI_Wtime();                             \
        call;                                                   \
        if (MPI_Wtime() - start > 0.02) break;                  \
        prompt_calls++;                                         \
        prompt_allocations += allocations - before;             \
    } while (0)

/* One call of each form, and one in place. */
static void call_each_form(unsigned char *send, unsigned char *recv, int block, MPI_Datatype whole_block) {
    MPI_Comm comm = MPI_COMM_WORLD;
    int counts[MAX_RANKS], ones[MAX_RANKS], displacements[MAX_RANKS];
    MPI_Datatype types[MAX_RANKS];
    for (int peer = 0; peer < MAX_RANKS; peer++)
        counts[peer] = block, ones[peer] = 1, displacements[peer] = peer * block, types[peer] = whole_block;
    OBSERVE(MPI_Alltoall(send, block, MPI_BYTE, recv, block, MPI_BYTE, comm));
    OBSERVE(MPI_Alltoall(MPI_IN_PLACE, 0, MPI_BYTE, recv, block, MPI_BYTE, comm));
    OBSERVE(MPI_Alltoallv(recv, counts, displacements, MPI_BYTE, send, counts, displacements, MPI_BYTE, comm));
    OBSERVE(MPI_Alltoallw(send, ones, displacements, types, recv, ones, displacements, types, comm));
}

static void check_warm_calls(int block, enum memory memory) {
    doing("%d bytes, memory %d", block, memory);
    size_t len = (size_t)block * size_of(MPI_COMM_WORLD);
    BUFFERS(send, recv, len, memory);
    MPI_Datatype whole_block;
    MPI_Type_vector(2, block / 2, block / 2, MPI_BYTE, &whole_block);
    MPI_Type_commit(&whole_block);

    for (int round = 0; round < 10; round++) call_each_form(send, recv, block, whole_block);
    CHECK(allocations > 0, "not even set-up was seen to allocate, so the count is blind");
    prompt_calls = prompt_allocations = 0;
    for (int enough = 0; !enough;) {
        call_each_form(send, recv, block, whole_block);
        enough = prompt_calls >= 100;
        MPI_Allreduce(MPI_IN_PLACE, &enough, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD);
    }
    CHECK(prompt_allocations == 0, "%zu allocations in %zu warm calls", prompt_allocations, prompt_calls);

    MPI_Type_free(&whole_block);
}

/* Freeing any type empties each thread's cache of handles. The others must not be flattened again. */
static void check_flattened_once(void) {
    enum { DEPTH = 14 };
    MPI_Datatype nested, inner, other;
    MPI_Type_dup(MPI_INT, &nested);
    for (int level = 0; level < DEPTH; level++) {
        inner = nested;
        MPI_Type_contiguous(1, inner, &nested);
        MPI_Type_free(&inner);
    }
    MPI_Type_commit(&nested);
    int send[MAX_RANKS] = {0}, recv[MAX_RANKS];
    size_t costs[2], before;
    for (int round = 0; round < 2; round++) {
        MPI_Type_dup(MPI_INT, &other);
        ledger_add_uniform(MPI_COMM_SELF, sizeof(int));
        MPI_Alltoall(send, 1, other, recv, 1, other, MPI_COMM_SELF);
        MPI_Type_free(&other);
        ledger_add_uniform(MPI_COMM_SELF, sizeof(int));
        before = allocations;
        MPI_Alltoall(send, 1, nested, recv, 1, nested, MPI_COMM_SELF);
        costs[round] = allocations - before;
    }
    CHECK(costs[0] >= DEPTH && costs[1] == 0, "%zu allocations to flatten, and %zu later", costs[0], costs[1]);
    MPI_Type_free(&nested);
}

int main(int argc, char **argv) {
    dl_iterate_phdr(find_code, NULL);
    MPI_Init(&argc, &argv);
    for (int block = 8; block <= 2 << 20; block *= 64) {
        check_warm_calls(block, HEAP);
        check_warm_calls(block, ALLOC_MEM);
    }
    check_flattened_once();
    ledger_write();
    MPI_Finalize();
    return 0;
}
