/* Every wait and test, on seeded mixes of our requests and the host's, against a model of what is active. */
#include "requests.h"

#include <sys/mman.h>
#include <unistd.h>

enum { SLOTS = 7 };
enum role { EMPTY, OURS, DORMANT, RECEIVE };

struct mix {
    MPI_Request requests[SLOTS];
    enum role roles[SLOTS];
    bool is_active[SLOTS];
    struct exchange exchanges[SLOTS];
    int received[SLOTS], left;
};

static void check_ended(struct mix *mix, int slot, const MPI_Status *status) {
    CHECK(slot >= 0 && slot < SLOTS && mix->is_active[slot], "request %d ended, but was not active", slot);
    if (mix->roles[slot] == OURS) exchange_check(&mix->exchanges[slot]);
    bool is_right = mix->roles[slot] == OURS || (mix->received[slot] == slot && (!status || status->MPI_TAG == slot));
    CHECK(is_right, "the receive in slot %d is wrong", slot);
}

static void end(struct mix *mix, int slot, const MPI_Status *status) {
    check_ended(mix, slot, status);
    mix->is_active[slot] = false, mix->left--;
}

/* These leave every request as it is. */
static void look(struct mix *mix) {
    int flag = -1, index, count, indices[SLOTS];
    for (int slot = 0; slot < SLOTS; slot++) {
        MPI_Request_get_status(mix->requests[slot], &flag, MPI_STATUS_IGNORE);
        CHECK(flag || mix->is_active[slot], "an idle request is not complete");
        if (flag && mix->is_active[slot]) check_ended(mix, slot, NULL);
    }
    MPI_Status status;
    MPI_Request_get_status_any(SLOTS, mix->requests, &index, &flag, &status);
    if (flag) check_ended(mix, index, &status);
    MPI_Request_get_status_some(SLOTS, mix->requests, &count, indices, MPI_STATUSES_IGNORE);
    for (int i = 0; i < count; i++) check_ended(mix, indices[i], NULL);
    MPI_Request_get_status_all(SLOTS, mix->requests, &flag, MPI_STATUSES_IGNORE);
    for (int slot = 0; slot < SLOTS; slot++)
        if (flag && mix->is_active[slot]) check_ended(mix, slot, NULL);
}

/* One call, on a mix in which some request is active. */
static void step(struct mix *mix, uint64_t *own) {
    MPI_Status all[SLOTS], *statuses = one_in(own, 2) ? all : MPI_STATUSES_IGNORE;
#define STATUS(place) (statuses == all ? &all[place] : NULL)
    int flag = 1, index, count, indices[SLOTS], slot = (int)below(own, SLOTS);
    bool waits = one_in(own, 4);
    switch (below(own, 5)) {
    case 0:
        waits ? MPI_Wait(&mix->requests[slot], statuses) : MPI_Test(&mix->requests[slot], &flag, statuses);
        CHECK(flag || mix->is_active[slot], "an idle request is not complete");
        if (flag && mix->is_active[slot]) end(mix, slot, STATUS(0));
        break;
    case 1:
        waits ? MPI_Waitany(SLOTS, mix->requests, &index, statuses)
              : MPI_Testany(SLOTS, mix->requests, &index, &flag, statuses);
        CHECK(flag == (index != MPI_UNDEFINED), "the flag is %d, and the index %d", flag, index);
        if (flag) end(mix, index, STATUS(0));
        break;
    case 2:
        (waits ? MPI_Waitsome : MPI_Testsome)(SLOTS, mix->requests, &count, indices, statuses);
        CHECK(count >= waits, "the count is %d", count);
        for (int i = 0; i < count; i++) end(mix, indices[i], STATUS(i));
        break;
    case 3:
        waits ? MPI_Waitall(SLOTS, mix->requests, statuses) : MPI_Testall(SLOTS, mix->requests, &flag, statuses);
        for (slot = 0; slot < SLOTS; slot++)
            if (flag && mix->is_active[slot]) end(mix, slot, STATUS(slot));
        break;
    default: look(mix);
    }
}

static void run_one(uint64_t shared, uint64_t own) {
    int self = rank_in(WORLD), ranks = size_of(WORLD), index, flag, count, indices[SLOTS];
    struct mix mix = {0};
    for (int slot = 0; slot < SLOTS; slot++) {
        enum role role = mix.roles[slot] = (enum role)below(&shared, 4);
        enum kind kind = role == DORMANT ? PERSISTENT : (enum kind)below(&shared, 2);
        size_t block = typical_block(below(&shared, 5) / 2);
        mix.requests[slot] = MPI_REQUEST_NULL;
        if (role == OURS || role == DORMANT) mix.exchanges[slot] = exchange_new(kind, WORLD, block, shared);
        if (one_in(&own, 20)) usleep(500);
        if (role == OURS) exchange_start(&mix.exchanges[slot], &mix.requests[slot]);
        if (role == DORMANT) exchange_init(&mix.exchanges[slot], &mix.requests[slot]);
        if (role == RECEIVE) {
            MPI_Irecv(&mix.received[slot], 1, MPI_INT, (self + ranks - 1) % ranks, slot, WORLD, &mix.requests[slot]);
            MPI_Send(&slot, 1, MPI_INT, (self + 1) % ranks, slot, WORLD);
        }
        mix.left += mix.is_active[slot] = role == OURS || role == RECEIVE;
    }
    while (mix.left > 0) step(&mix, &own);

    MPI_Testany(SLOTS, mix.requests, &index, &flag, MPI_STATUS_IGNORE);
    MPI_Waitsome(SLOTS, mix.requests, &count, indices, MPI_STATUSES_IGNORE);
    CHECK(flag && index == MPI_UNDEFINED && count == MPI_UNDEFINED, "idle requests gave %d, %d, %d", flag, index, count);
    for (int slot = 0; slot < SLOTS; slot++) {
        if (mix.roles[slot] == DORMANT) {
            exchange_start(&mix.exchanges[slot], &mix.requests[slot]);
            MPI_Wait(&mix.requests[slot], MPI_STATUS_IGNORE);
        }
        if (mix.roles[slot] == OURS || mix.roles[slot] == DORMANT) exchange_end(&mix.exchanges[slot], &mix.requests[slot]);
        CHECK(mix.requests[slot] == MPI_REQUEST_NULL, "request %d is left", slot);
    }
}

CASE(mixed_arrays) {
    for (size_t round = 0; round < options.calls / 2; round++) {
        doing("mixed arrays: round %zu", round);
        run_one(scramble(options.seed, round), scramble(options.seed + 1 + rank_in(WORLD), round));
    }
}

/* Threads may share an array that they only look at, so it must never be written. */
CASE(looks_at_a_constant_array) {
    MPI_Request *array = mmap(NULL, sizeof *array, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct exchange exchange = exchange_new(NONBLOCKING, WORLD, typical_block(2), 1);
    exchange_start(&exchange, array);
    mprotect(array, sizeof *array, PROT_READ);
    for (int flag = 0; !flag;) MPI_Request_get_status_all(1, array, &flag, MPI_STATUSES_IGNORE);
    exchange_check(&exchange);
    mprotect(array, sizeof *array, PROT_READ | PROT_WRITE);
    MPI_Wait(array, MPI_STATUS_IGNORE);
    exchange_end(&exchange, array);
    munmap(array, sizeof *array);
}
