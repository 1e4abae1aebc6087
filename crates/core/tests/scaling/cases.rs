//! Examples of what the autoscaler decides for particular loads.

use std::time::Duration;

use offramp_core::{
    Autoscaler, DesiredCounts, DesiredReplicas, Order, QueueLoad, ScalePolicy, TenantLoad,
    Timestamp,
};

/// A queue whose handler has taken 200 ms for each of a million messages, with one worker.
struct MeasuredQueue {
    autoscaler: Autoscaler,
    load: QueueLoad,
}

fn policy() -> ScalePolicy {
    ScalePolicy {
        workers: 0..=50,
        ingestors: 0..=4,
        concurrency: 32,
        drain_within: Duration::from_secs(60),
        cooldown: Duration::from_secs(20),
        rate_limit: None,
        order: Order::None,
    }
}

impl MeasuredQueue {
    fn new(policy: ScalePolicy) -> Self {
        let load = QueueLoad {
            unread: Some(0),
            workers: 1,
            ingestors: 1,
            partitions: 3,
            ..QueueLoad::default()
        };
        let mut queue = Self { autoscaler: Autoscaler::new(policy, 0, 0), load };
        queue.finish(1_000_000);
        queue
    }

    fn finish(&mut self, count: u64) {
        let totals = &mut self.load.totals;
        (totals.handled, totals.done) = (totals.handled + count, totals.done + count);
        totals.busy += Duration::from_millis(200 * count);
    }

    /// Advances the clock by a second, and asks the autoscaler.
    fn tick(&mut self) -> DesiredCounts {
        self.load.now = Timestamp(self.load.now.0 + 1000);
        self.autoscaler.decide(&self.load)
    }

    fn workers(&mut self) -> DesiredReplicas {
        self.tick().workers.unwrap()
    }

    fn workers_after(&mut self, seconds: usize) -> u32 {
        (0..seconds).fold(0, |_, _| self.workers().desired)
    }
}

fn first_decision(policy: ScalePolicy, change: impl FnOnce(&mut QueueLoad)) -> DesiredReplicas {
    let mut queue = MeasuredQueue::new(policy);
    change(&mut queue.load);
    queue.workers()
}

#[test]
fn backlog_is_unread_plus_ready_and_the_reason_says_so() {
    let decision =
        first_decision(policy(), |load| (load.unread, load.ready) = (Some(40_000), 8000));
    let reason = "48,000 waiting at 200 ms each".to_owned();
    assert_eq!(decision, DesiredReplicas { desired: 5, backlog: 48_000, reason });
    let decision = first_decision(policy(), |load| load.ready = 4_800_000);
    assert_eq!(decision.desired, 50);
    assert!(decision.reason.ends_with("that takes 500, but max is 50"), "{decision:?}");
}

#[test]
fn a_burst_counts_once_and_a_steady_flow_as_a_rate() {
    let mut queue = MeasuredQueue::new(policy());
    queue.workers_after(40);
    queue.load.ready = 48_000;
    assert_eq!(queue.workers_after(40), 5);

    let mut queue = MeasuredQueue::new(policy());
    (queue.load.running, queue.load.ready) = (32, 1000);
    for _ in 0..40 {
        queue.finish(1000);
        queue.tick();
    }
    queue.finish(1000);
    let decision = queue.workers();
    assert_eq!(
        (decision.desired, decision.reason.as_str()),
        (7, "1,000 waiting at 200 ms each, 1,000/s arriving")
    );
}

#[test]
fn one_stuck_message_with_a_million_finished_behind_it_needs_one_worker() {
    for concurrency in [1, 32] {
        let mut queue = MeasuredQueue::new(ScalePolicy { concurrency, ..policy() });
        queue.load.running = 1;
        assert!((0..3600).all(|_| queue.workers().desired == 1));
    }
}

#[test]
fn what_more_workers_cannot_speed_up_asks_for_none() {
    let many = 1_000_000;
    let desired = |policy, change: &dyn Fn(&mut QueueLoad)| first_decision(policy, change).desired;
    assert_eq!(desired(policy(), &|load| (load.ready, load.paused) = (many, true)), 1);
    assert_eq!(desired(policy(), &|load| (load.ready, load.handler_down) = (many, true)), 1);
    assert_eq!(desired(policy(), &|load| (load.unread, load.parked_full) = (Some(many), true)), 1);
    let limited = ScalePolicy { rate_limit: Some(300.0), ..policy() };
    assert_eq!(desired(limited, &|load| load.ready = many), 2);
    let by_key = || ScalePolicy { order: Order::Key, ..policy() };
    let hot_keys = |keys| {
        move |load: &mut QueueLoad| {
            (load.ready, load.blocked, load.unread) = (keys, many, Some(many))
        }
    };
    assert_eq!(desired(by_key(), &hot_keys(1)), 1);
    assert_eq!(desired(by_key(), &hot_keys(100)), 4);
    let by_partition = ScalePolicy { order: Order::Partition, ..policy() };
    assert_eq!(desired(by_partition, &|load| load.unread = Some(many)), 1);
}

