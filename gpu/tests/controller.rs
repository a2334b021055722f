//! The controller on a real GPU with green contexts and at least 32 SMs. Run with `--ignored`.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_void};
use std::process::{self, Command};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{env, fs, mem, ptr, thread};

use cudarc::driver::sys;
use serde_json::Value;
use sidestep_gpu::{
    Controller, ControllerError, ControllerOptions, Device, Error, Placement, Role, ShareOptions,
    Stream, SwitchSync, Trace,
};

const TRACE: &str = "step,num_sms\n0,8\n1,24\n2,16\n";
const BLOCKS: usize = 512;

/// Each block spins for `nanos`, then writes its SM, its start and its end.
const PROBE: &CStr = c"
.version 7.0
.target sm_70
.address_size 64
.visible .entry probe(.param .u64 out, .param .u64 nanos) {
    .reg .pred more;
    .reg .u32 id;
    .reg .u64 slot, start, now, until, sm;
    ld.param.u64 slot, [out];
    ld.param.u64 until, [nanos];
    mov.u64 start, %globaltimer;
    add.u64 until, until, start;
spin:
    mov.u64 now, %globaltimer;
    setp.lt.u64 more, now, until;
    @more bra spin;
    mov.u32 id, %ctaid.x;
    mad.wide.u32 slot, id, 24, slot;
    mov.u32 id, %smid;
    cvt.u64.u32 sm, id;
    st.u64 [slot], sm;
    st.u64 [slot+8], start;
    st.u64 [slot+16], now;
    ret;
}";

/// The kernel, and memory for one launch's results. Neither is ever freed.
struct Probe {
    kernel: sys::CUkernel,
    results: sys::CUdeviceptr,
}

impl Probe {
    fn new(device: &Device) -> Self {
        let _current = device.enter().unwrap();
        let (mut library, mut kernel, mut results) = (ptr::null_mut(), ptr::null_mut(), 0);
        let code = PROBE.as_ptr().cast();
        // SAFETY: the strings end in NUL, there are no options, and the rest are outputs.
        unsafe {
            use ptr::null_mut as none;
            sys::cuLibraryLoadData(&mut library, code, none(), none(), 0, none(), none(), 0)
                .result()
                .unwrap();
            sys::cuLibraryGetKernel(&mut kernel, library, c"probe".as_ptr()).result().unwrap();
            sys::cuMemAlloc_v2(&mut results, BLOCKS * 24).result().unwrap();
        }
        // The first launch loads the kernel, which may wait for other work.
        let (probe, stream) = (Self { kernel, results }, device.stream().unwrap());
        probe.launch(&stream, 1, 0);
        stream.synchronize().unwrap();
        probe
    }

    fn launch(&self, stream: &Stream, blocks: usize, micros: u64) {
        let mut values = [self.results, micros * 1000];
        let mut arguments = values.each_mut().map(|value| ptr::from_mut(value).cast::<c_void>());
        let (kernel, stream) = (self.kernel.cast(), stream.as_raw().cast());
        let (blocks, arguments) = (blocks.min(BLOCKS) as u32, arguments.as_mut_ptr());
        // SAFETY: those are the kernel's arguments, and `results` has room for every block.
        unsafe {
            sys::cuLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                256,
                1,
                1,
                0,
                stream,
                arguments,
                ptr::null_mut(),
            )
        }
        .result()
        .unwrap();
    }

    /// Each block's SM, start and end. The launch must be over.
    fn results(&self, device: &Device) -> [[u64; 3]; BLOCKS] {
        let _current = device.enter().unwrap();
        let mut results = [[0; 3]; BLOCKS];
        // SAFETY: both sides have that many bytes.
        unsafe { sys::cuMemcpyDtoH_v2(results.as_mut_ptr().cast(), self.results, BLOCKS * 24) }
            .result()
            .unwrap();
        results
    }

    fn sms_used(&self, controller: &mut Controller, role: Role) -> BTreeSet<u64> {
        let work = |stream: &Stream| {
            self.launch(stream, BLOCKS, 500);
            stream.synchronize().unwrap();
            self.results(stream.device()).iter().map(|block| block[0]).collect()
        };
        controller.run(role, "probe", &[BLOCKS as u64], work).unwrap()
    }
}

/// Runs one test at a time, and ends the process if it hangs.
fn on_gpu(test: impl FnOnce(&Device)) {
    static GPU: Mutex<()> = Mutex::new(());
    let _alone = GPU.lock().unwrap_or_else(PoisonError::into_inner);
    let (_running, ended) = mpsc::channel::<()>();
    thread::spawn(move || {
        if ended.recv_timeout(Duration::from_secs(30)) == Err(RecvTimeoutError::Timeout) {
            process::abort();
        }
    });
    test(&Device::open(0).unwrap());
}

fn options() -> ControllerOptions {
    let share = ShareOptions { strict: true, ..Default::default() };
    ControllerOptions { trace: Some(Trace::parse(TRACE).unwrap()), share, ..Default::default() }
}

