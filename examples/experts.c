/* One mixture-of-experts layer, with an expert on each rank: dispatch each token to its two experts,
 * run the expert, and combine the answers. Build and start it like rendezvous.c. */
#include <sidestep.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 512, HIDDEN = 64, TOP = 2 };

typedef struct {
    float values[HIDDEN];
} token;

static const float GATE[TOP] = {0.75f, 0.25f};
static int rank, size;

static void check(sidestep_status_t status) {
    if (status < 0) {
        fprintf(stderr, "%s: %s\n", sidestep_status_string(status), sidestep_last_error());
        exit(1);
    }
}

static void *zeroed(size_t count, size_t each) {
    void *memory = calloc(count + 1, each);
    if (!memory) exit(1);
    return memory;
}

/* An uneven router, as real ones are: the first experts are the popular ones. */
static int route(int index, int choice) { return ((index + rank) % size * (index % 7) / 6 + choice) % size; }

static float expert(int number, float value) { return value * (float)(number + 2); }

/* Without offsets, the blocks follow each other in rank order. */
static void alltoallv(sidestep_team_t *team, const token *send, const size_t *sent, token *recv, const size_t *received) {
    sidestep_alltoall_args_t args = {.struct_size = sizeof args, .element_size = sizeof(token),
                                     .send = send, .send_counts = sent, .recv = recv, .recv_counts = received};
    check(sidestep_alltoall(team, &args));
}

static void layer(sidestep_team_t *team, const token *input, token *output) {
    /* Sort the tokens by expert. */
    size_t *sent = zeroed(size, sizeof *sent), *received = zeroed(size, sizeof *received);
    size_t *next = zeroed(size, sizeof *next), place[TOKENS][TOP], arrivals = 0;
    token *sorted = zeroed(TOKENS * TOP, sizeof *sorted);
    for (int i = 0; i < TOKENS; i++)
        for (int k = 0; k < TOP; k++) sent[route(i, k)]++;
    for (int peer = 1; peer < size; peer++) next[peer] = next[peer - 1] + sent[peer - 1];
    for (int i = 0; i < TOKENS; i++)
        for (int k = 0; k < TOP; k++) sorted[place[i][k] = next[route(i, k)]++] = input[i];

    /* Tell each expert how many are coming. */
    sidestep_alltoall_args_t counts = {
        .struct_size = sizeof counts, .send = sent, .recv = received, .element_size = sizeof *sent, .count = 1};
    check(sidestep_alltoall(team, &counts));
    for (int peer = 0; peer < size; peer++) arrivals += received[peer];
    token *batch = zeroed(arrivals, sizeof *batch);

    /* Dispatch, run the expert, and combine: the way back has the same counts, swapped. */
    alltoallv(team, sorted, sent, batch, received);
    for (size_t i = 0; i < arrivals; i++)
        for (int h = 0; h < HIDDEN; h++) batch[i].values[h] = expert(rank, batch[i].values[h]);
    alltoallv(team, batch, received, sorted, sent);
    for (int i = 0; i < TOKENS; i++)
        for (int k = 0; k < TOP; k++)
            for (int h = 0; h < HIDDEN; h++) output[i].values[h] += GATE[k] * sorted[place[i][k]].values[h];

    printf("expert %d ran %zu tokens\n", rank, arrivals);
    free(sent), free(received), free(next), free(sorted), free(batch);
}

int main(void) {
    sidestep_context_t *context;
    sidestep_team_t *team;
    check(sidestep_context_create(NULL, &context));
    check(sidestep_team_rendezvous(context, NULL, &team));
    check(sidestep_team_rank(team, &rank));
    check(sidestep_team_size(team, &size));

    static token input[TOKENS], output[TOKENS];
    for (int i = 0; i < TOKENS; i++)
        for (int h = 0; h < HIDDEN; h++) input[i].values[h] = (float)((rank * 331 + i * 7 + h) % 1000);
    layer(team, input, output);

    int wrong = 0;
    for (int i = 0; i < TOKENS; i++)
        for (int h = 0; h < HIDDEN; h++) {
            float expected = 0;
            for (int k = 0; k < TOP; k++) expected += GATE[k] * expert(route(i, k), input[i].values[h]);
            wrong += output[i].values[h] != expected;
        }
    printf("rank %d of %d: %s\n", rank, size, wrong ? "WRONG" : "correct");

    check(sidestep_team_destroy(team));
    check(sidestep_context_destroy(context));
    return wrong != 0;
}
