/* The C and MPI calls that scripts/instructions counts. Rank 0 names each call on stdout. */
#include <mpi.h>
#include <sidestep.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

enum form { C_EVEN, C_COUNTS, MPI_EVEN, MPI_COUNTS, MPI_NEW_COUNTS, FORMS };
static const char *const NAMES[] = {
    "C alltoall", "C alltoallv", "MPI alltoall", "MPI alltoallv", "MPI alltoallv, new counts"};

static sidestep_team_t *team;
static sidestep_alltoall_args_t args;
static int counts[2], offsets[2];

static void check(sidestep_status_t status) {
    if (status < 0) fprintf(stderr, "%s\n", sidestep_last_error()), exit(1);
}

static int allgather(const void *send, void *recv, size_t bytes, void *unused) {
    (void)unused;
    return MPI_Allgather(send, (int)bytes, MPI_BYTE, recv, (int)bytes, MPI_BYTE, MPI_COMM_WORLD);
}

__attribute__((noipa)) void counted(enum form form) {
    if (form < MPI_EVEN)
        check(sidestep_alltoall(team, &args));
    else if (form == MPI_EVEN)
        MPI_Alltoall(args.send, *counts, MPI_BYTE, args.recv, *counts, MPI_BYTE, MPI_COMM_WORLD);
    else
        MPI_Alltoallv(args.send, counts, offsets, MPI_BYTE, args.recv, counts, offsets, MPI_BYTE, MPI_COMM_WORLD);
}

/* Arguments: the calls of each form, then for each column its name, block size and memory. */
int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    sidestep_context_t *context;
    sidestep_team_params_t params = {.struct_size = sizeof params, .size = 2, .allgather = allgather};
    MPI_Comm_rank(MPI_COMM_WORLD, &params.rank);
    check(sidestep_context_create(NULL, &context));
    check(sidestep_team_create(context, &params, &team));
    CALLGRIND_START_INSTRUMENTATION;

    for (char **column = argv + 2; *column; column += 3) {
        size_t block = atol(column[1]), blocks[] = {block, block};
        for (enum form form = 0; form < FORMS; form++) {
            void *memory;
            if (strcmp(column[2], "library")) memory = aligned_alloc(4096, 4 * block + 4096 - 4 * block % 4096);
            else if (form < MPI_EVEN) check(sidestep_mem_alloc(context, 4 * block, &memory));
            else MPI_Alloc_mem(4 * block, MPI_INFO_NULL, &memory);
            args = (sidestep_alltoall_args_t){
                .struct_size = sizeof args, .send = memory, .recv = (char *)memory + 2 * block, .element_size = 1};
            if (form == C_EVEN) args.count = block;
            else args.send_counts = args.recv_counts = blocks;
            offsets[1] = block;
            for (int call = 0; call < atoi(argv[1]); call++) {
                counts[0] = counts[1] = block - (form == MPI_NEW_COUNTS ? call % 4 : 0);
                if (params.rank == 0) printf("%s\t%s\n", NAMES[form], column[0]), usleep(200);
                counted(form);
            }
        }
    }
    CALLGRIND_STOP_INSTRUMENTATION;
    check(sidestep_team_destroy(team));
    MPI_Finalize();
}
