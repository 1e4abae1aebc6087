//! Showing how far something long has come: a bar at a terminal, and otherwise a line now and then.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use offramp_admin::{Stride, count};

use crate::output;

/// What ends sooner than this shows nothing.
const QUIET: Duration = Duration::from_millis(500);
const LINE_INTERVAL: Duration = Duration::from_secs(5);

pub struct Meter {
    bar: ProgressBar,
    began: Instant,
    last_line: Mutex<Instant>,
}

impl Meter {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{bar:30} {human_pos}/{human_len}  {msg}");
        let bar = ProgressBar::no_length().with_style(style.expect("the template is fixed"));
        let began = Instant::now();
        Self { bar: bar.with_finish(ProgressFinish::AndClear), began, last_line: began.into() }
    }

    pub fn show(&self, Stride { doing, done, total }: Stride) {
        let mut last_line = self.last_line.lock().unwrap_or_else(PoisonError::into_inner);
        if !self.bar.is_hidden() && self.began.elapsed() >= QUIET {
            self.bar.set_length(total);
            self.bar.set_position(done);
            self.bar.set_message(doing);
        } else if last_line.elapsed() >= LINE_INTERVAL {
            *last_line = Instant::now();
            match total {
                0 => output::note(doing),
                _ => output::note(format_args!("{doing}: {} of {}", count(done), count(total))),
            }
        }
    }

    /// A line on standard error that does not tear the bar.
    pub fn note(&self, text: impl std::fmt::Display) {
        self.bar.suspend(|| output::note(text));
    }
}
