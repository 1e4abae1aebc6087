//! Operations in a seeded, random order, to find differences that no example has thought of.

use std::time::Duration;

use fastrand::Rng;
use offramp_core::Outcome;
use offramp_simulation::Demand;

use crate::both::{Both, Worker};

const STEPS: usize = 400;

#[test]
fn the_model_follows_the_scripts_through_random_operations() {
    let settings = ["order = 'none'", "order = 'key'", "priority.weights = [5, 2, 1]"];
    for (seed, settings) in (0..).zip(settings) {
        // No lease may end by itself, since the model has no clock for that.
        let both = run(Both::new(&format!("lease = '1h'\n{settings}")), &mut Rng::with_seed(seed));
        let totals = both.model.summary.totals;
        assert!(totals.done > 30 && totals.failed > 0, "too little happened: {totals:?}");
    }
}

fn run(mut both: Both, rng: &mut Rng) -> Both {
    let (mut leader, mut next) = (both.take_over(), 0);
    let mut workers = [false, false, true].map(Worker::new);
    for _ in 0..STEPS {
        let sends = 1 + usize::from(rng.u8(..5) == 0);
        match rng.u8(..40) {
            0 => leader = both.take_over(),
            1 => both.pause(rng.u8(..3) == 0),
            2..5 => {
                let offsets = next..next + rng.i64(1..20);
                next = offsets.end;
                let (is_staged, label) = (rng.u8(..4) > 0, |_| (rng.u64(..6), rng.u8(..3)));
                if is_staged { both.produce(offsets, label) } else { both.announce(offsets, label) }
            }
            5..7 => both.answer_sweeps(),
            7..20 => {
                both.read_inbox(&mut leader);
                both.decide(&mut leader, sends).expect("the leader is current");
            }
            _ => {
                let number = rng.usize(..workers.len());
                let (worker, is_committer) = (&mut workers[number], number == 2);
                for _ in 0..rng.usize(..8) {
                    worker.finish_next(if is_committer { Outcome::Done } else { outcome(rng) });
                }
                let demand = Demand {
                    chains: rng.usize(..4),
                    messages: rng.usize(..6),
                    takes_suspect: rng.bool(),
                    probe: (!is_committer && rng.u8(..8) == 0).then_some(1.0),
                };
                both.exchange(worker, demand, sends).expect("the session is current");
            }
        }
    }
    both
}

fn outcome(rng: &mut Rng) -> Outcome {
    match rng.u8(..20) {
        0 => Outcome::Returned,
        1 => Outcome::Reject { error: "no".into() },
        2 => Outcome::Retry { after: Some(Duration::from_secs(3_600)), error: "later".into() },
        _ => Outcome::Done,
    }
}
