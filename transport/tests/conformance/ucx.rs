//! What only UCX could get wrong: it is a large library, loaded into someone else's process.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs, thread};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, WaitOptions, waitpid};
use sidestep_transport::ucx::Ucx;
use sidestep_transport::{Await, Transport};
use sidestep_ucx_sys::{Api, LIBRARY, UCP_FEATURE_AM, UCP_PARAM_FIELD_FEATURES, ucp_params_t};

use crate::connecting::assert_works;
use crate::leaving::{SILENCE, assert_lost, watch, with_peer};
use crate::node::{Allocator, Pair, Subject, ordinary_memory};

pub(crate) fn open() -> (Box<dyn Transport>, Allocator) {
    (Box::new(Ucx::open().unwrap()), ordinary_memory())
}

fn threads() -> Vec<String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    tasks.map(|task| task.unwrap().path().display().to_string()).collect()
}

fn blocks(thread: &str, signal: i32) -> bool {
    let status = fs::read_to_string(format!("{thread}/status")).unwrap();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
    u64::from_str_radix(mask.trim(), 16).unwrap() >> (signal - 1) & 1 == 1
}

fn signal_stack() -> (usize, usize) {
    // SAFETY: zeroes are a valid `stack_t`, and without a new stack the call only reads.
    unsafe {
        let mut stack: libc::stack_t = std::mem::zeroed();
        libc::sigaltstack(std::ptr::null(), &mut stack);
        (stack.ss_sp.addr(), stack.ss_size)
    }
}

/// UCX hooks these by redirecting their callers, or by writing over their first instructions.
fn allocator_code() -> [(usize, [u8; 16]); 4] {
    let functions =
        [libc::mmap as *const (), libc::munmap as _, libc::madvise as _, libc::brk as _];
    // SAFETY: code is readable, and each function has more after its start than this.
    functions.map(|start| (start.addr(), unsafe { start.cast::<[u8; 16]>().read_volatile() }))
}

/// What `work` writes to `descriptor`, through C's streams too.
fn captured(descriptor: i32, work: impl FnOnce()) -> String {
    let file = File::from(memfd_create("captured", MemfdFlags::empty()).unwrap());
    // SAFETY: the descriptor is put back as it was, and null flushes every stream.
    unsafe {
        let before = libc::dup(descriptor);
        libc::dup2(file.as_raw_fd(), descriptor);
        work();
        libc::fflush(std::ptr::null_mut());
        libc::dup2(before, descriptor);
    }
    fs::read_to_string(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap()
}

pub(crate) fn our_complaints_go_to_stderr_and_the_hosts_stay_on_stdout(_: &Subject) {
    // SAFETY: the case has its process to itself, and no other thread reads the environment.
    unsafe { env::set_var("UCX_NET_DEVICES", "lo,absent0") };
    // SAFETY: the bindings are this library's.
    let host = unsafe { Api::new(LIBRARY) }.unwrap();
    let ours = captured(2, || drop(Ucx::open().unwrap()));
    assert_eq!(ours.matches("UCX WARN network device 'absent0'").count(), 1, "{ours}");

    let params = ucp_params_t {
        field_mask: UCP_PARAM_FIELD_FEATURES.into(),
        features: UCP_FEATURE_AM.into(),
        ..Default::default()
    };
    let theirs = captured(1, || {
        // SAFETY: the mask names the field that is set, and null asks for the usual settings.
        unsafe {
            (host.ucp_init_version)(1, 13, &params, std::ptr::null(), &mut std::ptr::null_mut())
        };
    });
    assert!(theirs.contains("UCX  WARN  network device 'absent0'"), "{theirs}");
}

pub(crate) fn the_process_is_left_as_it_was(subject: &Subject) {
    let handler = |signal| {
        // SAFETY: zeroes are a valid `sigaction`, and without a new action the call only reads.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction
        }
    };
    let handlers = || Vec::from_iter((1..32).map(handler));
    let (old_handlers, old_threads) = (handlers(), threads());
    let (old_stack, old_code) = (signal_stack(), allocator_code());
    // A site may set it for the sake of its MPI.
    // SAFETY: the case has its process to itself, and no other thread reads the environment.
    unsafe { env::set_var("UCX_HANDLE_ERRORS", "bt") };
    let old_environment = Vec::from_iter(env::vars_os());

    let mut pair = Pair::new(subject, 1 << 20);
    assert_works(&mut pair, 1);
    assert_eq!(handlers(), old_handlers);
    assert_eq!(signal_stack(), old_stack);
    assert!(allocator_code() == old_code, "UCX has hooked libc");
    assert!(env::vars_os().eq(old_environment), "the environment has changed");
    assert!(!blocks("/proc/thread-self", libc::SIGTERM));
    let new_threads = Vec::from_iter(threads().into_iter().filter(|id| !old_threads.contains(id)));
    assert!(!new_threads.is_empty() && new_threads.iter().all(|id| blocks(id, libc::SIGTERM)));
}

