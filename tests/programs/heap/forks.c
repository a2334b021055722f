/* A child has a snapshot of the heap, and neither side sees the other's later writes. */
#include "heap.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <pty.h>
#include <sched.h>
#include <spawn.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <ucontext.h>

static void await(pid_t child) {
    int ended;
    CHECK(child > 0 && waitpid(child, &ended, 0) == child && ended == 0, "the child failed");
}

/* The child looks only once the parent has overwritten its own. */
static void check_snapshot(void *block, size_t len) {
    int ends[2];
    fill_payload(block, len, 1, 0, 0);
    CHECK(!pipe(ends), "no pipe");
    pid_t child = fork();
    if (!child) {
        CHECK(read(ends[0], &(char){0}, 1) == 1, "no word from the parent");
        check_filled(block, len, 1);
        fill_payload(block, len, 3, 0, 0);
        void *own = filled(100 * KIB, 4);
        pid_t grandchild = fork();
        if (!grandchild) check_filled(block, len, 3), memset(own, 0, 100 * KIB), _exit(0);
        await(grandchild);
        check_filled(own, 100 * KIB, 4);
        free(block);
        _exit(0);
    }
    fill_payload(block, len, 2, 0, 0);
    CHECK(write(ends[1], "", 1) == 1, "cannot tell the child");
    await(child);
    check_filled(block, len, 2);
    close(ends[0]), close(ends[1]);
}

static atomic_bool is_over;

static void *churn(void *seed) {
    static _Atomic(uint64_t *) slots[8];
    for (uint64_t random = (uintptr_t)seed; !is_over;) {
        size_t words = 4096 + below(&random, (size_t)1 << below(&random, 19));
        uint64_t *block = calloc(words, 8);
        CHECK(!block[0] && !block[words - 1], "calloc gave a used block");
        block[0] = block[words - 1] = words;
        /* It is most often another thread's. */
        if ((block = atomic_exchange(&slots[below(&random, LENGTH(slots))], block)))
            CHECK(block[block[0] - 1] == block[0], "a block was overwritten");
        free(block);
    }
    return NULL;
}

static char *marked;
static void before_fork(void) { if (marked) marked[0] = 'b'; }
static void in_child(void) { if (marked) marked[1] = 'c'; }

/* Earlier than any library starts. */
static void watch_forks(void) { pthread_atfork(before_fork, NULL, in_child); }
__attribute__((used, section(".preinit_array"))) static void (*const at_start)(void) = watch_forks;

static void *with_a_guard_page(void) {
    char *block = valloc(MIB);
    block[0] = 1;
    CHECK(!mprotect(block, getpagesize(), PROT_NONE), "no guard page");
    return block;
}

static bool is_guard(const void *page) { return access(page, F_OK) && errno == EFAULT; }

static void *spin(void *unused) {
    while (!is_over) sched_yield();
    return unused;
}

CASE(fork_beside_a_thread_that_leaves_the_heap_alone) {
    pthread_t thread;
    pthread_create(&thread, NULL, spin, NULL);
    char *guarded = with_a_guard_page(), *sparse = calloc(1, 1000 * MIB);
    for (size_t len = 40 * KIB; len < 4 * MIB; len *= 3) {
        void *block = malloc(len);
        check_snapshot(block, len);
        CHECK(is_shared(block), "the parent's heap is no longer shared");
        free(block);
    }
    is_over = true;
    pthread_join(thread, NULL);

    marked = sparse;
    pid_t child = fork();
    if (!child) _exit(strcmp(marked, "bc") || !is_guard(guarded));
    await(child);
    CHECK(!strcmp(marked, "b") && heap_pages() < 200 * MIB, "a handler saw the wrong heap, or holes were filled");
}

/* Under the mutex, every byte of the block is `version`, which lies outside the heap. */
enum { VERSIONED = 4 << 20 };
static pthread_mutex_t versioning = PTHREAD_MUTEX_INITIALIZER;
static unsigned char *versioned, version;

