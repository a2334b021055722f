//! Takes one communicator's finished operations to the sinks' thread, or drops and counts them.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use sidestep_util::lock;

use crate::event::{Function, Identity, Mark, Operation};

/// A queue that holds this many records takes no more. They are 4 MiB as marks.
const CAPACITY: usize = 1 << 17;
/// An operation with more marks is dropped.
const MOST_MARKS: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TimelineFile {
    /// Created if need be.
    pub directory: PathBuf,
    /// `None` under NCCL, which does not say.
    pub world_rank: Option<usize>,
    /// What tells the job from others. Empty under NCCL.
    pub job: String,
}

/// Held by each thread that has work left for a flush, which ends when all have dropped theirs.
pub(crate) type Flushing = Sender<()>;

/// The records of whole operations, and then the marks of one that has not ended.
#[derive(Default)]
pub(crate) struct Batch {
    pub operations: Vec<Operation>,
    pub marks: Vec<Mark>,
    /// How many operations have ended in it, and how many of the marks are theirs.
    ended: u64,
    ended_marks: usize,
    oversized: u64,
}

impl Batch {
    #[inline]
    pub(crate) fn mark(&mut self, mark: Mark) {
        if self.marks.len() - self.ended_marks <= MOST_MARKS {
            self.marks.push(mark);
        }
    }

    /// Ends the open operation. Its own record is left out if no sink wants it.
    #[inline]
    pub(crate) fn end_operation(&mut self, operation: Option<Operation>) {
        if self.marks.len() - self.ended_marks > MOST_MARKS {
            self.marks.truncate(self.ended_marks);
            self.oversized += 1;
        } else {
            self.operations.extend(operation);
            self.ended += 1;
            self.ended_marks = self.marks.len();
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.operations.len() + self.marks.len()
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        self.operations.clear();
        self.marks.clear();
        (self.ended, self.ended_marks, self.oversized) = (0, 0, 0);
    }
}

/// The side of a queue that the sinks' thread reads.
#[derive(Default)]
pub(crate) struct Source {
    pub identity: Identity,
    pub timeline: Option<TimelineFile>,
    pub batch: Mutex<Batch>,
    /// One more than each function's last sequence number. No drop holds these back.
    pub sequences: [AtomicU64; Function::NAMES.len()],
    pub dropped: AtomicU64,
    pub is_closed: AtomicBool,
}

impl Source {
    pub(crate) fn sequences(&self) -> impl Iterator<Item = (Function, u64)> {
        self.sequences.iter().enumerate().filter_map(|(function, next)| {
            Some((Function(function), next.load(Ordering::Relaxed).checked_sub(1)?))
        })
    }
}

/// What the sinks' thread empties every queue into. It must never wait for the network.
pub(crate) trait Sink: Send {
    fn open(&mut self, _: &Arc<Source>) {}
    fn close(&mut self, _: &Identity) {}
    /// Returns how many of the operations there was no room for.
    fn add(&mut self, identity: &Identity, batch: &Batch) -> u64;
    /// Exports what is due. `dropped` counts the operations that have found no room so far.
    fn tick(&mut self, now: Instant, dropped: u64);
    fn flush(&mut self, flushing: &Flushing, dropped: u64);
}

/// One communicator's way to Sidestep's own sinks.
pub struct Queue {
    pub(crate) source: Arc<Source>,
    wants_operations: bool,
    wants_timeline: bool,
}

impl Queue {
    pub(crate) fn new(source: Source, has_spans: bool) -> Self {
        let wants_timeline = source.timeline.is_some();
        let wants_operations = has_spans || wants_timeline;
        Self { source: Arc::new(source), wants_operations, wants_timeline }
    }

    /// Whether any sink reads an [`Operation`]. Metrics need only the marks of what was sent.
    #[inline]
    pub fn wants_operations(&self) -> bool {
        self.wants_operations
    }

    /// Whether a sink reads every kind of mark.
    #[inline]
    pub fn wants_timeline(&self) -> bool {
        self.wants_timeline
    }

    /// A collective has started.
    #[inline]
    pub fn note_sequence(&self, function: Function, sequence: u64) {
        self.source.sequences[function.0].store(sequence.wrapping_add(1), Ordering::Relaxed);
    }

    /// Counts an operation that was given up before it came here.
    pub fn count_dropped(&self) {
        self.source.dropped.fetch_add(1, Ordering::Relaxed);
    }

    /// Queues one operation from any thread. The sinks hold the lock only to swap two buffers.
    pub fn submit(&self, operation: Option<Operation>, marks: &[Mark]) {
        if !Self::append(&mut lock(&self.source.batch), operation.as_slice(), marks) {
            self.count_dropped();
        }
    }

    /// Empties `batch`, in which no operation is open, unless that would mean waiting.
    #[inline]
    pub(crate) fn offer(&self, batch: &mut Batch) {
        match self.source.batch.try_lock() {
            Ok(mut queued) => self.take(Some(&mut queued), batch),
            Err(_) if batch.len() < CAPACITY => {}
            Err(_) => self.take(None, batch),
        }
    }

    pub(crate) fn hand_over(&self, batch: &mut Batch) {
        self.take(Some(&mut lock(&self.source.batch)), batch);
    }

    #[inline]
    fn take(&self, queued: Option<&mut Batch>, batch: &mut Batch) {
        let fits = queued.is_some_and(|it| Self::append(it, &batch.operations, &batch.marks));
        let dropped = batch.oversized + if fits { 0 } else { batch.ended };
        if dropped > 0 {
            self.source.dropped.fetch_add(dropped, Ordering::Relaxed);
        }
        batch.clear();
    }

    #[inline]
    fn append(queued: &mut Batch, operations: &[Operation], marks: &[Mark]) -> bool {
        let has_room = queued.len() < CAPACITY;
        if has_room {
            queued.operations.extend_from_slice(operations);
            queued.marks.extend_from_slice(marks);
        }
        has_room
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.source.is_closed.store(true, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Time;

    fn finish(queue: &Queue, batch: &mut Batch, marks: usize) {
        (0..marks).for_each(|_| batch.mark(Mark::Budget { bytes: 1, at: Time(0) }));
        batch.end_operation(None);
        queue.offer(batch);
    }

    fn queued_and_dropped(queue: &Queue) -> (usize, u64) {
        (lock(&queue.source.batch).len(), queue.source.dropped.load(Ordering::Relaxed))
    }

    #[test]
    fn a_full_queue_drops_and_counts_whole_operations() {
        let (queue, mut batch) = (Queue::new(Source::default(), false), Batch::default());
        (0..200).for_each(|_| finish(&queue, &mut batch, 1000));
        assert_eq!(queued_and_dropped(&queue), (132_000, 68));
    }

    #[test]
    fn a_busy_queue_is_not_waited_for_and_loses_nothing() {
        let (queue, mut batch) = (Queue::new(Source::default(), false), Batch::default());
        let held = lock(&queue.source.batch);
        finish(&queue, &mut batch, 3);
        finish(&queue, &mut batch, 4);
        drop(held);
        finish(&queue, &mut batch, 5);
        assert_eq!(queued_and_dropped(&queue), (12, 0));
    }

    #[test]
    fn an_oversized_operation_goes_alone() {
        let (queue, mut batch) = (Queue::new(Source::default(), false), Batch::default());
        [2, MOST_MARKS + 9, 3].into_iter().for_each(|marks| finish(&queue, &mut batch, marks));
        assert_eq!(queued_and_dropped(&queue), (5, 1));
    }
}
