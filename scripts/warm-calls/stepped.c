/* Two ranks that one thread steps through requests, so that neither ever waits. It takes the arguments of calls.c. */
#include <pthread.h>
#include <sidestep.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct rank {
    sidestep_context_t *context;
    sidestep_team_t *team;
    sidestep_alltoall_args_t args;
    const void *offered;
} ranks[2];
static pthread_barrier_t barrier;

static sidestep_status_t check(sidestep_status_t status) {
    if (status < 0) fprintf(stderr, "%s\n", sidestep_last_error()), exit(1);
    return status;
}

static int allgather(const void *send, void *recv, size_t bytes, void *own) {
    ((struct rank *)own)->offered = send;
    pthread_barrier_wait(&barrier);
    for (int r = 0; r < 2; r++) memcpy((char *)recv + r * bytes, ranks[r].offered, bytes);
    pthread_barrier_wait(&barrier);
    return 0;
}

static void *join(void *own) {
    struct rank *rank = own;
    sidestep_team_params_t params = {sizeof params, rank - ranks, 2, allgather, own};
    check(sidestep_context_create(NULL, &rank->context));
    check(sidestep_team_create(rank->context, &params, &rank->team));
    return NULL;
}

__attribute__((noipa)) void counted(void) {
    sidestep_request_t *requests[2];
    for (int r = 0; r < 2; r++) check(sidestep_alltoall_start(ranks[r].team, &ranks[r].args, &requests[r]));
    for (int open = 1; open;) {
        open = check(sidestep_request_test(requests[0]));
        open |= check(sidestep_request_test(requests[1]));
    }
    for (int r = 0; r < 2; r++) check(sidestep_request_free(requests[r]));
}

int main(int argc, char **argv) {
    pthread_t second;
    pthread_barrier_init(&barrier, NULL, 2);
    pthread_create(&second, NULL, join, &ranks[1]);
    join(&ranks[0]);
    pthread_join(second, NULL);
    for (char **column = argv + 2; column < argv + argc; column += 3) {
        size_t block = atol(column[1]), blocks[] = {block, block};
        for (int has_counts = 0; has_counts < 2; has_counts++) {
            for (struct rank *rank = ranks; rank < ranks + 2; rank++) {
                void *memory = aligned_alloc(4096, 4 * block + 4096 - 4 * block % 4096);
                if (!strcmp(column[2], "library")) check(sidestep_mem_alloc(rank->context, 4 * block, &memory));
                rank->args = (sidestep_alltoall_args_t){
                    .struct_size = sizeof rank->args, .send = memory, .recv = (char *)memory + 2 * block, .element_size = 1};
                if (has_counts) rank->args.send_counts = rank->args.recv_counts = blocks;
                else rank->args.count = block;
            }
            for (int call = 0; call < atoi(argv[1]); call++) {
                printf("C alltoall%s, stepped\t%s\n", has_counts ? "v" : "", column[0]);
                counted();
            }
        }
    }
}
