//! The production code on simulated teams. The cluster holds every run to the promises in
//! [`Violation`](super::Violation).

mod choices;
mod counts;
mod draw;
mod large;
mod schedules;
mod tags;
