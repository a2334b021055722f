//! `MPI_Request_get_status` and its forms for arrays.
//!
//! They change nothing, so threads may share their requests and arrays. The host answers, about a
//! copy in which each of ours has given way to a request of its own in the same state.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Mutex;

use sidestep::raw::util::lock;

use super::{complete, table};
use crate::host::abi::{Handle, SUCCESS, Status};
use crate::job::Job;
use crate::next::Next;

/// Which requests a function asks about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum About {
    One,
    All,
    Any,
    Some,
}

/// # Safety
/// The words are those of the program's call of `next`, which is of that kind.
#[inline(never)]
pub(crate) unsafe fn look(words: &[usize], about: About, next: &Next) -> c_int {
    /// Held while exchanges are borrowed.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

    // SAFETY: the array has that many requests, and its copy has room for them. Nothing but another
    // look may have one of them meanwhile. The host has checked and filled the answers that are read.
    unsafe {
        let Some(job @ Job { host, .. }) = Job::started() else { return next.call(words) };
        let count = if words[1] == 0 { 0 } else { (words[0] as c_int).max(0) as usize };
        let mut handles: Vec<Handle> = match about {
            About::One => vec![host.family.handle(words[0])],
            _ => (0..count).map(|index| host.handle_at(words[1], index)).collect(),
        };
        let mut own = Vec::new();
        table::find(handles.iter().copied(), |index, _, it| own.push((index, NonNull::from(it))));
        if own.is_empty() {
            return next.call(words);
        }
        let (turn, mut ended, mut errors) = (lock(&ONE_AT_A_TIME), None, Vec::new());
        for (index, exchange) in own.into_iter().map(|(index, mut it)| (index, it.as_mut())) {
            match (exchange.advance(job, false), exchange.outcome()) {
                // Its handle is a receive that never ends.
                (false, _) => {}
                (true, None) => handles[index] = host.handles.request_null,
                (true, Some(code)) => {
                    ended = ended.or_else(|| table::ended_handle(job).ok());
                    handles[index] = ended.unwrap_or(handles[index]);
                    let error = || (index, (code, exchange.member.clone()));
                    errors.extend((code != SUCCESS).then(error));
                }
            }
        }
        drop(turn);

        let mut copy = host.family.repeated(host.handles.request_null, handles.len());
        let (array, mut asked) = (copy.as_mut_ptr() as usize, words.to_vec());
        handles.iter().enumerate().for_each(|(at, &it)| host.set_handle_at(array, at, it));
        match about {
            About::One => asked[0] = handles[0].0,
            _ => asked[1] = array,
        }
        let code = next.call(&asked);
        ended.map(|mut it| (host.functions.wait)(&mut it, &mut Status::default()));
        if errors.is_empty() || code != SUCCESS {
            return code;
        }

        let answer = |nth: usize, place| *(words[nth] as *const c_int).add(place) as usize;
        let told: Vec<usize> = match about {
            About::One => vec![0],
            About::All => (0..count).filter(|_| answer(2, 0) != 0).collect(),
            About::Any => vec![answer(2, 0)],
            About::Some => (0..answer(2, 0).min(count)).map(|place| answer(3, place)).collect(),
        };
        let place = |(index, error)| Some((told.iter().position(|&it| it == index)?, error));
        let errors = Vec::from_iter(errors.into_iter().filter_map(place));
        match (about, errors.first()) {
            (About::One | About::Any, Some((_, (code, member)))) => member.raise(*code),
            _ => complete::finish(job, (words[words.len() - 1], told.len()), code, errors),
        }
    }
}
