//! UCP bindings, loaded at run time. Published ones wrap UCX 1.4 or build their own, and users need
//! their site's.
//!
//! [`Api::new`] opens a library by name, normally [`LIBRARY`]. The `regenerate` script beside this
//! crate's manifest writes the bindings; UCX's own `ucp.h` documents them.

#[allow(missing_docs, non_camel_case_types, non_snake_case, non_upper_case_globals)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;

pub use bindings::*;

/// The name under which every UCX 1.x installs UCP.
pub const LIBRARY: &str = "libucp.so.0";
