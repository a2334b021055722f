/* What a program may do with its own descriptors and signals. */
#include "aside.h"

#include <fcntl.h>
#include <glob.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

void check_nothing_is_kept(void) {
    for (int fd = 0; fd < MAX_DESCRIPTORS; fd++) CHECK(!is_sidesteps_descriptor(fd), "descriptor %d is kept", fd);
    CHECK(!lines_with("/proc/self/maps", "memfd:sidestep"), "shared memory is kept");
    glob_t names;
    CHECK(!glob("/proc/self/task/*/comm", 0, NULL, &names), "cannot list the threads");
    for (char **name = names.gl_pathv; *name; name++) {
        char path[64];
        /* A thread that has been joined is listed for a moment longer, but without its memory. */
        snprintf(path, sizeof path, "%.*sstatus", (int)strlen(*name) - 4, *name);
        bool is_ours = lines_with(*name, "sidestep-shm") || lines_with(*name, "sidestep-ucx");
        CHECK(!is_ours || !lines_with(path, "VmSize"), "thread %s is kept", *name);
    }
    globfree(&names);
}

static int open_descriptors(void) {
    int count = 0;
    for (int fd = 0; fd < MAX_DESCRIPTORS; fd++) count += fcntl(fd, F_GETFD) >= 0 && !is_sidesteps_descriptor(fd);
    return count;
}

static int arenas(void) {
    static char text[1 << 20];
    FILE *file = fmemopen(text, sizeof text, "w");
    CHECK(file && !malloc_info(0, file) && !fclose(file), "cannot list the arenas");
    int count = 0;
    for (char *at = text; (at = strstr(at, "<heap nr=")); at++) count++;
    return count;
}

static void call_on_a_part(int colour) {
    MPI_Comm part;
    MPI_Comm_split(MPI_COMM_WORLD, colour, 0, &part);
    checked_alltoall(100 * KIB, 2, part);
    MPI_Comm_free(&part);
}

/* Ranks 0 and 1 share a node, and no RDMA reaches the others. */
CASE(handed_back) {
    int rank = rank_in(MPI_COMM_WORLD), numbers[2][MAX_RANKS] = {0};
    PMPI_Alltoall(numbers[0], 1, MPI_INT, numbers[1], 1, MPI_INT, MPI_COMM_WORLD);
    int before = open_descriptors();
    for (int round = 0; round < 2; round++) {
        call_on_a_part(0);
        check_nothing_is_kept();
        call_on_a_part(rank / 2);
        check_nothing_is_kept();
        CHECK(open_descriptors() == before, "%d descriptors are open, and %d were", open_descriptors(), before);
    }

    MPI_Comm node;
    MPI_Comm_split(MPI_COMM_WORLD, rank / 2, 0, &node);
    checked_alltoall(100 * KIB, 3, node);
    call_on_a_part(0);
    checked_alltoall(100 * KIB, 4, node);
    MPI_Comm_free(&node);
    check_nothing_is_kept();
}

CASE(between_groups) {
    int rank = rank_in(MPI_COMM_WORLD), other = -1;
    MPI_Comm both;
    MPI_Intercomm_create(MPI_COMM_SELF, 0, MPI_COMM_WORLD, 1 - rank, 0, &both);
    MPI_Alltoall(&rank, 1, MPI_INT, &other, 1, MPI_INT, both);
    CHECK(other == 1 - rank, "got %d", other);
    check_nothing_is_kept();
    MPI_Comm_free(&both);
    /* glibc never gives an arena back, and each takes 64 MiB of address space. */
    if (rank == 0) printf("%d arenas\n", arenas());
}

/* Meanwhile reports, a timeline and exports are written. */
CASE(reopened_stdout) {
    checked_alltoall(100, 1, MPI_COMM_WORLD);
    int saved = dup(STDOUT_FILENO), fd = STDOUT_FILENO;
    for (double start = MPI_Wtime(); fd == STDOUT_FILENO && MPI_Wtime() - start < 1.3;) {
        close(STDOUT_FILENO);
        fd = open("/dev/null", O_WRONLY);
    }
    dup2(saved, STDOUT_FILENO);
    CHECK(fd == STDOUT_FILENO, "open gave %d", fd);
}

CASE(closed_streams) {
    /* The host MPI has taken the number by now, or else `ledger_write` sees that Sidestep has. */
    if (!strcmp(word, "before_init")) return checked_alltoall(100, 1, MPI_COMM_WORLD);
    int numbers[2][MAX_RANKS] = {0}, saved[3], taken = -1;
    PMPI_Alltoall(numbers[0], 1, MPI_INT, numbers[1], 1, MPI_INT, MPI_COMM_WORLD);
    for (int fd = 0; fd < 3; fd++) saved[fd] = fcntl(fd, F_DUPFD, 3);
    for (int fd = 0; fd < 3; fd++) close(fd);
    for (int call = 0; call < 4; call++) checked_alltoall(100 * KIB, call, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    for (int fd = 0; fd < 3; fd++) {
        /* Plugs act as closed. */
        int flags = fcntl(fd, F_GETFL);
        if (flags >= 0 && !(flags & O_PATH)) taken = fd;
    }
    for (int fd = 0; fd < 3; fd++) dup2(saved[fd], fd);
    CHECK(taken < 0, "descriptor %d was taken", taken);
}

static const char TEXT[] = "the program's own data";
static bool was_replaced[MAX_DESCRIPTORS];

/* As if it had closed all that it does not know, which the host MPI would not survive, and opened files. */
CASE(closed_strangers) {
    checked_alltoall(8, 0, MPI_COMM_WORLD);
    int own = fileno(tmpfile()), replaced = 0;
    CHECK(write(own, TEXT, sizeof TEXT) == sizeof TEXT, "cannot write");
    for (int fd = 0; fd < MAX_DESCRIPTORS; fd++)
        if (rank_in(MPI_COMM_WORLD) == 0 && is_sidesteps_descriptor(fd)) was_replaced[dup2(own, fd)] = ++replaced;
    CHECK(rank_in(MPI_COMM_WORLD) || replaced == size_of(MPI_COMM_WORLD) + 1, "found %d descriptors", replaced);
    /* Long enough for the peers to ask whether this rank lives. */
    if (replaced) usleep(400 * 1000);
    checked_alltoall(MIB, 1, MPI_COMM_WORLD);
    call_on_a_part(0);
    checked_alltoall(MIB, 2, MPI_COMM_WORLD);
}

void check_strangers_survived(void) {
    for (int fd = 0; fd < MAX_DESCRIPTORS; fd++) {
        char text[2 * sizeof TEXT];
        CHECK(!was_replaced[fd] || (pread(fd, text, sizeof text, 0) == sizeof TEXT && !strcmp(text, TEXT)),
              "the program's file at %d is closed or changed", fd);
    }
}

static void ignore(int signal) { (void)signal; }

CASE(interrupted) {
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 100}, {0, 100}}, NULL);
    checked_alltoall(MIB, 1, MPI_COMM_WORLD);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

/* The summary then goes to a pipe that nobody reads. */
CASE(unread_stderr) {
    checked_alltoall(100, 1, MPI_COMM_WORLD);
    int ends[2];
    CHECK(!pipe(ends) && !close(ends[0]), "no pipe");
    signal(SIGPIPE, SIG_DFL);
    dup2(ends[1], STDERR_FILENO);
}
