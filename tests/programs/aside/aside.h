/* Cases in which Sidestep must keep out of the program's way. Each takes one word. */
#pragma once

#include "case.h"
#include "support.h"

extern const char *word;

void refuse_system_call(const char *name);

/* Fails if Sidestep has a transport's thread, socket, file or mapping. */
void check_nothing_is_kept(void);
void check_strangers_survived(void);
