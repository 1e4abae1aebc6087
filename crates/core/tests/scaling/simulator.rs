//! Simulates a queue and its workers second by second, under any scaling rule.

use std::collections::VecDeque;
use std::time::Duration;

use offramp_core::{Order, QueueLoad, ScalePolicy, Timestamp, Totals};

pub const DRAIN_WITHIN: u64 = 60;
pub const COOLDOWN: u64 = 120;
pub const MAX_WORKERS: u32 = 100;

#[derive(Clone, Copy, Debug)]
pub struct Simulator {
    pub handler_seconds: f64,
    pub concurrency: u32,
    /// Seconds from asking for a worker, and paying for it, to its first call.
    pub start_up: u64,
}

/// The cost and the waiting times of one simulation.
pub struct SimulationResult {
    pub worker_seconds: u64,
    pub mean_wait: f64,
    pub longest_wait: u64,
    /// The count that was asked for in each second.
    pub counts: Vec<u32>,
}

impl Simulator {
    pub fn new(random: &mut fastrand::Rng) -> Self {
        Self {
            handler_seconds: 0.05 + 0.45 * random.f64(),
            concurrency: [4, 8, 32][random.usize(..3)],
            start_up: random.u64(5..=20),
        }
    }

    /// The messages that one worker finishes each second.
    pub fn capacity(&self) -> f64 {
        f64::from(self.concurrency) / self.handler_seconds
    }

    pub fn policy(&self) -> ScalePolicy {
        ScalePolicy {
            workers: 1..=MAX_WORKERS,
            ingestors: 1..=1,
            concurrency: self.concurrency,
            drain_within: Duration::from_secs(DRAIN_WITHIN),
            cooldown: Duration::from_secs(COOLDOWN),
            rate_limit: None,
            order: Order::None,
        }
    }

    /// `arrivals` has an entry for each second. What is unfinished at the end waits until then.
    pub fn run(
        &self,
        arrivals: &[u64],
        mut rule: impl FnMut(&QueueLoad) -> u32,
    ) -> SimulationResult {
        // `workers` holds when each worker is ready, and `queue` each second's unfinished arrivals.
        let (mut workers, mut queue) = (vec![0], VecDeque::<(u64, u64)>::new());
        let (mut totals, mut ready, mut waited, mut longest_wait) =
            (Totals::default(), 0, 0, 0_u64);
        let mut counts = Vec::new();
        for (now, &arrived) in (0_u64..).zip(arrivals) {
            queue.push_back((now, arrived));
            let working = workers.iter().filter(|&&from| from <= now).count() as u32;
            let finished = ((f64::from(working) * self.capacity()) as u64).min(ready + arrived);
            ready = ready + arrived - finished;
            let mut left = finished;
            while let Some((_, count)) = queue.front_mut() {
                let taken = left.min(*count);
                (left, *count) = (left - taken, *count - taken);
                if *count > 0 {
                    break;
                }
                queue.pop_front();
            }
            waited += ready;
            longest_wait = longest_wait.max(queue.front().map_or(0, |(since, _)| now + 1 - since));

            let busy = finished as f64 * self.handler_seconds;
            totals.staged += arrived;
            totals.handled += finished;
            totals.done += finished;
            totals.busy += Duration::from_secs_f64(busy);
            let desired = rule(&QueueLoad {
                now: Timestamp(1000 * now),
                unread: Some(0),
                ready,
                running: busy.round() as u64,
                totals,
                workers: working,
                ingestors: 1,
                partitions: 1,
                ..QueueLoad::default()
            });
            workers.resize(desired as usize, now + 1 + self.start_up);
            counts.push(desired);
        }
        SimulationResult {
            worker_seconds: counts.iter().copied().map(u64::from).sum(),
            mean_wait: waited as f64 / totals.staged as f64,
            longest_wait,
            counts,
        }
    }
}