fn current_context() -> sys::CUcontext {
    let mut context = ptr::null_mut();
    // SAFETY: the pointer is to the output.
    unsafe { sys::cuCtxGetCurrent(&mut context) }.result().unwrap();
    context
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_and_the_log_follow_the_trace() {
    on_gpu(|device| {
        let (probe, log) = (Probe::new(device), tempfile::NamedTempFile::new().unwrap());
        let mut controller = Controller::new(device, &options()).unwrap();
        controller.log_operations(log.reopen().unwrap()).unwrap();
        let used = [(); 4].map(|()| probe.sms_used(&mut controller, Role::Send).len());
        assert_eq!((used, controller.switch_count()), ([8, 24, 16, 16], 3));
        controller.close().unwrap();
        let text = fs::read_to_string(log).unwrap();
        assert_eq!(text.lines().count(), 4);
        let mut previous_end = 0.0;
        for (line, sms) in text.lines().zip(used) {
            let record: Value = serde_json::from_str(line).unwrap();
            let time = |key: &str| record[key].as_f64().unwrap();
            assert_eq!(record["sm_count"], sms);
            assert!(
                time("duration_us") >= 450.0 && time("start_us") >= previous_end - 2.0,
                "{text}"
            );
            previous_end = time("end_us");
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn work_is_ordered_across_a_switch() {
    on_gpu(|device| {
        let (slow, quick) = (Probe::new(device), Probe::new(device));
        let ordered = |switch_sync, role| {
            let options = ControllerOptions { switch_sync, ..options() };
            let mut controller = Controller::new(device, &options).unwrap();
            for step in [0, 1] {
                quick.sms_used(&mut controller.step_scope(step).unwrap(), role);
            }
            for (step, probe, micros) in [(0, &slow, 50_000), (1, &quick, 0)] {
                let mut scope = controller.step_scope(step).unwrap();
                scope.run(role, "", &[], |stream| probe.launch(stream, 1, micros)).unwrap();
            }
            controller.close().unwrap();
            quick.results(device)[0][1] >= slow.results(device)[0][2]
        };
        for sync in [SwitchSync::EventChain, SwitchSync::StreamSync] {
            assert_eq!(Role::ALL.map(|role| ordered(sync, role)), [true; 4], "{sync:?}");
        }
        let by_chance = Role::ALL.into_iter().all(|role| ordered(SwitchSync::None, role));
        assert!(!by_chance, "the kernels never overlap, so this test shows nothing");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_scope_restores_the_context_and_the_sm_count() {
    on_gpu(|device| {
        let probe = Probe::new(device);
        let mut controller = Controller::new(device, &options()).unwrap();
        for _primary in [None, Some(())].into_iter().map(|on| on.map(|()| device.enter().unwrap()))
        {
            let before = (current_context(), controller.sm_count());
            let mut outer = controller.step_scope(0).unwrap();
            let in_outer = current_context();
            let inner = outer.step_scope(1).unwrap();
            assert_eq!(BTreeSet::from([before.0, in_outer, current_context()]).len(), 3);
            drop(inner);
            assert_eq!(probe.sms_used(&mut outer, Role::Compute).len(), 8);
            assert_eq!(current_context(), in_outer);
            drop(outer);
            assert_eq!((current_context(), controller.sm_count()), before);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn shares_are_disjoint_and_so_is_compute_kept_apart() {
    on_gpu(|device| {
        let probe = Probe::new(device);
        let share = |index| {
            let share = ShareOptions { shares: 2, index, ..options().share };
            Controller::new(device, &ControllerOptions { share, ..Default::default() })
        };
        let [first, second] =
            [0, 1].map(|index| probe.sms_used(&mut share(index).unwrap(), Role::Dp));
        assert!(first.len() == second.len() && first.is_disjoint(&second), "{first:?} {second:?}");
        assert!(matches!(share(2), Err(ControllerError::Gpu(Error::NoSuchShare { .. }))));

        let options = ControllerOptions { placement: Placement::ComputeApart, ..options() };
        let mut controller = Controller::new(device, &options).unwrap();
        controller.activate_for_step(2).unwrap();
        let [send, compute] =
            [Role::Send, Role::Compute].map(|role| probe.sms_used(&mut controller, role));
        assert!(send.len() == 16 && send.is_disjoint(&compute), "{send:?} {compute:?}");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_off_backend_ignores_the_trace() {
    on_gpu(|device| {
        let options = ControllerOptions { enabled: false, ..options() };
        let mut controller = Controller::new(device, &options).unwrap();
        assert_eq!(controller.activate_for_step(0).unwrap(), 0);
        assert!(Probe::new(device).sms_used(&mut controller, Role::Send).len() > 24);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_hundred_controllers_are_made_and_closed() {
    on_gpu(|device| {
        let probe = Probe::new(device);
        for _ in 0..100 {
            let mut controller = Controller::new(device, &options()).unwrap();
            assert_eq!(probe.sms_used(&mut controller, Role::Send).len(), 8);
            controller.close().unwrap();
            controller.close().unwrap();
            assert!(matches!(controller.stream(Role::Send), Err(ControllerError::Closed)));
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_process_exits_cleanly_with_and_without_close() {
    const ENDING: &str = "CONTROLLER_TEST_ENDING";
    on_gpu(|device| {
        let Ok(ending) = env::var(ENDING) else {
            for ending in ["close", "drop", "forget", "exit"] {
                let name = "a_process_exits_cleanly_with_and_without_close";
                let mut child = Command::new(env::current_exe().unwrap());
                let output = child
                    .args(["--ignored", "--exact", name])
                    .env(ENDING, ending)
                    .output()
                    .unwrap();
                let ran = String::from_utf8_lossy(&output.stdout).contains("running 1 test");
                assert!(output.status.success() && ran, "{ending}: {output:?}");
            }
            return;
        };
        let probe = Probe::new(device);
        let mut controller = Controller::new(device, &options()).unwrap();
        controller.log_operations(std::io::sink()).unwrap();
        let mut scope = controller.step_scope(0).unwrap();
        scope.run(Role::Send, "", &[], |stream| probe.launch(stream, 8, 50_000)).unwrap();
        if ending == "exit" {
            process::exit(0);
        }
        drop(scope);
        match ending.as_str() {
            "close" => controller.close().unwrap(),
            "forget" => mem::forget(controller),
            _ => drop(controller),
        }
    });
}