#[test]
fn a_handler_that_turns_half_its_calls_away_gets_no_more() {
    let mut queue = MeasuredQueue::new(policy());
    queue.tick();
    queue.load.ready = 1_000_000;
    queue.finish(80);
    queue.load.totals.handled += 80;
    let decision = queue.workers();
    assert!(decision.desired == 1 && decision.reason.contains("busy"), "{decision:?}");
}

/// The load of a tenant that is held back with a million messages, beside so many of others.
fn beside_limited(others: u64, limited_slots: u64, limited_rate: f64) -> impl Fn(&mut QueueLoad) {
    move |load| {
        let (limited, slots) = (1_000_000, limited_slots + (limited_rate * 0.2) as u64);
        (load.ready, load.set_aside) = (others, limited);
        load.tenants = Some(TenantLoad {
            usable_slots: slots + others,
            limited,
            limited_slots,
            limited_rate,
            ..TenantLoad::default()
        });
    }
}

#[test]
fn a_tenant_that_is_held_back_gets_the_workers_that_it_can_use() {
    let desired =
        |others, slots, rate| first_decision(policy(), beside_limited(others, slots, rate)).desired;
    assert_eq!([desired(0, 2, 0.0), desired(0, 100, 0.0), desired(0, 0, 300.0)], [1, 4, 2]);
    // Others could fill 150 workers for a moment, but need only half of one.
    assert_eq!(desired(4800, 2, 0.0), 1);
    assert_eq!(desired(96_000, 100, 0.0), 14);
    let reason = first_decision(policy(), beside_limited(0, 2, 0.0)).reason;
    assert!(reason.contains("1,000,000 are of tenants that are held back"), "{reason}");
}

#[test]
fn a_flood_that_arrives_for_a_capped_tenant_asks_for_no_workers() {
    let mut queue = MeasuredQueue::new(policy());
    beside_limited(4000, 2, 0.0)(&mut queue.load);
    for _ in 0..100 {
        queue.load.set_aside += 50_000;
        queue.load.tenants.as_mut().unwrap().limited += 50_000;
        queue.finish(10);
        assert_eq!(queue.workers().desired, 1);
    }
}

#[test]
fn the_limits_of_tenants_that_are_not_listed_bound_the_workers_too() {
    let decision = first_decision(policy(), |load| {
        (load.unread, load.ready) = (Some(1_000_000), 1_000_000);
        load.tenants = Some(TenantLoad { usable_slots: 100, ..TenantLoad::default() });
    });
    assert!(decision.desired == 4 && decision.reason.contains("only 100 can run"), "{decision:?}");
}

#[test]
fn refusals_stop_the_scaling_only_if_every_tenant_is_backed_off() {
    for (all_backed_off, desired) in [(false, 6), (true, 1)] {
        let mut queue = MeasuredQueue::new(policy());
        queue.tick();
        beside_limited(96_000, 1, 0.0)(&mut queue.load);
        queue.load.tenants.as_mut().unwrap().all_backed_off = all_backed_off;
        queue.finish(8000);
        queue.load.totals.handled += 8000;
        assert_eq!(queue.workers().desired, desired);
    }
}

#[test]
fn long_jobs_of_a_tenant_get_workers_although_a_slot_is_kept_free() {
    let mut queue = MeasuredQueue::new(policy());
    (queue.load.totals, queue.load.running, queue.load.ready) = (Default::default(), 30, 290);
    queue.load.tenants =
        Some(TenantLoad { usable_slots: 320, keeps_slots_free: true, ..TenantLoad::default() });
    assert_eq!(queue.workers_after(120), 10);
}

#[test]
fn long_jobs_get_workers_before_the_first_ends_and_keep_them() {
    let mut queue = MeasuredQueue::new(ScalePolicy { concurrency: 1, ..policy() });
    (queue.load.totals, queue.load.running, queue.load.ready) = (Default::default(), 1, 9);
    assert_eq!(queue.workers().desired, 1);
    assert_eq!(queue.workers_after(120), 10);
    (queue.load.workers, queue.load.running, queue.load.ready) = (10, 10, 0);
    assert_eq!(queue.workers_after(600), 10);
    // Nine are still at work when the first has ended.
    queue.load.running = 9;
    queue.load.totals.handled += 1;
    queue.load.totals.done += 1;
    queue.load.totals.busy += Duration::from_secs(720);
    assert_eq!(queue.workers_after(600), 9);
}

