//! Gives each priority its share of the messages, under `priority.weights`.
//!
//! Each priority has a counter, which every published message advances by the inverse of the
//! priority's weight. A run's position is that counter, and workers claim the run with the lowest
//! position in any lane. A priority of twice the weight so gets twice the messages.
//!
//! A run is a list of published messages, and a lane is the sorted set of one priority's runs in
//! Redis.

use crate::{Priority, RunOrder};

/// No run starts beyond this, which leaves room for the longest run at the lowest weight.
const LAST_POSITION: f64 = (RunOrder::POSITION_LIMIT / 2) as f64;

#[derive(Debug)]
pub(super) struct Weights {
    /// How far one message advances each priority's counter.
    steps: [f64; Priority::LIMIT],
    counters: [f64; Priority::LIMIT],
    /// The workers are known to have claimed everything below this position.
    claimed: u64,
}

impl Weights {
    pub fn new(weights: &[u32]) -> Self {
        let heaviest = f64::from(weights.iter().copied().max().unwrap_or(1));
        let step = |n| weights.get(n).map_or(1.0, |&weight| heaviest / f64::from(weight));
        Self { steps: std::array::from_fn(step), counters: [0.0; Priority::LIMIT], claimed: 0 }
    }

    /// The position of the priority's next run.
    pub fn position(&self, priority: Priority) -> u64 {
        self.counters[priority.index()] as u64
    }

    pub fn count(&mut self, priority: Priority, messages: usize) {
        self.counters[priority.index()] += messages as f64 * self.steps[priority.index()];
    }

    /// Notes how far the workers have come. A priority that has had less work than its share moves
    /// up with them, or it would save its share up and later shut the others out.
    pub fn note_claimed(&mut self, position: u64) {
        self.claimed = self.claimed.max(position);
        self.counters = self.counters.map(|counter| counter.max(self.claimed as f64));
    }

    /// Undoes the counting of runs that were taken back, from this position on.
    pub fn rewind(&mut self, priority: Priority, position: u64) {
        self.counters[priority.index()] = position.max(self.claimed) as f64;
    }

    /// Whether the priority must wait for [`Self::rebase`], as Redis can hold no higher position.
    pub fn is_exhausted(&self, priority: Priority) -> bool {
        self.counters[priority.index()] >= LAST_POSITION
    }

    /// Counts from zero again where the workers are. No run may be left in any lane.
    pub fn rebase(&mut self) {
        let claimed = std::mem::take(&mut self.claimed) as f64;
        self.counters = self.counters.map(|counter| counter - claimed);
    }
}
