//! Writes a rank's operations in the Trace Event format, which Perfetto opens.

use std::collections::HashMap;
use std::fmt::{self, Display, Write};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use sidestep_util::{CheckedFd, StdioGuard, hostname, warn};

use crate::event::{Identity, Mark, Operation, Shape, Side, Time, hex};
use crate::queue::{Batch, TimelineFile};
use crate::runs;

const FORMAT: u32 = 1;
const MOST_BYTES: u64 = 256 << 20;
/// Times count from the last multiple of this since 1970. Ranks so share an origin, and the
/// microseconds keep their decimals in a double.
const EPOCH_NANOSECONDS: u64 = 1_000_000 * 1_000_000_000;
/// Each write replaces it, so the file is whole even if the rank is killed.
const END: &str = "\n]\n";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Track {
    Calls,
    Blocks(usize, Side),
    Segments(usize, Side),
}

pub(super) struct Timeline {
    /// `None` once it has failed or is full.
    file: Option<CheckedFd<File>>,
    path: PathBuf,
    /// The bytes before [`END`].
    written: u64,
    text: String,
    process: u64,
    origin: u64,
    /// Slices on one thread must nest, so a track takes as many as it has slices at once. Each
    /// is its id, and the end of its last slice.
    lanes: HashMap<Track, Vec<(u64, Time)>>,
    threads: u64,
}

impl Timeline {
    pub(super) fn create(TimelineFile { directory, world_rank, job }: &TimelineFile) -> Self {
        let (host, pid) = (hostname(), std::process::id());
        let (stem, name, process) = match world_rank {
            // Perfetto keeps process 0 for the kernel.
            Some(rank) => (rank.to_string(), format!("rank {rank} on {host}"), *rank as u64 + 1),
            None => {
                let id = host.bytes().fold(pid, |id, byte| id.wrapping_mul(31) ^ u32::from(byte));
                let stem = format!("nccl-{}-{pid}", host.replace('/', "_"));
                (stem, format!("NCCL in process {pid} on {host}"), u64::from(id >> 2 | 1 << 30))
            }
        };
        let origin = Time::now().unix() / EPOCH_NANOSECONDS * EPOCH_NANOSECONDS;
        let args = json!({"name": name, "format": FORMAT, "job": job,
            "unix_origin_s": origin / 1_000_000_000});
        let first = json!({"ph": "M", "name": "process_name", "pid": process, "args": args});
        let mut timeline = Self {
            file: None,
            path: directory.clone(),
            written: 0,
            text: format!("[\n{first}"),
            process,
            origin,
            lanes: HashMap::new(),
            threads: 0,
        };
        timeline
            .open(&stem, job)
            .and_then(|()| timeline.write())
            .unwrap_or_else(|e| timeline.fail(e));
        if let Some(folder) = timeline.file.as_ref().and(timeline.path.parent())
            && *world_rank == Some(0)
            && folder != directory
        {
            warn(format_args!(
                "{directory:?} holds another job's timeline; this goes to {folder:?}"
            ));
        }
        timeline
    }

    /// An earlier job's file is kept, and this one goes to a numbered folder, as reports do.
    fn open(&mut self, stem: &str, job: &str) -> io::Result<()> {
        let (name, _guard) = (format!("trace-{stem}.json"), StdioGuard::hold());
        fs::create_dir_all(&self.path)?;
        let (folder, file) = runs::claim(&self.path, |folder| {
            if !job.is_empty() && holds_another_job(folder, job) {
                return Err(ErrorKind::AlreadyExists.into());
            }
            File::create_new(folder.join(&name))
        })?;
        (self.path, self.file) = (folder.join(name), Some(CheckedFd::new(file)?));
        Ok(())
    }

    pub(super) fn add(&mut self, identity: &Identity, batch: &Batch) {
        if self.file.is_some() && batch.len() > 0 {
            batch.operations.iter().for_each(|operation| self.add_operation(identity, operation));
            batch.marks.iter().for_each(|&mark| self.add_mark(identity, mark));
            self.write().unwrap_or_else(|cause| self.fail(cause));
        }
    }

