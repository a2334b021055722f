/* Timing for ranks on one machine: a call lasts from an agreed instant to the last rank's return. */
#pragma once

#include <mpi.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* Long enough for ranks that share a core to hear of the instant. */
#define START_NOTICE_NS 500000

static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static inline int64_t greatest(int64_t value) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT64_T, MPI_MAX, MPI_COMM_WORLD);
    return value;
}

/* A rank that naps leaves the cores to those that are still in a call. With 0 it spins. */
static inline int64_t greatest_napping(int64_t value, long nap_ns) {
    MPI_Request request;
    int is_done;
    MPI_Iallreduce(MPI_IN_PLACE, &value, 1, MPI_INT64_T, MPI_MAX, MPI_COMM_WORLD, &request);
    while (MPI_Test(&request, &is_done, MPI_STATUS_IGNORE), !is_done)
        if (nap_ns) nanosleep(&(struct timespec){0, nap_ns}, NULL);
    return value;
}

static inline int64_t start_together(void) {
    int64_t start = greatest(now_ns()) + START_NOTICE_NS;
    while (now_ns() < start) sched_yield();
    return start;
}

static inline double microseconds_since(int64_t start) { return (double)greatest(now_ns() - start) / 1e3; }

static inline int ascending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static inline double median(double *values, int count) {
    qsort(values, (size_t)count, sizeof *values, ascending);
    return (values[count / 2] + values[(count - 1) / 2]) / 2;
}

static inline void give_up(const char *why) {
    int rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    fprintf(stderr, "rank %d: %s\n", rank, why);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static inline void require(bool condition, const char *why) {
    if (!condition) give_up(why);
}

static inline void require_one_machine(void) {
    int all, here;
    MPI_Comm machine;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine);
    MPI_Comm_size(MPI_COMM_WORLD, &all);
    MPI_Comm_size(machine, &here);
    MPI_Comm_free(&machine);
    if (here != all) give_up("the ranks must share a machine, as they are timed by its clock");
}
