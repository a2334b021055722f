/* usage: aside CASE WORD */
#include "aside.h"

#include <unistd.h>

const char *word;

CASE(refused_from_the_start) {
    checked_alltoall(100, 1, MPI_COMM_WORLD);
    check_nothing_is_kept();
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    word = argv[2];
    if (!strcmp(argv[1], "refused_from_the_start")) refuse_system_call(word);
    if (!strcmp(word, "before_init")) close(STDIN_FILENO);
    int provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &provided);
    CHECK(run_case(argv[1]), "no case %s", argv[1]);
    ledger_write();
    MPI_Finalize();
    check_strangers_survived();
    return 0;
}
