/* usage: cases [--seed N] [--calls N] [--max-block BYTES] [--seconds S] [--threads] [--stack BYTES] CASE...
 * A plain MPI program. It stops at the first failed check, and otherwise writes its ledger. */
#include "cases.h"

#include <getopt.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

struct options options = {.seed = 1, .calls = 200, .max_block = 4 * MIB};

size_t typical_block(size_t step) {
    size_t block = (size_t[]){24, 20 * KIB + 8, 600 * KIB + 8}[step];
    return block < options.max_block ? block : options.max_block;
}

void on_first_ranks(int count, void (*run)(MPI_Comm comm)) {
    MPI_Comm comm;
    MPI_Comm_split(WORLD, rank_in(WORLD) < count ? 0 : MPI_UNDEFINED, 0, &comm);
    if (comm == MPI_COMM_NULL) return;
    run(comm);
    MPI_Comm_free(&comm);
}

MPI_Comm returning_errors(void) {
    MPI_Comm comm = duplicate_world();
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    return comm;
}

static void *run_cases(void *names) {
    double start = MPI_Wtime();
    for (char **name = names; *name; name++) {
        doing("%s", *name);
        if (rank_in(WORLD) == 0) printf("%7.2f s: %s\n", MPI_Wtime() - start, *name);
        fflush(stdout);
        CHECK(run_case(*name), "there is no case '%s'", *name);
    }
    return NULL;
}

static void run_cases_on_stack(char **names, size_t stack) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, stack);
    CHECK(pthread_create(&thread, &attributes, run_cases, names) == 0, "no thread with a stack of %zu", stack);
    pthread_join(thread, NULL);
}

int main(int argc, char **argv) {
    static const struct option flags[] = {
        {"seed", required_argument, NULL, 's'},
        {"calls", required_argument, NULL, 'c'},
        {"max-block", required_argument, NULL, 'b'},
        {"seconds", required_argument, NULL, 'd'},
        {"threads", no_argument, NULL, 't'},
        {"stack", required_argument, NULL, 'k'},
        {0},
    };
    size_t stack = 0;
    int wanted = MPI_THREAD_SINGLE, provided;
    for (int flag; (flag = getopt_long(argc, argv, "", flags, NULL)) != -1;) {
        switch (flag) {
        case 's': options.seed = strtoull(optarg, NULL, 0); break;
        case 'c': options.calls = strtoull(optarg, NULL, 0); break;
        case 'b': options.max_block = strtoull(optarg, NULL, 0); break;
        case 'd': options.seconds = strtod(optarg, NULL); break;
        case 't': wanted = MPI_THREAD_MULTIPLE; break;
        case 'k': stack = strtoull(optarg, NULL, 0), wanted = MPI_THREAD_SERIALIZED; break;
        default: return 2;
        }
    }
    int first_case = optind;

    MPI_Init_thread(NULL, NULL, wanted, &provided);
    CHECK(provided >= wanted, "this MPI has thread level %d, not %d", provided, wanted);
    CHECK(size_of(WORLD) <= MAX_RANKS, "at most %d ranks", MAX_RANKS);
    if (stack)
        run_cases_on_stack(argv + first_case, stack);
    else
        run_cases(argv + first_case);
    ledger_write();
    MPI_Finalize();
    return 0;
}
