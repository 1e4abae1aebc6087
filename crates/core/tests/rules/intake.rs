//! Tests of when the ingestor stages a record, sets it aside or waits with it.

use offramp_core::Placement::{SetAside, Stage, Wait};
use offramp_core::{
    Budget, Intake, Levels, Limits, Order, Partition, PartitionHints, Placement, PriorityRules,
    Timestamp, Usage, UsageKind,
};

use crate::queue::{HIGH, NORMAL, TOPIC, rules};

const LIMITS: Limits = Limits { staged: 3_000, parked: 1_000, index: 1_000 };
const NOW: Timestamp = Timestamp(1_000);

#[derive(Default)]
struct Situation {
    has_priorities: bool,
    is_at_most_once: bool,
    order: Order,
    is_catching_up: bool,
    full: Vec<(UsageKind, u64)>,
    hints: PartitionHints,
}

impl Situation {
    /// What becomes of an ordinary record, a keyed one, one that is due tomorrow and an urgent one.
    fn placements(self) -> [Placement; 4] {
        let partition = Partition::new(TOPIC, 0);
        let rules = PriorityRules { header: self.has_priorities.then(|| "p".into()), ..rules() };
        let usage = self.full.iter().map(|&(kind, bytes)| Usage {
            partition: partition.clone(),
            level: "normal".into(),
            kind,
            bytes: bytes as i64,
        });
        let limits =
            Limits { index: if self.is_at_most_once { 0 } else { LIMITS.index }, ..LIMITS };
        let budget = Budget::new(&Vec::from_iter(usage), &rules, limits);
        let intake = Intake::new(
            &budget,
            (&partition, Some(&self.hints)),
            (self.is_catching_up, false),
            (self.order, NOW),
        );
        [(NORMAL, 0, 0), (NORMAL, 7, 0), (NORMAL, 0, 86_400_000), (HIGH, 7, 0)].map(
            |(priority, key, due)| {
                intake.place(budget.account(priority, NORMAL), key, Timestamp(due), None)
            },
        )
    }
}

#[test]
fn only_a_queue_with_priorities_reads_past_a_full_budget() {
    let full =
        || Situation { full: vec![(UsageKind::Staged, LIMITS.staged)], ..Default::default() };
    assert_eq!(Situation::default().placements(), [Stage; 4]);
    assert_eq!(full().placements(), [Wait; 4]);
    assert_eq!(
        Situation { has_priorities: true, ..full() }.placements(),
        [SetAside, SetAside, SetAside, Stage]
    );
    assert_eq!(
        Situation { has_priorities: true, is_at_most_once: true, ..full() }.placements(),
        [Wait; 4]
    );
}

#[test]
fn far_delays_are_set_aside_once_max_parked_is_used_and_wait_once_the_index_is_too() {
    let parked = (UsageKind::Parked, LIMITS.parked);
    let full = |full| Situation { full, ..Default::default() }.placements();
    assert_eq!(full(vec![parked]), [Stage, Stage, SetAside, Stage]);
    assert_eq!(full(vec![parked, (UsageKind::Index, LIMITS.index)]), [Stage, Stage, Wait, Stage]);
}

#[test]
fn a_backlog_behind_keys_that_are_set_aside_is_not_passed_through_redis() {
    let hints =
        || PartitionHints { ordered: Levels::matching(|of| of == NORMAL), ..Default::default() };
    let live = || Situation { has_priorities: true, hints: hints(), ..Default::default() };
    assert_eq!(live().placements(), [Stage; 4]);
    assert_eq!(
        Situation { is_catching_up: true, ..live() }.placements(),
        [Stage, SetAside, Stage, Stage]
    );
}

#[test]
fn a_new_record_does_not_overtake_older_ones_of_its_priority_that_are_set_aside() {
    let hints =
        PartitionHints { runnable: Levels::matching(|of| of == NORMAL), ..Default::default() };
    let placements = Situation { has_priorities: true, hints, ..Default::default() }.placements();
    assert_eq!(placements, [SetAside, SetAside, SetAside, Stage]);
}

#[test]
fn a_full_index_stops_whatever_would_wait_behind_it_even_without_a_key() {
    let placements = |order| {
        let hints = PartitionHints { ordered: Levels::matching(|_| true), ..Default::default() };
        let full = vec![(UsageKind::Index, LIMITS.index)];
        Situation { order, hints, full, ..Default::default() }.placements()
    };
    assert_eq!(placements(Order::Key), [Stage, Wait, Stage, Wait]);
    assert_eq!(placements(Order::Partition), [Wait; 4]);
}
