/* The tests of sidestep.h. MPI starts the ranks, and carries what they say behind Sidestep's back. */
#pragma once

#include <sidestep.h>

#include "case.h"
#include "support.h"

#define OK(call) CHECK((call) == SIDESTEP_OK, "%s: %s", #call, sidestep_last_error())
#define FAILS(call, status, words) \
    CHECK((call) == (status) && strstr(sidestep_last_error(), words), "%s: %s", #call, sidestep_last_error())
#define INVALID(call, words) FAILS(call, SIDESTEP_ERR_INVALID_ARGUMENT, words)

extern int rank, size;

/* `setting` may be null. */
sidestep_context_t *new_context(const char *setting);
sidestep_team_params_t world_params(void);
sidestep_team_t *new_team(sidestep_context_t *context);
