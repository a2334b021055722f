#include "support.h"
#include "traps.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

static _Thread_local char activity[256];

void doing(const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(activity, sizeof activity, format, args);
    va_end(args);
}

void fail(const char *file, int line, const char *format, ...) {
    char message[512];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);

    int finalized;
    MPI_Finalized(&finalized);
    int rank = finalized ? -1 : rank_in(MPI_COMM_WORLD);
    fprintf(stderr, "CHECK FAILED on rank %d at %s:%d [%s]: %s\n", rank, file, line, activity, message);
    _exit(1);
}

int rank_in(MPI_Comm comm) {
    int rank;
    MPI_Comm_rank(comm, &rank);
    return rank;
}

int size_of(MPI_Comm comm) {
    int size;
    MPI_Comm_size(comm, &size);
    return size;
}

MPI_Comm duplicate_world(void) {
    MPI_Comm comm;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    return comm;
}
