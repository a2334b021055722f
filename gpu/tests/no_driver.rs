//! Asking for a GPU that is not there is an error that says so, with or without a driver.

use sidestep_gpu::{Device, Error};

#[test]
fn a_missing_gpu_is_an_error() {
    let error = Device::open(1000).unwrap_err();
    match Device::count() {
        Ok(count) => assert_eq!(error, Error::NoDevice { ordinal: 1000, count }),
        Err(cause) => assert_eq!(error, cause),
    }
    let text = error.to_string();
    assert!(text.contains("CUDA"), "{text}");
}

#[test]
fn asking_whether_cuda_has_started_does_not_panic() {
    assert!(!sidestep_gpu::raw::is_started() || Device::count().is_ok());
}