/* The kernel writes the zeroes, and must not find the pages protected. */
static void next_version(void) {
    int zeroes = open("/dev/zero", O_RDONLY);
    pthread_mutex_lock(&versioning);
    if (++version % 2) memset(versioned, version, VERSIONED);
    else CHECK(read(zeroes, versioned, VERSIONED) == VERSIONED, "a system call could not write");
    pthread_mutex_unlock(&versioning);
    close(zeroes);
}

static bool is_whole(void) {
    return versioned[0] == version % 2 * version && !memcmp(versioned, versioned + 1, VERSIONED - 1);
}

/* Gives the child's status: 0 if it found the block whole or the mutex held. */
static int fork_and_look(pid_t (*make_child)(void)) {
    int ended = -1;
    pid_t child = make_child();
    if (!child) _exit(!pthread_mutex_trylock(&versioning) && !is_whole());
    if (child > 0) waitpid(child, &ended, 0);
    CHECK(waitpid(-1, NULL, WNOHANG) < 0, "another child is left");
    return ended;
}

static void *keep_writing(void *unused) {
    while (!is_over) next_version(), usleep(500);
    return unused;
}

CASE(fork_among_threads) {
    pthread_t threads[3];
    char *guarded = with_a_guard_page();
    versioned = calloc(1, VERSIONED);
    for (size_t i = 0; i < LENGTH(threads); i++) pthread_create(&threads[i], NULL, i ? churn : keep_writing, (void *)i);
    /* The loop ends with the first fork during which a thread has run. */
    for (int child = 0; child < 10 || is_shared(versioned); child++) CHECK(!fork_and_look(fork), "child %d saw a torn block", child);
    check_snapshot(malloc(MIB), MIB);
    is_over = true;
    for (size_t i = 0; i < LENGTH(threads); i++) pthread_join(threads[i], NULL);
    CHECK(is_whole() && is_guard(guarded), "the parent's heap has changed");
}

/* glibc's fork takes this lock after the last handler, and so after the copy. */
void _IO_list_lock(void), _IO_list_unlock(void);
static atomic_int late_writes;
static atomic_bool has_the_lock;

static bool main_thread_waits_for_glibc(void) {
    char text[256] = "";
    void *futex = NULL;
    Dl_info owner;
    int file = open("/proc/self/syscall", O_RDONLY);
    CHECK(read(file, text, sizeof text - 1) > 0 && !close(file), "no system call");
    return sscanf(text, "%*d %p", &futex) == 1 && dladdr(futex, &owner) && strstr(owner.dli_fname, "/libc.so");
}

static void *write_after_the_copy(void *unused) {
    _IO_list_lock();
    has_the_lock = true;
    while (!main_thread_waits_for_glibc()) usleep(100);
    next_version();
    _IO_list_unlock();
    return unused;
}

static void start_a_late_writer(void) {
    pthread_t writer;
    if (late_writes-- <= 0) return;
    pthread_create(&writer, NULL, write_after_the_copy, NULL);
    pthread_detach(writer);
    while (!atomic_exchange(&has_the_lock, false)) sched_yield();
}

static int fork_with_late_writes(pid_t (*make_child)(void), int count) {
    if (!versioned) versioned = calloc(1, VERSIONED), pthread_atfork(start_a_late_writer, NULL, NULL);
    late_writes = count;
    return fork_and_look(make_child);
}

static pid_t fork_inside_glibc(void) { return forkpty(&(int){0}, NULL, NULL, NULL); }

CASE(write_just_before_the_fork) { CHECK(!fork_with_late_writes(fork, 2), "the child saw a torn block"); }
CASE(write_just_before_forkpty) { CHECK(!fork_with_late_writes(fork_inside_glibc, 1), "the child saw a torn block"); }

