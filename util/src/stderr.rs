//! The one writer of stderr.

use std::cell::RefCell;
use std::fmt::Display;
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use crate::{lock, without_write_signals};

thread_local! {
    /// It has no destructor, which the program's threads would have to register.
    static RELAY: RefCell<ManuallyDrop<Option<Arc<Relay>>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
}

/// Prints one line under Sidestep's name.
pub fn warn(message: impl Display) {
    print(&format!("sidestep: {message}\n"));
}

/// Writes in one piece, so that the ranks' lines do not mix.
pub fn print(text: &str) {
    match RELAY.with_borrow(|relay| Option::clone(relay)) {
        Some(relay) => relay.send(text),
        None => write(text),
    }
}

fn write(text: &str) {
    let _ = without_write_signals(|| io::stderr().write_all(text.as_bytes()));
}

/// Whether this thread has a descriptor table of its own, and so prints through a [`Relay`].
pub(crate) fn is_unshared() -> bool {
    RELAY.with_borrow(|relay| relay.is_some())
}

pub(crate) fn set_relay(relay: Option<Arc<Relay>>) {
    RELAY.with_borrow_mut(|current| **current = relay);
}

/// Takes messages to a thread that has the program's stderr. A copy of that would miss a
/// redirection, and keep a pipe open that the program has closed.
#[derive(Default)]
pub(crate) struct Relay {
    /// What is yet to be printed, and whether no more will come.
    state: Mutex<(String, bool)>,
    changed: Condvar,
}

impl Relay {
    /// Prints what is sent, until it is closed.
    pub(crate) fn serve(&self) {
        while let (text, false) = &mut *self.when(|(text, is_over)| !text.is_empty() || *is_over) {
            write(text);
            text.clear();
            self.changed.notify_all();
        }
    }

    pub(crate) fn close(&self) {
        lock(&self.state).1 = true;
        self.changed.notify_all();
    }

    fn send(&self, text: &str) {
        lock(&self.state).0.push_str(text);
        self.changed.notify_all();
        drop(self.when(|(text, _)| text.is_empty()));
    }

    fn when(&self, is_due: fn(&(String, bool)) -> bool) -> MutexGuard<'_, (String, bool)> {
        let due = self.changed.wait_while(lock(&self.state), |state| !is_due(state));
        due.unwrap_or_else(PoisonError::into_inner)
    }
}
