#include "support.h"

#include <stdlib.h>
#include <string.h>

#define GOLDEN UINT64_C(0x9e3779b97f4a7c15)

uint64_t scramble(uint64_t a, uint64_t b) {
    uint64_t x = a * GOLDEN + b + 1;
    x = (x ^ x >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ x >> 27) * UINT64_C(0x94d049bb133111eb);
    return x ^ x >> 31;
}

size_t below(uint64_t *state, size_t bound) {
    *state = scramble(*state, 0);
    return *state % bound;
}

bool one_in(uint64_t *state, size_t odds) { return below(state, odds) == 0; }

void shuffle(uint64_t *state, int *order, int count) {
    for (int i = 0; i < count; i++) {
        int other = (int)below(state, (size_t)i + 1);
        order[i] = other == i ? i : order[other];
        order[other] = i;
    }
}

static uint64_t payload_key(uint64_t salt, int from, int to) { return scramble(scramble(salt, from), to); }

/* Never repeats within a block, so data at the wrong offset shows, even 4 GiB away. */
static uint64_t payload_word(uint64_t key, size_t offset) {
    uint64_t x = key + offset * GOLDEN;
    return x ^ x >> 29;
}

void fill_payload(void *bytes, size_t len, uint64_t salt, int from, int to) {
    uint64_t key = payload_key(salt, from, to);
    size_t at = 0;
    for (; at + 8 <= len; at += 8) {
        uint64_t word = payload_word(key, at);
        memcpy((char *)bytes + at, &word, 8);
    }
    uint64_t last = payload_word(key, at);
    memcpy((char *)bytes + at, &last, len - at);
}

void check_payload(const void *bytes, size_t len, uint64_t salt, int from, int to) {
    uint64_t key = payload_key(salt, from, to);
    size_t at = 0;
    for (; at + 8 <= len; at += 8) {
        uint64_t word = payload_word(key, at);
        CHECK(!memcmp((const char *)bytes + at, &word, 8), "wrong data from rank %d at byte %zu of %zu", from, at, len);
    }
    uint64_t last = payload_word(key, at);
    CHECK(!memcmp((const char *)bytes + at, &last, len - at), "wrong data from rank %d at the end of %zu", from, len);
}

void fill_blocks(void *send, size_t block, uint64_t salt, MPI_Comm comm) {
    for (int peer = 0; peer < size_of(comm); peer++)
        fill_payload((char *)send + peer * block, block, salt, rank_in(comm), peer);
}

void check_blocks(const void *recv, size_t block, uint64_t salt, MPI_Comm comm) {
    for (int peer = 0; peer < size_of(comm); peer++)
        check_payload((const char *)recv + peer * block, block, salt, peer, rank_in(comm));
}

void check_untouched(const void *bytes, size_t len) {
    for (size_t at = 0; at < len; at++)
        CHECK(((const unsigned char *)bytes)[at] == GUARD, "guard byte %zu of %zu was overwritten", at, len);
}

unsigned char *guarded_alloc(size_t len, enum memory memory) {
    size_t whole = len + 2 * GUARD_BYTES;
    unsigned char *start = NULL;
    if (memory == HEAP)
        start = malloc(whole);
    else
        MPI_Alloc_mem((MPI_Aint)whole, MPI_INFO_NULL, &start);
    CHECK(start, "cannot allocate %zu bytes", whole);
    memset(start, GUARD, whole);
    return start + GUARD_BYTES;
}

void guarded_free(unsigned char *bytes, size_t len, enum memory memory) {
    unsigned char *start = bytes - GUARD_BYTES;
    check_untouched(start, GUARD_BYTES);
    check_untouched(bytes + len, GUARD_BYTES);
    if (memory == HEAP)
        free(start);
    else
        MPI_Free_mem(start);
}

void guarded_pair_free(struct guarded_pair *pair) {
    guarded_free(pair->send, pair->len, pair->memory);
    guarded_free(pair->recv, pair->len, pair->memory);
}
