//! Sidestep under unmodified MPI programs.
