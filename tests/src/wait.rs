//! Waiting for events, with a deadline that only a broken run reaches.

use std::future::Future;
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use tokio::runtime::{self, Runtime};

/// How long a wait lasts at most: 60 s, or `OFFRAMP_TEST_PATIENCE` seconds.
pub fn patience() -> Duration {
    let seconds = std::env::var("OFFRAMP_TEST_PATIENCE")
        .map_or(60, |text| text.parse().expect("OFFRAMP_TEST_PATIENCE is a number of seconds"));
    Duration::from_secs(seconds)
}

/// Waits until `condition` holds.
#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    some(what, || condition().then_some(()));
}

/// Waits until `probe` finds something.
#[track_caller]
pub fn some<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    within(patience(), what, probe)
}

/// Like [`some`], for what is known to take longer than [`patience`].
#[track_caller]
pub fn within<T>(limit: Duration, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        let probing = Instant::now();
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < limit, "waited {limit:?} in vain for {what}");
        // A costly probe, such as one that starts a process, leaves most of the CPU to the others.
        let pause = probing.elapsed() * 3;
        thread::sleep(pause.clamp(Duration::from_millis(10), Duration::from_millis(400)));
    }
}

/// Checks that `condition` holds throughout `span`: for what must *not* happen, which has no event.
#[track_caller]
pub fn throughout(span: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    loop {
        assert!(condition(), "after {:?} it is no longer true that {what}", start.elapsed());
        if start.elapsed() >= span {
            return;
        }
        thread::sleep(Duration::from_millis(100));
    }
}

/// Runs a client that exists only in async form.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(background_runtime);
    RUNTIME.block_on(future)
}

/// A runtime that works while the test blocks. Dropping it closes all of its sockets.
pub(crate) fn background_runtime() -> Runtime {
    runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}
