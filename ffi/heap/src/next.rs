//! The definitions that ours hide.

use std::ffi::{CStr, c_int, c_void};
use std::mem::{self, MaybeUninit};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

type Block = *mut c_void;
pub(crate) type Handler = Option<unsafe extern "C" fn()>;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(crate) struct Next {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            /// Any other allocator is the program's choice, and gets every block.
            pub is_glibc: bool,
        }

        fn find_all() -> Next {
            Next {
                // SAFETY: glibc defines each, with this type.
                $($name: unsafe {
                    let name = CStr::from_bytes_with_nul_unchecked(concat!(stringify!($name), "\0").as_bytes());
                    mem::transmute::<Block, unsafe extern "C" fn($($argument),*) $(-> $result)?>(find(name))
                },)*
                is_glibc: object_of(find(c"malloc")) == object_of(find(c"gnu_get_libc_version")),
            }
        }
    };
}

functions! {
    malloc(usize) -> Block;
    calloc(usize, usize) -> Block;
    realloc(Block, usize) -> Block;
    free(Block);
    memalign(usize, usize) -> Block;
    aligned_alloc(usize, usize) -> Block;
    posix_memalign(*mut Block, usize, usize) -> c_int;
    valloc(usize) -> Block;
    pvalloc(usize) -> Block;
    malloc_usable_size(Block) -> usize;
    malloc_trim(usize) -> c_int;
    pthread_attr_setstack(Block, Block, usize) -> c_int;
    fork() -> libc::pid_t;
    __register_atfork(Handler, Handler, Handler, *mut c_void) -> c_int;
}

static NEXT: OnceLock<Next> = OnceLock::new();

/// `None` within the first call, in which `dlsym` asks for memory before glibc 2.34, and does without.
#[inline(always)]
pub(crate) fn next() -> Option<&'static Next> {
    NEXT.get().or_else(first)
}

/// There is one thread yet, since starting another allocates.
#[cold]
fn first() -> Option<&'static Next> {
    static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
    (!HAS_BEGUN.swap(true, Ordering::Relaxed)).then(|| NEXT.get_or_init(find_all))
}

fn find(name: &CStr) -> Block {
    // SAFETY: the name is a C string.
    unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }
}

fn object_of(symbol: Block) -> Block {
    let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: it fills the record, or leaves its zeroes.
    unsafe {
        libc::dladdr(symbol, found.as_mut_ptr());
        found.assume_init().dli_fbase
    }
}
