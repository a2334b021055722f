//! Flow control on a virtual clock.