/// A library that the program loads later may want the hooks that we did without.
pub(crate) fn a_later_user_of_ucx_still_gets_its_memory_hooks(_: &Subject) {
    const UCM_EVENT_VM_UNMAPPED: i32 = 1 << 17;
    static UNMAPPINGS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: i32, _: *mut (), _: *mut ()) {
        UNMAPPINGS.fetch_add(1, Ordering::SeqCst);
    }
    type Handler = extern "C" fn(i32, *mut (), *mut ());
    type SetHandler = unsafe extern "C" fn(i32, i32, Handler, usize) -> i8;
    drop(Ucx::open().unwrap());
    // SAFETY: the type is that of `ucm/api/ucm.h`, and the transport keeps the library loaded.
    let status = unsafe {
        let ucm = libloading::Library::new("libucm.so.0").unwrap();
        ucm.get::<SetHandler>(b"ucm_set_event_handler").unwrap()(UCM_EVENT_VM_UNMAPPED, 0, count, 0)
    };
    let before = UNMAPPINGS.load(Ordering::SeqCst);
    drop(std::hint::black_box(vec![0_u8; 64 << 20]));
    assert!(status == 0 && UNMAPPINGS.load(Ordering::SeqCst) > before, "{status}");
}

pub(crate) fn a_forked_child_leaves_the_links_alone(subject: &Subject) {
    let mut pair = Pair::new(subject, 4096);
    assert_works(&mut pair, 1);
    // SAFETY: the child only drops the transports and exits.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        drop(pair);
        // SAFETY: it ends the process.
        unsafe { libc::exit(0) }
    };
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
    assert_works(&mut pair, 2);
    pair.origin.transport.check(pair.window.link).unwrap();
}

/// Moves this thread, and the threads and processes that it starts, to a loopback of their own.
fn enter_network_namespace() {
    // SAFETY: it takes no pointer, and changes only this thread's network.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
    run("ip link set lo up");
}

fn run(line: &str) {
    let (program, arguments) = line.split_once(' ').unwrap();
    assert!(Command::new(program).args(arguments.split(' ')).status().unwrap().success());
}

pub(crate) fn a_tcp_path_that_goes_silent_is_lost(subject: &Subject) {
    // UCX takes the process's namespace from its first thread.
    if env::var_os("CONFORMANCE_ALONE").is_none() {
        enter_network_namespace();
        let mut again = Command::new(env::current_exe().unwrap());
        // The guest sets it, and UCX warns of a variable that no transport takes.
        again.env_remove("UCX_UD_VERBS_ETH_DGID_CHECK");
        panic!("{}", again.args(env::args_os().skip(1)).env("CONFORMANCE_ALONE", "1").exec());
    }
    let (mut node, local, window, _peer) = with_peer(subject);
    run("tc qdisc add dev lo root blackhole");
    node.expects_failures = true;
    node.post(window.link, window.put(0, &local, 0, 8), None, Await::Remote);
    watch(&mut node, window.link, SILENCE).unwrap();
    assert_lost(&mut node, window.link);
    node.finish();
    assert_eq!(node.failures, 1);
}

pub(crate) fn network_namespaces_are_different_adapters(_: &Subject) {
    let outside = Ucx::open().unwrap().adapter();
    let inside = thread::spawn(|| {
        enter_network_namespace();
        Ucx::open().unwrap().adapter()
    });
    let inside = inside.join().unwrap();
    assert!(inside.starts_with("lo ") && outside.starts_with("lo "));
    assert_ne!(inside, outside);
}
