//! UCP bindings, loaded at run time.
