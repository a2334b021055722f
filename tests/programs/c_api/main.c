/* Runs the cases that its arguments name. */
#include "c_api.h"

int rank, size;

sidestep_context_t *new_context(const char *setting) {
    const char *settings[] = {setting, NULL};
    sidestep_context_params_t params = {.struct_size = sizeof params, .settings = settings};
    sidestep_context_t *context;
    OK(sidestep_context_create(&params, &context));
    return context;
}

static int allgather(const void *send, void *recv, size_t bytes, void *user) {
    CHECK(user == &rank, "the callback got another pointer");
    return MPI_Allgather(send, (int)bytes, MPI_BYTE, recv, (int)bytes, MPI_BYTE, MPI_COMM_WORLD);
}

sidestep_team_params_t world_params(void) {
    return (sidestep_team_params_t){sizeof(sidestep_team_params_t), rank, size, allgather, &rank};
}

sidestep_team_t *new_team(sidestep_context_t *context) {
    sidestep_team_params_t params = world_params();
    sidestep_team_t *team;
    OK(sidestep_team_create(context, &params, &team));
    return team;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    rank = rank_in(MPI_COMM_WORLD), size = size_of(MPI_COMM_WORLD);
    for (int i = 1; i < argc; i++) {
        doing("%s", argv[i]);
        CHECK(run_case(argv[i]), "there is no case %s", argv[i]);
    }
    MPI_Finalize();
}
