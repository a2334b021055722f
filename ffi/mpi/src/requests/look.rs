//! `MPI_Request_get_status` and its forms for arrays.
//!
//! They change nothing, so threads may share their requests and arrays. The host answers, about a
//! copy in which each of ours has given way to a request of its own in the same state.

use std::ffi::c_int;
use std::sync::Mutex;

use sidestep::raw::util::lock;

use super::table;
use crate::host::abi::{Handle, SUCCESS, Status};
use crate::job::Job;
use crate::next::Next;

/// # Safety
/// The words are those of the program's call of `next`.
#[inline(never)]
pub(crate) unsafe fn look(words: &[usize], next: &Next) -> c_int {
    /// Held while exchanges are borrowed. They call the host only to copy on the private communicator.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

    // SAFETY: the array has that many requests, and its copy has room for them. Nothing but another
    // look may have one of them meanwhile.
    unsafe {
        let Some(job @ Job { host, .. }) = Job::started() else { return next.call(words) };
        let (mut words, is_one) = (words.to_vec(), words.len() == 3);
        let count = if words[1] == 0 { 0 } else { (words[0] as c_int).max(0) as usize };
        let mut handles: Vec<Handle> = match is_one {
            true => vec![host.family.handle(words[0])],
            false => (0..count).map(|index| host.handle_at(words[1], index)).collect(),
        };
        let (turn, mut own) = (lock(&ONE_AT_A_TIME), Vec::new());
        table::find(handles.iter().copied(), |index, _, exchange| own.push((index, exchange)));
        let (mut ended, mut error) = (None, None);
        // The handle of one that is running is a receive that never ends.
        own.retain_mut(|(_, exchange)| exchange.advance(job, false));
        for (index, exchange) in own {
            let Some(code) = exchange.outcome() else {
                handles[index] = host.handles.request_null;
                continue;
            };
            ended = ended.or_else(|| table::ended_handle(job).ok());
            handles[index] = ended.unwrap_or(handles[index]);
            error = error.or((code != SUCCESS).then(|| (code, exchange.member.clone())));
        }
        drop(turn);

        let mut copy = host.family.repeated(host.handles.request_null, handles.len());
        if is_one {
            words[0] = handles[0].0;
        } else if count > 0 {
            words[1] = copy.as_mut_ptr() as usize;
            handles.iter().enumerate().for_each(|(at, &it)| host.set_handle_at(words[1], at, it));
        }
        let code = next.call(&words);
        ended.map(|mut it| (host.functions.wait)(&mut it, &mut Status::default()));
        error.map_or(code, |(code, member)| member.raise(code))
    }
}
