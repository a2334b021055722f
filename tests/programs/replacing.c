/* usage: replacing [WAYS]
 * Alltoalls on ordinary buffers that recur, whose pages are replaced between calls in every way. Where the kernel lets
 * registrations be cached, warm calls must ask the RDMA driver for nothing. */
#include "support.h"

#include <malloc.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { GUARD_INSTALL = 102, GUARD_REMOVE, RW = PROT_READ | PROT_WRITE, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };

/* Half of what is worth registering for one call, so the fourth call caches it. */
#define BLOCK (256 * KIB)
/* Both buffers of two ranks. */
#define LEN (4 * BLOCK)

/* Another thread deregisters idle buffers, at any time. */
static _Thread_local int commands;
static uint64_t salt;

/* libibverbs registers through this. */
int ioctl(int fd, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    commands += request == RDMA_VERBS_IOCTL;
    return syscall(SYS_ioctl, fd, request, argument);
}

/* Returns how many commands the driver got. */
static int exchange(char *buffers, int calls) {
    int before = commands;
    while (calls--) {
        fill_blocks(buffers, BLOCK, ++salt, MPI_COMM_WORLD);
        alltoall_bytes(buffers, buffers + LEN / 2, BLOCK, MPI_COMM_WORLD);
        check_blocks(buffers + LEN / 2, BLOCK, salt, MPI_COMM_WORLD);
    }
    return commands - before;
}

static void warm(char *buffers) {
    bool has_guard_pages = !madvise(NULL, 0, GUARD_INSTALL);
    CHECK(exchange(buffers, 4) || has_guard_pages, "the buffers were not registered");
    CHECK(!exchange(buffers, 2), "warm calls registered");
}

static size_t pinned(void) {
    FILE *status = fopen("/proc/self/status", "r");
    size_t kibibytes = 0;
    for (char line[256]; fgets(line, sizeof line, status);) sscanf(line, "VmPin: %zu", &kibibytes);
    fclose(status);
    return kibibytes * KIB;
}

static char *map(char *at, int flags) {
    char *start = mmap(at, LEN, RW, flags | (at ? MAP_FIXED : 0), -1, 0);
    CHECK(start != MAP_FAILED, "mmap: %m");
    return start;
}

static void move(char *from, char *to, int flags) {
    CHECK(mremap(from, LEN, LEN, MREMAP_MAYMOVE | MREMAP_FIXED | flags, to) == to, "mremap: %m");
}

static void advise(char *at, int advice) { CHECK(!madvise(at, LEN, advice), "madvise: %m"); }

static void by_munmap(char *at) {
    CHECK(!syscall(SYS_munmap, at, LEN), "munmap: %m");
    map(at, PRIVATE);
}

static void by_mapping_over(char *at) { map(at, PRIVATE); }

static void by_moving_over(char *at) { move(map(NULL, PRIVATE), at, 0); }

static void by_moving_away(char *at) { move(at, map(NULL, PRIVATE), MREMAP_DONTUNMAP); }

static void by_attaching(char *at) {
    int segment = shmget(IPC_PRIVATE, LEN, 0600);
    CHECK(shmat(segment, at, SHM_REMAP) == at && !shmctl(segment, IPC_RMID, NULL), "shmat: %m");
}

static void by_discarding(char *at) { advise(at, MADV_DONTNEED); }

static void by_freeing(char *at) {
    advise(at, MADV_FREE);
    advise(at, MADV_PAGEOUT);
}

static void by_removing(char *at) {
    exchange(map(at, MAP_SHARED | MAP_ANONYMOUS), 4);
    advise(at, MADV_REMOVE);
}

static void by_guarding(char *at) {
    if (!madvise(at, LEN, GUARD_INSTALL)) advise(at, GUARD_REMOVE);
}

/* The parent writes while the child has the pages, which must be as they were at the fork. */
static void by_forking(char *at) {
    static char copy[LEN];
    int done[2], status;
    memcpy(copy, at, LEN);
    CHECK(!pipe(done), "pipe: %m");
    pid_t child = fork();
    if (!child) _exit(read(done[0], &status, 1) != 1 || memcmp(copy, at, LEN));
    CHECK(!exchange(at, 1), "a fork emptied the cache");
    CHECK(write(done[1], "", 1) == 1 && waitpid(child, &status, 0) == child && !status, "the child's status is %d", status);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    CHECK(size_of(MPI_COMM_WORLD) == 2, "needs two ranks");
    checked_alltoall(BLOCK, ++salt, MPI_COMM_WORLD);

    doing("freeing what malloc mapped");
    mallopt(M_MMAP_THRESHOLD, BLOCK);
    size_t before = pinned();
    char *allocated = malloc(64 * LEN);
    warm(allocated);
    free(allocated);
    while (pinned() > before) usleep(1000);

    doing("moving the break");
    /* Room for what malloc needs meanwhile, so that the break stays ours. */
    mallopt(M_MMAP_THRESHOLD, 4 * LEN);
    mallopt(M_TRIM_THRESHOLD, -1);
    void *volatile room = malloc(3 * LEN);
    free(room);
    char *top = sbrk(LEN);
    warm(top);
    CHECK(sbrk(-LEN) == top + LEN && sbrk(LEN) == top, "malloc has moved the break");
    exchange(top, 1);

    void (*ways[])(char *) = {by_forking,   by_munmap,     by_mapping_over, by_moving_over, by_moving_away,
                              by_attaching, by_discarding, by_freeing,      by_removing,    by_guarding};
    for (size_t way = 0; way < (argc > 1 ? strtoul(argv[1], NULL, 10) : LENGTH(ways)); way++) {
        doing("way %zu", way);
        /* Far from other mappings, so that no thread takes the hole. */
        char *buffers = map((char *)0x3000000000 + 2 * way * LEN, PRIVATE);
        warm(buffers);
        ways[way](buffers);
        exchange(buffers, 1);
    }

    ledger_write();
    MPI_Finalize();
    return 0;
}