#[test]
fn it_goes_to_zero_after_the_cooldown_and_back_for_one_message() {
    let mut queue = MeasuredQueue::new(policy());
    assert_eq!(queue.workers_after(21), 1);
    assert_eq!(queue.workers_after(1), 0);
    (queue.load.workers, queue.load.ready) = (0, 1);
    assert_eq!(queue.workers_after(1), 1);
    // A light load, which is always finished by the time of the next measurement.
    (queue.load.workers, queue.load.ready) = (1, 0);
    for _ in 0..10 {
        queue.finish(1);
        assert!((0..15).all(|_| queue.workers().desired == 1));
    }
}

#[test]
fn an_unknown_backlog_is_never_zero_and_never_lowers_the_count() {
    let mut queue = MeasuredQueue::new(policy());
    queue.load.unread = Some(48_000);
    queue.tick();
    queue.load.unread = None;
    assert_eq!(queue.workers_after(100), 5);
    let decision = queue.workers();
    assert!(
        decision.backlog == 48_000 && decision.reason.starts_with("Kafka does not answer"),
        "{decision:?}"
    );

    let mut queue = MeasuredQueue::new(policy());
    (queue.load.unread, queue.load.workers) = (None, 0);
    assert_eq!(queue.tick(), DesiredCounts { workers: None, ingestors: None });
    queue.load.ready = 1;
    assert_eq!(queue.workers().desired, 1);
}

#[test]
fn a_new_monitor_or_a_gap_in_measuring_starts_a_whole_cooldown() {
    let mut queue = MeasuredQueue {
        autoscaler: Autoscaler::new(policy(), 7, 0),
        ..MeasuredQueue::new(policy())
    };
    assert_eq!(queue.workers_after(15), 7);
    queue.load.now = Timestamp(queue.load.now.0 + 600_000);
    queue.load.totals = Default::default();
    assert_eq!(queue.workers_after(21), 7);
    assert_eq!(queue.workers_after(1), 0);
}

/// Each ingestor stages 1,000 a second. Gives the count for each second.
fn ingest(queue: &mut MeasuredQueue, arriving: u64, seconds: usize) -> Vec<u32> {
    let second = |_| {
        let unread = queue.load.unread.unwrap() + arriving;
        let staged = unread.min(1000 * u64::from(queue.load.ingestors));
        queue.load.totals.staged += staged;
        queue.load.unread = Some(unread - staged);
        queue.load.ingestors = queue.tick().ingestors.unwrap().desired;
        queue.load.ingestors
    };
    let mut counts: Vec<u32> = (0..seconds).map(second).collect();
    counts.dedup();
    counts
}

#[test]
fn ingestors_are_added_while_lag_grows_with_room_to_stage() {
    let mut queue = MeasuredQueue::new(policy());
    assert_eq!(ingest(&mut queue, 1500, 900), [1, 2]);
    // There are three partitions.
    assert_eq!(ingest(&mut queue, 5000, 300), [2, 3]);
    assert_eq!(ingest(&mut queue, 0, 900).last(), Some(&0));
    assert_eq!(ingest(&mut queue, 1, 60), [1]);

    queue.load.staging_full = true;
    assert_eq!(ingest(&mut queue, 5000, 300), [1]);
}

#[test]
fn whatever_is_measured_the_count_is_in_bounds_and_work_has_a_worker() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let min = random.u32(..3);
        let workers = min..=random.u32(min.max(1)..20);
        let mut queue = MeasuredQueue::new(ScalePolicy { workers: workers.clone(), ..policy() });
        for _ in 0..50 {
            let mut some = || random.u64(..1 << 40) >> random.u32(..64);
            let load = &mut queue.load;
            (load.ready, load.running, load.blocked) = (some(), some(), some());
            (load.totals.handled, load.totals.done, load.totals.staged) = (some(), some(), some());
            load.totals.busy = Duration::from_micros(some());
            load.now = Timestamp(some());
            load.unread = Some(some()).filter(|_| random.bool());
            (load.paused, load.handler_down) = (random.u8(..8) == 0, random.u8(..8) == 0);
            load.workers = random.u32(..30);
            let has_work = load.ready + load.running > 0;
            let Some(decision) = queue.tick().workers else { continue };
            assert!(workers.contains(&decision.desired), "seed {seed}: {decision:?}");
            assert!(decision.desired >= u32::from(has_work), "seed {seed}: {decision:?}");
        }
    }
}

#[test]
fn unread_records_count_by_the_share_that_has_lately_passed_the_filter() {
    let mut queue = MeasuredQueue::new(policy());
    queue.load.unread = Some(480_000);
    let mut workers_while_filtering = |filtered| {
        let mut second = |_| {
            queue.load.totals.staged += 1_000;
            queue.load.filtered += filtered;
            queue.workers().reason
        };
        (0..100).map(&mut second).reduce(|_, last| last).unwrap()
    };
    assert!(workers_while_filtering(750).starts_with("120,000 waiting"));
    assert!(workers_while_filtering(0).starts_with("480,000 waiting"));
}
