//! Tests of the `sidestep` command, as a user starts it.

mod doctor;
mod fabric;
mod gpu;
mod info;
mod install;
mod released;
mod report;
mod run;
mod rust_api;
mod search;
mod sim;
