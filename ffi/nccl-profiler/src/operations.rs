//! One communicator's operations, from being enqueued until their last child has ended.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use sidestep_telemetry::{Function, Mark, Operation, Queue, Shape, Time};
use sidestep_util::lock;

/// Beyond this the oldest operation makes room. Some never get a child, such as a send to oneself.
const MOST_OPEN: usize = 1 << 16;
/// An operation is over when its kernel has ended on every channel. If NCCL does not say so, it
/// is over this long after its last child, or given up this long after its start if it has none.
const LINGER_NANOSECONDS: u64 = 2_000_000_000;
const GIVE_UP_NANOSECONDS: u64 = 60_000_000_000;

pub(crate) type Id = usize;

pub(crate) struct Operations {
    queue: Queue,
    /// Shared by the calling thread and the proxy thread, each for a moment.
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    open: BTreeMap<Id, Open>,
    last_id: Id,
    last_sweep: Time,
}

struct Open {
    /// Its times are those of its children, once one has ended.
    operation: Operation,
    has_run: bool,
    open_children: usize,
    kernels_left: u8,
    marks: Vec<Mark>,
}

impl Operations {
    pub(crate) fn new(queue: Queue) -> Self {
        Self { queue, table: Mutex::default() }
    }

    pub(crate) fn wants_timeline(&self) -> bool {
        self.queue.wants_timeline()
    }

    pub(crate) fn enqueue(&self, function: Function, shape: Shape, bytes: u64, channels: u8) -> Id {
        if let Shape::Collective { sequence, .. } = shape {
            self.queue.note_sequence(function, sequence);
        }
        if !self.queue.wants_operations() {
            return 0;
        }
        let (now, mut table) = (Time::now(), lock(&self.table));
        if now.since(table.last_sweep) > LINGER_NANOSECONDS {
            table.last_sweep = now;
            table.open.retain(|_, open| {
                let is_stale = open.is_stale(now);
                if is_stale {
                    self.release(open);
                }
                !is_stale
            });
        }
        if table.open.len() >= MOST_OPEN
            && let Some((_, oldest)) = table.open.pop_first()
        {
            match oldest.open_children {
                0 => self.release(&oldest),
                _ => self.queue.count_dropped(),
            }
        }
        let operation =
            Operation { function, shape, bytes, start: now, end: now, has_failed: false };
        let (kernels_left, marks) = (channels.max(1), Vec::new());
        let open = Open { operation, has_run: false, open_children: 0, kernels_left, marks };
        table.last_id += 1;
        let id = table.last_id;
        table.open.insert(id, open);
        id
    }

    pub(crate) fn child_started(&self, id: Id) {
        if let Some(open) = lock(&self.table).open.get_mut(&id) {
            open.open_children += 1;
        }
    }

    pub(crate) fn child_ended(&self, id: Id, is_kernel: bool, time: Range<Time>, marks: Vec<Mark>) {
        let mut table = lock(&self.table);
        let Some(open) = table.open.get_mut(&id) else {
            // Metrics need no parent.
            if !marks.is_empty() {
                self.queue.submit(None, &marks);
            }
            return;
        };
        let Operation { start, end, .. } = &mut open.operation;
        *start = if open.has_run { time.start.min(*start) } else { time.start };
        (*end, open.has_run) = (time.end.max(*end), true);
        open.marks.extend(marks);
        open.open_children -= 1;
        open.kernels_left = open.kernels_left.saturating_sub(is_kernel.into());
        if open.open_children == 0 && open.kernels_left == 0 {
            self.release(open);
            table.open.remove(&id);
        }
    }

    pub(crate) fn release_all(&self) {
        std::mem::take(&mut lock(&self.table).open).values().for_each(|open| self.release(open));
    }

    /// An operation without children has no times, and so no span.
    fn release(&self, open: &Open) {
        if open.has_run {
            self.queue.submit(Some(open.operation), &open.marks);
        }
    }
}

impl Open {
    fn is_stale(&self, now: Time) -> bool {
        let timeout = if self.has_run { LINGER_NANOSECONDS } else { GIVE_UP_NANOSECONDS };
        self.open_children == 0 && now.since(self.operation.end) > timeout
    }
}
