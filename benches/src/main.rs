//! Times Sidestep against the host MPI.

fn main() {}
