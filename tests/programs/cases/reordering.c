/* For scripts/standin, whose adapter each seed sets to other delays and another order of bytes. */
#include <inttypes.h>

#include "../../../transport/tests/standin/standin.h"
#include "cases.h"

/* Each of `calls` seeds gets an eager, a staged and a direct call, one for a rule to relay, and the mix. */
CASE(reseeded) {
    for (uint64_t seed = options.seed; seed < options.seed + options.calls; seed++) {
        if (rank_in(WORLD) == 0) STANDIN(standin_reseed)(seed);
        doing("reseeded: seed %" PRIu64, seed);
        FOR_EACH_BLOCK(block) checked_alltoall(block, scramble(seed, block), WORLD);
        checked_alltoall(1000, seed, WORLD);
        run_mix(WORLD, seed, 4);
    }
    struct standin_counts counts = STANDIN(standin_counts)();
    CHECK(counts.work_requests >= options.calls && counts.registrations > counts.deregistrations, "no counts");
}

/* Rank 0 is in a team with each other rank in turn. None of the teams needs more than one link of it. */
CASE(one_pair_after_another) {
    for (int peer = 1; peer < size_of(WORLD); peer++) {
        MPI_Comm pair;
        MPI_Comm_split(WORLD, rank_in(WORLD) == 0 || rank_in(WORLD) == peer ? 0 : MPI_UNDEFINED, 0, &pair);
        if (pair != MPI_COMM_NULL) checked_alltoall(24, peer, pair);
    }
}
