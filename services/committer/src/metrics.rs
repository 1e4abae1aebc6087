//! The committer's metrics, for its rounds of commits and for dead letters.

use offramp_config::Queue;
use offramp_core::{Reason, Run, RunEntry};
use offramp_runtime::{Context, Counter, Gauge, Histogram};

const REASONS: [Reason; 5] =
    [Reason::Rejected, Reason::Exhausted, Reason::Crashed, Reason::Invalid, Reason::Unknown];

pub(crate) struct Metrics {
    letters: [(Reason, Counter); REASONS.len()],
    pub letter_failures: Counter,
    pub round: Histogram,
    pub round_failures: Counter,
    pub leading: Gauge,
}

impl Metrics {
    pub fn new(cx: &Context, queue: &Queue) -> Self {
        let (metrics, name) = (&cx.metrics, ("queue", queue.name.as_str()));
        let counter = |metric, help| metrics.counter(metric, help, &[name]);
        let letters = |reason: Reason| {
            let labels = [name, ("reason", reason.name())];
            (reason, metrics.counter("dead_letters", "Dead letters that Kafka has", &labels))
        };
        Self {
            letters: REASONS.map(letters),
            letter_failures: counter("dead_letter_failures", "Dead letters that Kafka refused"),
            round: metrics.histogram("commit_seconds", "A round of committing offsets", &[name]),
            round_failures: counter("commit_failures", "Rounds that did not commit everything"),
            leading: metrics.leading("committer", &queue.name),
        }
    }

    pub fn letter_written(&self, run: &Run, entry: &RunEntry) {
        let letter = run.header.letters.iter().find(|letter| letter.message == run.message(entry));
        let reason = letter.map(|letter| letter.reason);
        if let Some((_, counter)) = self.letters.iter().find(|(known, _)| Some(*known) == reason) {
            counter.inc();
        }
    }
}
