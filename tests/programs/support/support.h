/* What every test program needs: checks, seeded data, guarded buffers, and the ledger. */
#pragma once

#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define CHECK(condition, ...) ((condition) ? (void)0 : fail(__FILE__, __LINE__, __VA_ARGS__))

enum { MAX_RANKS = 16, GUARD_BYTES = 256, GUARD = 0xa5 };

/* Says what this thread is doing, for the message of a failed check. */
void doing(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void fail(const char *file, int line, const char *format, ...) __attribute__((format(printf, 3, 4)));

int rank_in(MPI_Comm comm);
int size_of(MPI_Comm comm);
MPI_Comm duplicate_world(void);

/* Seeded numbers: a state is any 64-bit value. */
uint64_t scramble(uint64_t a, uint64_t b);
size_t below(uint64_t *state, size_t bound);
bool one_in(uint64_t *state, size_t odds);
void shuffle(uint64_t *state, int *order, int count);

/* The bytes that `from` sends to `to` in the call named by `salt`. No MPI has a part in them. */
void fill_payload(void *bytes, size_t len, uint64_t salt, int from, int to);
void check_payload(const void *bytes, size_t len, uint64_t salt, int from, int to);
/* The same for a whole alltoall buffer of equal blocks. */
void fill_blocks(void *send, size_t block, uint64_t salt, MPI_Comm comm);
void check_blocks(const void *recv, size_t block, uint64_t salt, MPI_Comm comm);
void check_untouched(const void *bytes, size_t len);

enum memory { HEAP, ALLOC_MEM };

/* Filled with GUARD, and with GUARD_BYTES more on each side, which freeing checks. */
unsigned char *guarded_alloc(size_t len, enum memory memory);
void guarded_free(unsigned char *bytes, size_t len, enum memory memory);

struct guarded_pair {
    unsigned char *send, *recv;
    size_t len;
    enum memory memory;
};
void guarded_pair_free(struct guarded_pair *pair);

/* Declares two guarded buffers, which are checked and freed at the end of the block. */
#define BUFFERS(send, recv, len, memory)                                                  \
    unsigned char *send = guarded_alloc(len, memory), *recv = guarded_alloc(len, memory); \
    __attribute__((cleanup(guarded_pair_free))) struct guarded_pair pair_ = {send, recv, len, memory}

/* The ledger is the program's own count of calls and bytes, which the harness holds against Sidestep's report.
 * A plain alltoall must be entered as uniform, since its bytes may be relayed. */
void ledger_add(MPI_Comm comm, const size_t *bytes_to_peer);
void ledger_add_uniform(MPI_Comm comm, size_t bytes_to_each);
void ledger_add_passed(void);
void ledger_write(void);

/* MPI_Alltoall of bytes, entered in the ledger. */
void alltoall_bytes(const void *send, void *recv, size_t block, MPI_Comm comm);
/* The same from fresh buffers, checked. */
void checked_alltoall(size_t block, uint64_t salt, MPI_Comm comm);

/* How far the peak of resident memory has risen since the last reset. */
void reset_peak_memory(void);
size_t peak_memory_growth(void);

struct usage {
    size_t descriptors, mappings, heap, resident;
    size_t shared; /* bytes held by the files behind Sidestep's shared memory, this rank's and its peers' */
};
struct usage current_usage(void);
/* 0 if there is no such file. */
int lines_with(const char *path, const char *text);

enum { MAX_DESCRIPTORS = 256 };

/* Whether it is the file or the socket of Sidestep's shared memory. */
bool is_sidesteps_descriptor(int fd);
/* Those are no standard stream and close on exec, and Sidestep's threads take no signal. `ledger_write` checks it. */
void check_guest_manners(void);
/* Gives a system call this seccomp verdict, in this thread and those that it starts. */
void filter_system_call(unsigned number, unsigned verdict);
