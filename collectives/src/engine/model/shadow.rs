//! Shows loom what the engine does to shared memory.
//!
//! Mailboxes are mapped bytes, so they cannot be made of loom's types. Instead each signal word
//! has a loom atomic in its place, which gets the engine's own orderings, and each message or copy
//! has a loom cell, by its first address. Outside a model all of this does nothing.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use loom::cell::UnsafeCell;

const PLACES: usize = 48;

/// The side of a signal whose ordering is replaced with `Relaxed`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Load,
    Store,
}

struct Shadow {
    words: Places<loom::sync::atomic::AtomicU64>,
    cells: Places<UnsafeCell<()>>,
    weakened: Vec<(usize, Access)>,
}

/// Made in advance, since loom counts making one as a write to it.
struct Places<T> {
    addresses: RefCell<Vec<usize>>,
    places: [T; PLACES],
}

impl<T: Default> Places<T> {
    fn new() -> Self {
        Self { addresses: RefCell::default(), places: std::array::from_fn(|_| T::default()) }
    }

    fn at(&self, address: usize) -> &T {
        let mut addresses = self.addresses.borrow_mut();
        let index = addresses.iter().position(|&known| known == address).unwrap_or_else(|| {
            addresses.push(address);
            addresses.len() - 1
        });
        &self.places[index]
    }
}

thread_local! {
    /// Loom's threads all run on the test's.
    static SHADOW: RefCell<Option<Rc<Shadow>>> = const { RefCell::new(None) };
}

/// Starts to watch mailboxes whose signals are all still 0.
pub(super) fn begin(weakened: Vec<(usize, Access)>) {
    SHADOW.set(Some(Rc::new(Shadow { words: Places::new(), cells: Places::new(), weakened })));
}

pub(super) fn end() {
    SHADOW.set(None);
}

fn shadow() -> Option<Rc<Shadow>> {
    SHADOW.with_borrow(Clone::clone)
}

pub(crate) fn note_read(start: *const u8) {
    shadow().inspect(|shadow| shadow.cells.at(start.addr()).with(|_| ()));
}

pub(crate) fn note_write(start: *const u8) {
    shadow().inspect(|shadow| shadow.cells.at(start.addr()).with_mut(|_| ()));
}

pub(crate) fn note_copy(from: *const u8, to: *const u8) {
    note_read(from);
    note_write(to);
}

/// A signal word.
pub(crate) struct Word<'a>(pub &'a AtomicU64);

impl Word<'_> {
    pub(crate) fn load(&self, order: Ordering) -> u64 {
        let Some(shadow) = shadow() else { return self.0.load(order) };
        shadow.words.at(self.address()).load(self.order(&shadow, Access::Load, order))
    }

    pub(crate) fn store(&self, value: u64, order: Ordering) {
        if let Some(shadow) = shadow() {
            shadow.words.at(self.address()).store(value, self.order(&shadow, Access::Store, order));
        }
        self.0.store(value, order);
    }

    fn address(&self) -> usize {
        self.0.as_ptr().addr()
    }

    fn order(&self, shadow: &Shadow, access: Access, order: Ordering) -> Ordering {
        if shadow.weakened.contains(&(self.address(), access)) { Ordering::Relaxed } else { order }
    }
}
