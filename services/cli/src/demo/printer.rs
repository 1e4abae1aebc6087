//! Prints the demo's output. Lines are never redrawn, so they read the same in a terminal and in a
//! file.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use offramp_admin::count;
use offramp_protocol::status::QueueStatus;
use offramp_runtime::CancellationToken;

const BAR_CELLS: usize = 20;
const MESSAGES_PER_CELL: u64 = 200;

// These are ANSI codes for text styles.
const BOLD: &str = "1";
const DIM: &str = "2";
const GREEN: &str = "32";
const CYAN: &str = "36";

/// What a line is about.
#[derive(Clone, Copy)]
pub enum EventTag {
    Produce,
    Urgent,
    Tenant,
    Failed,
    Retry,
    Dead,
    Delay,
    Nats,
    Scaler,
    Yours,
}

#[derive(Clone)]
pub struct DemoPrinter {
    began: Arc<OnceLock<Instant>>,
    has_colour: bool,
    stop: CancellationToken,
}

impl DemoPrinter {
    /// Cancels `stop` when nobody reads any more, as after `| head`, so that the demo cleans up.
    pub fn new(stop: CancellationToken) -> Self {
        let has_colour = io::stdout().is_terminal()
            && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Self { began: Arc::default(), has_colour, stop }
    }

    pub fn start_clock(&self) {
        self.began.get_or_init(Instant::now);
    }

    pub fn plain(&self, text: impl Display) {
        if writeln!(io::stdout(), "{text}").is_err() {
            self.stop.cancel();
        }
    }

    pub fn heading(&self, text: &str) {
        self.plain(self.paint(BOLD, text));
    }

    pub fn event(&self, tag: EventTag, text: impl Display) {
        let (name, colour) = match tag {
            EventTag::Produce => ("produce", BOLD),
            EventTag::Urgent => ("urgent", "1;35"),
            EventTag::Tenant => ("tenant", "1;35"),
            EventTag::Failed => ("failure", "1;33"),
            EventTag::Retry => ("retry", "1;32"),
            EventTag::Dead => ("dead", "1;31"),
            EventTag::Delay => ("delay", "1;34"),
            EventTag::Nats => ("NATS", "1;36"),
            EventTag::Scaler => ("scaler", "1;36"),
            EventTag::Yours => ("yours", "1;32"),
        };
        self.plain(format_args!(
            "{}  {} {text}",
            self.clock(),
            self.paint(colour, format!("{name:<8}"))
        ));
    }

    /// The backlog as a bar: solid for what is ready in Redis, shaded for what is still in Kafka.
    pub fn row(&self, status: &QueueStatus, done_per_second: f64) {
        let cells =
            |messages: u64| ((messages + MESSAGES_PER_CELL * 3 / 4) / MESSAGES_PER_CELL) as usize;
        let waiting =
            status.unread.map(|unread| unread + status.set_aside_runnable() + status.ready);
        let all = cells(waiting.unwrap_or(status.ready)).min(BAR_CELLS);
        let ready = cells(status.ready).min(all);
        let bar = self.paint(CYAN, "█".repeat(ready) + &"▒".repeat(all - ready))
            + &self.paint(DIM, "·".repeat(BAR_CELLS - all));
        let figures = format!(
            "{:>5} waiting {done_per_second:>4.0} done/s {} {}",
            waiting.map_or("?".to_owned(), count),
            status.workers,
            if status.workers == 1 { "worker " } else { "workers" },
        );
        let workers = self.paint(GREEN, "●".repeat(status.workers.min(10) as usize));
        let paused = if status.paused { " paused" } else { "" };
        let line = format!(
            "{}{:11}{bar} {} {workers}{paused}",
            self.clock(),
            "",
            self.paint(DIM, figures)
        );
        self.plain(line.trim_end());
    }

    fn clock(&self) -> String {
        let seconds = self.began.get().map_or(0.0, |began| began.elapsed().as_secs_f64());
        self.paint(DIM, format!("{seconds:>6.1}s"))
    }

    fn paint(&self, code: &str, text: impl Display) -> String {
        if self.has_colour { format!("\x1b[{code}m{text}\x1b[0m") } else { text.to_string() }
    }
}

pub fn time(duration: Duration) -> String {
    match duration.as_millis() {
        millis @ ..1000 => format!("{millis} ms"),
        _ => format!("{:.1} s", duration.as_secs_f64()),
    }
}