    fn add_operation(&mut self, identity: &Identity, operation: &Operation) {
        let &Operation { function, shape, bytes, start, end, has_failed } = operation;
        let (key, value) = match shape {
            Shape::Collective { sequence, .. } => ("sequence", sequence),
            Shape::PointToPoint { peer } => ("peer", peer.into()),
        };
        let (hash, rank) = (hex(identity.hash), identity.rank);
        self.slice(
            (Track::Calls, function.name()),
            start..end,
            format_args!(
                r#""communicator":"{hash}","rank":{rank},"{key}":{value},"bytes":{bytes},"failed":{has_failed}"#
            ),
        );
    }

    fn add_mark(&mut self, identity: &Identity, mark: Mark) {
        let rank = |peer: u32| identity.world_ranks.get(peer as usize).map_or(peer as _, |it| *it);
        match mark {
            Mark::Transfer { peer, side, bytes, start, end } => {
                let name = if side == Side::Send { "send" } else { "receive" };
                let peer = rank(peer);
                let args = format!(r#""peer":{peer},"bytes":{bytes}"#);
                self.slice((Track::Blocks(peer, side), name), start..end, args);
            }
            Mark::Step { peer, side, bytes, start, end, .. } => {
                let track = Track::Segments(rank(peer), side);
                self.slice((track, "segment"), start..end, format_args!(r#""bytes":{bytes}"#));
            }
            Mark::Held { peer, skips, is_forced, at } => {
                let (peer, thread) = (rank(peer), self.lane(Track::Calls, None));
                let name = if is_forced { "forced send" } else { "skipped" };
                let args = format!(r#""peer":{peer},"skips":{skips}"#);
                self.event(("i", name), at, format_args!(r#""tid":{thread},"s":"t","#), args);
            }
            Mark::Budget { bytes, at } => {
                self.event(("C", "budget"), at, "", format_args!(r#""bytes":{bytes}"#));
            }
        }
    }

    fn slice(&mut self, (track, name): (Track, &str), time: Span, args: impl Display) {
        let (start, length) = (time.start, Microseconds(time.end.since(time.start)));
        let thread = self.lane(track, Some(time));
        self.event(("X", name), start, format_args!(r#""tid":{thread},"dur":{length},"#), args);
    }

    /// No text here comes from outside, so none needs escaping.
    fn event(&mut self, kind: (&str, &str), at: Time, fields: impl Display, args: impl Display) {
        let ((phase, name), pid) = (kind, self.process);
        let at = Microseconds(at.unix().saturating_sub(self.origin));
        let _ = write!(
            self.text,
            ",\n{{\"ph\":\"{phase}\",\"name\":\"{name}\",\"pid\":{pid},\"ts\":{at},{fields}\"args\":{{{args}}}}}"
        );
    }

    /// The first of the track's threads that is free for `time`.
    fn lane(&mut self, track: Track, time: Option<Span>) -> u64 {
        let lanes = self.lanes.entry(track).or_default();
        let is_free = |end: Time| time.as_ref().is_none_or(|time| end <= time.start);
        let index = lanes.iter().position(|&(_, end)| is_free(end)).unwrap_or_else(|| {
            self.threads += 1;
            lanes.push((self.threads, Time::default()));
            let args = json!({"name": track.to_string()});
            let (pid, tid) = (self.process, self.threads);
            let named =
                json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": args});
            let _ = write!(self.text, ",\n{named}");
            lanes.len() - 1
        });
        if let Some(time) = time {
            lanes[index].1 = time.end;
        }
        lanes[index].0
    }

    fn write(&mut self) -> io::Result<()> {
        let Some(file) = self.file.as_ref().map(CheckedFd::get).transpose()? else { return Ok(()) };
        let len = self.text.len() as u64;
        if self.written + len > MOST_BYTES {
            return Err(io::Error::other(format!("it has reached {} MiB", MOST_BYTES >> 20)));
        }
        self.text.push_str(END);
        if let Err(cause) = file.write_all_at(self.text.as_bytes(), self.written) {
            // On a full disk, what was there before still has its room.
            let _ = file.set_len(self.written + END.len() as u64);
            let _ = file.write_all_at(END.as_bytes(), self.written);
            return Err(cause);
        }
        self.written += len;
        self.text.clear();
        Ok(())
    }

    fn fail(&mut self, cause: io::Error) {
        warn(format_args!("SIDESTEP_TRACE: nothing more is written to {:?}: {cause}", self.path));
        (self.file, self.text) = (None, String::new());
    }
}

/// Keeps the further ranks of a larger job out of an earlier job's folder.
fn holds_another_job(folder: &Path, own: &str) -> bool {
    let Ok(file) = runs::peek(&folder.join("trace-0.json")) else { return false };
    let lines = BufReader::new(file.take(4096)).lines();
    let first = lines.map_while(Result::ok).nth(1).unwrap_or_default();
    let first = serde_json::from_str::<Value>(first.trim_end_matches(','));
    first.is_ok_and(|event| event["args"]["job"] != own)
}

type Span = std::ops::Range<Time>;

impl Display for Track {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (peer, side, what) = match *self {
            Self::Calls => return f.write_str("calls"),
            Self::Blocks(peer, side) => (peer, side, ""),
            Self::Segments(peer, side) => (peer, side, ", segments"),
        };
        write!(f, "{} rank {peer}{what}", if side == Side::Send { "to" } else { "from" })
    }
}

struct Microseconds(u64);

impl Display for Microseconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(path: PathBuf) -> Vec<Value> {
        serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
    }

    #[test]
    fn the_file_is_whole_after_every_write_and_overlaps_get_lanes() {
        let folder = tempfile::tempdir().unwrap();
        let file = TimelineFile {
            directory: folder.path().join("new"),
            world_rank: Some(3),
            job: "a".into(),
        };
        let (mut timeline, now) = (Timeline::create(&file), Time::now().0);
        assert_eq!(read(file.directory.join("trace-3.json")).len(), 1);

        let mut batch = Batch::default();
        for (start, end) in [(0, 1500), (700, 2000), (1500, 1600)] {
            let (start, end, side) = (Time(now + start), Time(now + end), Side::Send);
            batch.mark(Mark::Step { peer: 1, side, is_round_trip: true, bytes: 9, start, end });
        }
        batch.mark(Mark::Held { peer: 1, skips: 5, is_forced: true, at: Time(now) });
        timeline.add(&Identity { world_ranks: vec![3, 8], ..Identity::default() }, &batch);
        let events = read(file.directory.join("trace-3.json"));
        let slices = events.iter().filter(|event| event["ph"] == "X");
        let slices: Vec<_> = slices.map(|it| json!([it["tid"], it["dur"]])).collect();
        assert_eq!(slices, [json!([1, 1.5]), json!([2, 1.3]), json!([1, 0.1])]);
        assert_eq!(events[1]["args"]["name"], "to rank 8, segments");
        assert_eq!(events.last().unwrap()["args"], json!({"peer": 8, "skips": 5}));

        Timeline::create(&file);
        assert_eq!(read(file.directory.join("trace-3.json")), events);
        assert_eq!(read(file.directory.join("run-2/trace-3.json")).len(), 1);
    }

    #[test]
    fn a_larger_job_keeps_its_files_together() {
        let folder = tempfile::tempdir().unwrap();
        for (job, rank) in [("small", 0), ("large", 1), ("large", 0), ("large", 2)] {
            let (directory, job) = (folder.path().into(), job.into());
            Timeline::create(&TimelineFile { directory, world_rank: Some(rank), job });
        }
        assert_eq!(folder.path().join("run-2").read_dir().unwrap().count(), 3);
    }
}
