//! One-sided alltoall.