CASE(spawning_copies_nothing) {
    void *block = filled(32 * MIB, 1);
    pid_t child;
    reset_peak_memory();
    CHECK(!system("true") && !pclose(popen("true", "r")), "the shell failed");
    CHECK(!posix_spawnp(&child, "true", NULL, NULL, (char *[]){"true", NULL}, environ), "no child");
    await(child);
    CHECK(peak_memory_growth() < 8 * MIB, "%zu bytes were copied", peak_memory_growth());
    free(block);
}

enum { BIG = 48 << 20, STRIDE = 4096 / 8 };
static atomic_ulong laps;

static void *count_in_every_page(void *block) {
    for (volatile uint64_t *words = block; !is_over; laps++)
        for (size_t i = 0; i < BIG / 8; i += STRIDE) words[i]++;
    return NULL;
}

/* There is no room for a copy, so the heap turns private while a thread writes all over it. */
CASE(fork_above_half_of_the_limit) {
    checked_alltoall(100 * KIB, 1, WORLD);
    uint64_t *counted = memset(malloc(BIG), 0, BIG);
    void *block = malloc(MIB);
    pthread_t counter;
    pthread_create(&counter, NULL, count_in_every_page, counted);
    while (!laps) continue;
    if (!getenv("TEST_CGROUP")) limit_address_space(BIG / 2);
    reset_peak_memory();
    check_snapshot(block, MIB);
    is_over = true;
    pthread_join(counter, NULL);
    for (size_t i = 0; i < BIG / 8; i += STRIDE) CHECK(counted[i] == laps, "a write to word %zu was lost", i);
    CHECK(peak_memory_growth() < BIG / 4 && heap_pages() < BIG / 4, "the heap is held twice");
    CHECK(!is_shared(counted), "the heap is still shared");
    exchange(counted, block, 100 * KIB);
    free(counted);
}

/* A device would go on using the old pages, so the heap cannot turn private. */
static void *map_a_gpu(void) {
    mkdir("dev", 0700);
    return mmap(NULL, 1, PROT_NONE, MAP_SHARED, open("dev/nvidia0", O_CREAT | O_RDONLY, 0600), 0);
}

CASE(fork_among_threads_beside_a_gpu) {
    CHECK(map_a_gpu() != MAP_FAILED && !fork_with_late_writes(fork, 1), "a second attempt failed");
    CHECK(fork_with_late_writes(fork, 2) == -1 && is_shared(versioned), "fork did not fail");
}

CASE(fork_without_room_beside_a_gpu) {
    void *block = filled(BIG, 1), *mapping = map_a_gpu();
    if (!getenv("TEST_CGROUP")) limit_address_space(BIG / 2);
    CHECK(mapping != MAP_FAILED && fork() == -1 && errno == ENOMEM, "fork did not fail");
    check_filled(block, BIG, 1);
    CHECK(is_shared(block) && !system("true"), "something else changed");
    setrlimit(RLIMIT_AS, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY});
    munmap(mapping, 1);
    free(block);
}

static void fork_here(void) { check_snapshot(malloc(MIB), MIB); }

static void *wait_at(void *barrier) { return pthread_barrier_wait(barrier), pthread_barrier_wait(barrier), NULL; }

/* The thread sleeps through the fork, so only glibc writes to its stack, in the child. */
CASE(fork_beside_a_stack_from_the_heap) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, NULL, 2);
    pthread_attr_init(&attributes);
    pthread_attr_setstack(&attributes, aligned_alloc(64 * KIB, MIB), MIB);
    pthread_create(&thread, &attributes, wait_at, &barrier);
    pthread_barrier_wait(&barrier);
    fork_here();
    pthread_barrier_wait(&barrier);
    pthread_join(thread, NULL);
}

CASE(fork_on_a_stack_from_the_heap) {
    ucontext_t caller, coroutine;
    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){.ss_sp = malloc(512 * KIB), .ss_size = 512 * KIB};
    coroutine.uc_link = &caller;
    makecontext(&coroutine, fork_here, 0);
    swapcontext(&caller, &coroutine);
}
