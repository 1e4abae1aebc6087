//! Compares the autoscaler with the common rule of one worker per fixed amount of lag, under step,
//! ramp, spike and daily loads.

use std::collections::VecDeque;
use std::f64::consts::TAU;

use offramp_core::{Autoscaler, QueueLoad};

use crate::simulator::{COOLDOWN, DRAIN_WITHIN, MAX_WORKERS, SimulationResult, Simulator};

const SEEDS: u64 = 8;

/// `shape` gives the workers that a second's arrivals would keep busy. Arrivals vary by ±20%.
/// `turns` is how often a count that follows the load must change direction.
fn check(name: &str, seconds: u64, turns: usize, shape: impl Fn(f64) -> f64) {
    let (mut ours, mut theirs, mut longest) = (0, 0, 0_u64);
    for seed in 0..SEEDS {
        let mut random = fastrand::Rng::with_seed(seed);
        let simulator = Simulator::new(&mut random);
        let size = simulator.capacity() * (0.7 + 0.6 * random.f64());
        let arrive =
            |second: u64| (shape(second as f64) * size * (0.8 + 0.4 * random.f64())) as u64;
        let arrivals: Vec<u64> = (0..seconds).map(arrive).collect();

        let mut autoscaler = Autoscaler::new(simulator.policy(), 0, 0);
        let outcome =
            simulator.run(&arrivals, |load| autoscaler.decide(load).workers.unwrap().desired);
        let context = format!("{name}, seed {seed}, {simulator:?}: {:?}", steps(&outcome.counts));
        let limit = DRAIN_WITHIN + simulator.start_up;
        assert!(outcome.longest_wait <= limit, "waited {} s in {context}", outcome.longest_wait);
        assert!(reversals(&outcome.counts) <= turns, "it flaps in {context}");
        let rival = cheapest_lag_rule(&simulator, &arrivals, &outcome);
        assert!(
            outcome.worker_seconds < rival,
            "{} ≥ {rival} in {context}",
            outcome.worker_seconds
        );
        (ours, theirs) = (ours + outcome.worker_seconds, theirs + rival);
        longest = longest.max(outcome.longest_wait);
    }
    let ratio = ours as f64 / theirs as f64;
    println!("{name}: longest wait {longest} s; {ratio:.2} of the lag rule's worker-seconds");
}

/// The fewest worker-seconds under any threshold whose mean and longest waits are no worse.
fn cheapest_lag_rule(simulator: &Simulator, arrivals: &[u64], ours: &SimulationResult) -> u64 {
    let thresholds = (0..48).map(|step| simulator.capacity() * 120.0 * 0.85_f64.powi(step));
    let outcomes = thresholds.map(|threshold| simulator.run(arrivals, lag_rule(threshold)));
    let is_as_good = |rival: &SimulationResult| {
        rival.mean_wait <= ours.mean_wait && rival.longest_wait <= ours.longest_wait
    };
    let costs = outcomes.filter(is_as_good).map(|rival| rival.worker_seconds);
    costs.min().expect("some threshold matches the waits")
}

/// A worker for each `threshold` unfinished messages, with the same bounds and cooldown.
fn lag_rule(threshold: f64) -> impl FnMut(&QueueLoad) -> u32 {
    let mut peaks = VecDeque::<(u32, u64)>::new();
    move |load| {
        let wanted = ((load.ready + load.running) as f64 / threshold).ceil() as u32;
        let (wanted, now) = (wanted.clamp(1, MAX_WORKERS), load.now.0 / 1000);
        peaks.retain(|&(peak, at)| peak > wanted && now - at <= COOLDOWN);
        peaks.push_back((wanted, now));
        peaks[0].0
    }
}

fn steps(counts: &[u32]) -> Vec<u32> {
    let mut steps = counts.to_vec();
    steps.dedup();
    steps
}

fn reversals(counts: &[u32]) -> usize {
    steps(counts).windows(3).filter(|three| (three[0] < three[1]) != (three[1] < three[2])).count()
}

#[test]
fn a_step() {
    check("step", 2400, 1, |second| if (600.0..1800.0).contains(&second) { 12.0 } else { 0.5 });
}

#[test]
fn a_ramp() {
    check("ramp", 2400, 1, |second| 0.5 + 20.0 * (second / 1800.0).min(1.0));
}

#[test]
fn a_spike() {
    check("spike", 1500, 1, |second| if (600.0..602.0).contains(&second) { 400.0 } else { 0.5 });
}

#[test]
fn two_days_in_two_hours() {
    check("daily", 7200, 3, |second| 0.5 + 10.0 * (1.0 - (TAU * second / 3600.0).cos()));
}
