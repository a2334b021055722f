/* Sweeps and seeded random mixes of forms, sizes, types, memory and delays. */
#include "call.h"
#include "cases.h"

#include <inttypes.h>

/* What all ranks of a call agree on, by drawing from the same seed. */
struct plan {
    enum form form;
    bool in_place;
    size_t unit;
    size_t granule; /* every block is a multiple of this many units */
    size_t units[MAX_RANKS][MAX_RANKS];
};

/* Keeps the bytes that a whole call moves independent of the number of ranks. */
static size_t max_uniform_block(int ranks) {
    return ranks <= 2 ? options.max_block : options.max_block * 4 / ranks / ranks;
}

/* Paths change at or just under a power of two or a small multiple of one, depending on the size of a header. */
static size_t random_len(uint64_t *random, size_t limit) {
    size_t bits = 0;
    while ((size_t)2 << bits <= limit) bits++;
    size_t power = (size_t)1 << below(random, bits + 1), len;
    switch (below(random, 5)) {
    case 0: len = power + below(random, power); break;
    case 1: len = power - 1 + below(random, 3); break;
    case 2: len = power * 3 / 2 - 1 + below(random, 3); break;
    case 3: len = power > 64 ? power - 8 * below(random, 9) + below(random, 2) : below(random, 65); break;
    default: len = power; break;
    }
    return len < limit ? len : limit;
}

/* Its form is ALLTOALL or another up to `last_form`. */
static struct plan random_plan(uint64_t *random, int ranks, enum form last_form) {
    struct plan plan = {0};
    plan.form = (enum form)below(random, last_form + 1);
    plan.in_place = one_in(random, 4);
    plan.unit = (size_t[]){1, 4, 8}[below(random, 3)];
    plan.granule = one_in(random, 2) ? 1 : 1 + below(random, 60);
    size_t uniform = random_len(random, max_uniform_block(ranks)), silent_odds = 1 + below(random, 6);
    bool skewed = plan.form != ALLTOALL && !one_in(random, 4), sparse = skewed && one_in(random, 3);
    for (int from = 0; from < ranks; from++) {
        for (int to = 0; to < ranks; to++) {
            size_t limit = one_in(random, (size_t)(ranks * ranks)) ? options.max_block : max_uniform_block(ranks);
            size_t len = skewed ? random_len(random, limit) : uniform;
            if (sparse && one_in(random, silent_odds)) len = 0;
            plan.units[from][to] = len / plan.unit / plan.granule * plan.granule;
            if (plan.in_place && to < from) plan.units[from][to] = plan.units[to][from];
        }
    }
    return plan;
}

/* Each rank describes its blocks in its own way: only the signatures match. `shapes` gets what must be freed. */
static struct side random_side(uint64_t *random, const struct plan *plan, const size_t *units, int ranks,
                               struct shape *shapes) {
    struct side side = {.memory = one_in(random, 3) ? ALLOC_MEM : HEAP};
    side.misalignment = plan->unit * below(random, 9);
    for (int peer = 0; peer < ranks; peer++) {
        bool own_type = peer == 0 || plan->form == ALLTOALLW;
        size_t multiple = plan->form == ALLTOALLV || !units[peer] ? plan->granule : units[peer];
        shapes[peer] = shape_basic(plan->unit);
        if (own_type && one_in(random, 2))
            shapes[peer] =
                shape_random(random, plan->unit, one_in(random, 3) ? multiple : random_divisor(random, multiple));
        side.blocks[peer].shape = &shapes[own_type ? peer : 0];
        side.blocks[peer].count = units[peer] / side.blocks[peer].shape->units;
    }

    int order[MAX_RANKS];
    shuffle(random, order, ranks);
    MPI_Aint next = 0;
    for (int i = 0; i < ranks; i++) {
        struct block *block = &side.blocks[plan->form == ALLTOALL ? i : order[i]];
        MPI_Aint step = plan->form == ALLTOALLW ? (MPI_Aint)plan->unit : block->shape->extent;
        if (plan->form != ALLTOALL) next += step * ((MPI_Aint)below(random, 3) - (i == 0));
        block->displacement = next - (plan->form == ALLTOALLW ? block->shape->lb : 0);
        next += (MPI_Aint)block->count * block->shape->extent;
    }
    return side;
}

