//! Arithmetic that neither traps nor shows in the program's floating-point flags.
//!
//! Avoiding bad operands is not enough: the compiler may divide before the test that guards it.

/// Until it is dropped, this thread's floating-point traps are off. Its flags are then put back.
///
/// Rounding stays the program's, as its own reductions may run meanwhile, in the host MPI.
#[must_use]
pub struct QuietFloats(machine::State);

impl QuietFloats {
    #[inline(always)]
    pub fn enter() -> Self {
        Self(machine::hold())
    }
}

impl Drop for QuietFloats {
    #[inline(always)]
    fn drop(&mut self) {
        machine::restore(&self.0);
    }
}

/// `feholdexcept` would also save the x87 unit, which Rust does not use, in half a small call's time.
#[cfg(target_arch = "x86_64")]
mod machine {
    use std::arch::asm;

    pub(super) type State = u32;
    const MASKS: u32 = 0x3f << 7;

    #[inline(always)]
    pub(super) fn hold() -> u32 {
        let state = read();
        if state & MASKS != MASKS {
            write(state | MASKS);
        }
        state
    }

    #[inline(always)]
    pub(super) fn restore(&state: &u32) {
        if read() != state {
            write(state);
        }
    }

    #[inline(always)]
    fn read() -> u32 {
        let mut state = std::mem::MaybeUninit::uninit();
        // SAFETY: it stores four bytes.
        unsafe {
            asm!("stmxcsr [{}]", in(reg) state.as_mut_ptr(), options(nostack, preserves_flags));
            state.assume_init()
        }
    }

    #[cold]
    fn write(state: u32) {
        // SAFETY: the value came from the register, so its reserved bits are clear.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &state, options(nostack)) };
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod machine {
    pub(super) use crate::threads::FloatEnvironment as State;

    unsafe extern "C" {
        fn feholdexcept(state: *mut State) -> std::ffi::c_int;
    }

    pub(super) fn hold() -> State {
        let mut state = State::default();
        // SAFETY: `state` has room.
        unsafe { feholdexcept(&mut state) };
        state
    }

    pub(super) fn restore(state: &State) {
        // SAFETY: `feholdexcept` filled it.
        unsafe { crate::threads::fesetenv(state) };
    }
}
