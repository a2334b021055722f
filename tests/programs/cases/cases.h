/* The cases that `cases` runs by name. */
#pragma once

#include "case.h"
#include "support.h"

struct options {
    uint64_t seed;
    size_t calls;     /* scales the cases that repeat */
    size_t max_block; /* bytes */
    double seconds;   /* how long the soak lasts */
};

#define WORLD MPI_COMM_WORLD

extern struct options options;

/* Runs the following statement for a small, a middling and a large block, to take each path of the protocol. */
#define FOR_EACH_BLOCK(block) for (size_t step_ = 0, block; step_ < 3 && (block = typical_block(step_), true); step_++)
size_t typical_block(size_t step);

/* Calls `run` on a communicator of the world's first `count` ranks, or of all where there are fewer. */
void on_first_ranks(int count, void (*run)(MPI_Comm comm));

/* Runs `count` calls of the random mix on `comm`. */
void run_mix(MPI_Comm comm, uint64_t seed, size_t count);

enum { THREADS = 4 };

/* Calls `run` in THREADS threads at once, each with its index, and waits for them. Needs --threads. */
void in_threads(void *(*run)(void *index));

/* A duplicate of the world whose errors return. */
MPI_Comm returning_errors(void);

enum { VICTIM = 1 };
enum fate { KILLED, CUT_OFF };
void die_after(long delay_us);
void meet(const char *stage, enum fate fate);