enum room { EXACT, SPARE };

static void random_call(MPI_Comm comm, uint64_t seed, size_t index, enum form last_form, enum room room) {
    int self = rank_in(comm), ranks = size_of(comm);
    uint64_t salt = scramble(seed, index), shared = salt, own = scramble(salt, self);
    struct plan plan = random_plan(&shared, ranks, last_form);
    doing("mix: seed %" PRIu64 ", call %zu, alltoall%s%s on %d ranks", seed, index,
          (const char *[]){"", "v", "w"}[plan.form], plan.in_place ? " in place" : "", ranks);

    size_t incoming[MAX_RANKS], spare[MAX_RANKS] = {0};
    for (int peer = 0; peer < ranks; peer++) {
        if (room == SPARE && plan.form != ALLTOALL && !plan.in_place)
            spare[peer] = below(&own, 1 + typical_block(below(&own, 3)) / plan.unit / plan.granule) * plan.granule;
        incoming[peer] = plan.units[peer][self] + spare[peer];
    }
    struct shape send_shapes[MAX_RANKS], recv_shapes[MAX_RANKS];
    struct call call = {.comm = comm, .form = plan.form, .salt = salt, .in_place = plan.in_place};
    call.large_count = one_in(&own, 2);
    call.delay_us = one_in(&own, 4 * ranks) ? (unsigned)below(&own, 3000) : 0;
    call.send = random_side(&own, &plan, plan.units[self], ranks, send_shapes);
    call.recv = random_side(&own, &plan, incoming, ranks, recv_shapes);
    for (int peer = 0; peer < ranks; peer++) call.recv.blocks[peer].unfilled = spare[peer] * plan.unit;
    call_check(&call);
    for (int peer = 0; peer < ranks; peer++) {
        shape_free(&send_shapes[peer]);
        shape_free(&recv_shapes[peer]);
    }
}

void run_mix(MPI_Comm comm, uint64_t seed, size_t count) {
    for (size_t index = 0; index < count; index++) random_call(comm, seed, index, ALLTOALLW, EXACT);
}

CASE(mix) { run_mix(WORLD, options.seed, options.calls); }

/* Receivers have more room than is sent, as point-to-point messages allow. */
CASE(roomy_mix) {
    for (size_t index = 0; index < options.calls / 4; index++)
        random_call(WORLD, options.seed + 3, index, ALLTOALLW, SPARE);
}

/* Only the form that can be relayed. */
CASE(plain_mix) {
    for (size_t index = 0; index < options.calls; index++)
        random_call(WORLD, options.seed + 2, index, ALLTOALL, EXACT);
}

/* Calls alternate among overlapping communicators, whose ranks are in another order than the world's. */
CASE(mix_on_subcommunicators) {
    uint64_t shared = options.seed, own = scramble(options.seed, rank_in(WORLD));
    MPI_Comm comms[5] = {WORLD, MPI_COMM_SELF};
    for (int colors = 1; colors <= 3; colors++)
        MPI_Comm_split(WORLD, (int)below(&own, colors), (int)below(&own, 100), &comms[1 + colors]);
    for (size_t index = 0; index < options.calls / 2; index++)
        random_call(comms[below(&shared, LENGTH(comms))], options.seed + 1, index, ALLTOALLW, EXACT);
    for (size_t i = 2; i < LENGTH(comms); i++) MPI_Comm_free(&comms[i]);
}

static void check_size(size_t block) {
    doing("sizes: %zu bytes", block);
    struct call call = call_of_bytes(WORLD, block, block);
    call_check(&call);
    call.in_place = true;
    call.salt = ~call.salt;
    call_check(&call);
}

CASE(sizes) {
    for (size_t block = 0; block < 128; block++) check_size(block);
    for (size_t power = 128; power <= max_uniform_block(size_of(WORLD)); power *= 2) {
        for (size_t header = 0; header <= (power <= 64 * KIB ? 64 : 0); header += 8) {
            check_size(power - header);
            check_size(power - header + 1);
        }
        check_size(power - 1);
    }
}
