//! Tests of the `sidestep` command, as a user starts it.

mod install;
mod run;
