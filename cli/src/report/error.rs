//! Why there are no findings to show.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("cannot read the directory {0:?}: {1}")]
    Directory(PathBuf, io::Error),
    #[error("{0:?} is a file; give the directory that holds all the ranks' reports")]
    NotADirectory(PathBuf),
    #[error("{0:?} holds no rank-N.json; run the job with SIDESTEP_REPORT set to a directory")]
    NoReports(PathBuf),
    #[error("no report in {0:?} can be read: {1}")]
    NoneReadable(PathBuf, String),
    #[error("--job {0}: the jobs in this directory are numbered from 1 to {1}")]
    NoSuchJob(usize, usize),
    #[error("--html {0:?} is the name of a rank's report")]
    PageOverReport(PathBuf),
    #[error("cannot write {0:?}: {1}")]
    Page(PathBuf, io::Error),
}
