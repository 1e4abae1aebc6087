//! A writer for standard error that cannot block the services.
//!
//! A separate thread does the writing. If nothing reads standard error, the buffer fills, and
//! further lines are dropped and counted.

use std::io::{self, Write};
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use tracing::warn;

use crate::Counter;
use crate::health::lock;

const BUFFER_BYTES: usize = 128 << 10;
/// How long a full buffer may block a caller. A reader that is merely slow gets this long to catch
/// up, so that a burst of lines loses nothing.
const READER_TIMEOUT: Duration = Duration::from_millis(250);

/// This is a static because a process has one standard error. The global logger, the handlers'
/// output and [`crate::exit`] must all use one buffer, or their lines would be reordered or lost.
static WRITER: OnceLock<Writer> = OnceLock::new();

struct Writer {
    state: Mutex<OutputBuffer>,
    changed: Condvar,
    dropped: Counter,
}

#[derive(Default)]
struct OutputBuffer {
    waiting: Vec<u8>,
    /// When the thread began the write that it is in.
    writing_since: Option<Instant>,
}

/// Writes to standard error, without blocking once a service has started.
#[derive(Clone, Copy, Debug)]
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(writer) = WRITER.get() else { return io::stderr().write(bytes) };
        let mut state = writer.await_reader(|state| state.waiting.len() < BUFFER_BYTES);
        if state.waiting.len() < BUFFER_BYTES {
            state.waiting.extend_from_slice(bytes);
            writer.changed.notify_all();
        } else {
            writer.dropped.inc_by(bytes.iter().filter(|byte| **byte == b'\n').count() as u64);
        }
        Ok(bytes.len())
    }

    /// Waits until everything is written, unless nobody reads.
    fn flush(&mut self) -> io::Result<()> {
        let is_written =
            |state: &OutputBuffer| state.waiting.is_empty() && state.writing_since.is_none();
        drop(WRITER.get().map(|writer| writer.await_reader(is_written)));
        Ok(())
    }
}

/// Starts the writing thread. Only the first call in a process has an effect.
pub(crate) fn start(dropped: Counter) -> io::Result<()> {
    if WRITER.set(Writer { state: Mutex::default(), changed: Condvar::new(), dropped }).is_ok() {
        std::thread::Builder::new().name("stderr".to_owned()).spawn(|| WRITER.wait().run())?;
    }
    Ok(())
}

impl Writer {
    fn run(&self) {
        let (mut bytes, mut reported) = (Vec::new(), 0);
        loop {
            let idle = self.changed.wait_while(lock(&self.state), |state| state.waiting.is_empty());
            let mut state = idle.unwrap_or_else(PoisonError::into_inner);
            bytes.clear();
            std::mem::swap(&mut state.waiting, &mut bytes);
            state.writing_since = Some(Instant::now());
            drop(state);
            self.changed.notify_all();
            // There is nowhere to report that standard error is closed.
            let _ = io::stderr().write_all(&bytes);
            let mut state = lock(&self.state);
            state.writing_since = None;
            let has_room = state.waiting.len() < BUFFER_BYTES / 2;
            drop(state);
            self.changed.notify_all();
            let dropped = self.dropped.get();
            if has_room && dropped > reported {
                let lines = dropped - std::mem::replace(&mut reported, dropped);
                warn!(lines, "log lines were dropped, as nothing was reading standard error");
            }
        }
    }

    /// Waits until the state is as wanted, or the reader has proved too slow.
    fn await_reader(
        &self,
        is_wanted: impl Fn(&OutputBuffer) -> bool,
    ) -> std::sync::MutexGuard<'_, OutputBuffer> {
        let (mut state, began) = (lock(&self.state), Instant::now());
        while !is_wanted(&state)
            && let Some(left) =
                READER_TIMEOUT.checked_sub(state.writing_since.unwrap_or(began).elapsed())
        {
            state =
                self.changed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
        }
        state
    }
}
