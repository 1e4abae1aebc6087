//! Examples of what the scheduler runs next, covering priorities, retries, key order and delivery.

use std::time::Duration;

use offramp_core::{
    Action, Delivery, Event, IndexEntry, IngestPosition, Lane, Order, Outcome, Reason, Recall,
    Scheduler, SchedulerSettings, Snapshot,
};

use crate::queue::TOPIC;
use crate::queue::{HIGH, NORMAL, TestQueue, message, settings, staged};

const URGENT: Lane = Lane::Work(HIGH);
const USUAL: Lane = Lane::Work(NORMAL);

fn reject() -> Outcome {
    Outcome::Reject { error: "no such user".into() }
}

fn busy() -> Outcome {
    Outcome::Busy { after: Some(Duration::from_millis(50)), error: "HTTP 503".into() }
}

#[test]
fn an_urgent_message_takes_the_earlier_ones_of_its_key_along() {
    let mut queue = TestQueue::new(settings(Order::Key));
    let run = queue.stage(&[message(0), IndexEntry { key: 2, ..message(1) }]).runs.remove(0);
    let decisions = queue.stage(&[IndexEntry { priority: HIGH, ..message(2) }, message(3)]);
    assert_eq!(queue.runs(&decisions), []);
    assert_eq!(decisions.recalls, [Recall::at(NORMAL, run.header.position)]);
    queue.handle(Event::Recalled(run));
    let decisions = queue.decide();
    assert_eq!(queue.runs(&decisions), [(URGENT, vec![0, 2]), (USUAL, vec![1])]);
}

#[test]
fn a_delay_ends_on_time_and_spends_no_attempt() {
    let mut queue = TestQueue::new(settings(Order::None));
    let due = queue.now + Duration::from_secs(60);
    assert_eq!(queue.stage(&[IndexEntry { due, ..message(0) }]).runs, []);
    assert_eq!(queue.scheduler.next_deadline(), Some(due));
    assert_eq!(queue.wait(59_999).runs, []);
    assert_eq!(queue.wait(1).runs[0].entries[0].attempt, 1);
}

#[test]
fn busy_spends_an_attempt_only_while_others_succeed() {
    let mut queue = TestQueue::new(settings(Order::None));
    queue.stage(&[0, 1].map(message));
    for _ in 0..10 {
        queue.report(0, busy());
        assert_eq!(queue.wait(50).runs, []);
        assert_eq!(queue.wait(1).runs[0].entries[0].attempt, 1);
    }
    queue.report(1, Outcome::Done);
    queue.report(0, busy());
    assert_eq!(queue.wait(51).runs[0].entries[0].attempt, 2);
}

#[test]
fn a_message_that_crashes_workers_runs_alone_until_it_is_dead_lettered() {
    let mut queue = TestQueue::new(settings(Order::None));
    let mut runs = queue.stage(&[0, 1].map(message)).runs;
    for _ in 0..2 {
        assert!(runs.len() == 1 && !runs[0].header.alone);
        queue.handle(Event::Revoked(runs.remove(0)));
        runs = queue.decide().runs;
    }
    assert_eq!((runs[1].header.alone, runs[1].entries[0].attempt), (true, 1));
    queue.report(1, Outcome::Done);
    for attempt in 1..=3 {
        assert_eq!((runs[0].header.alone, runs[0].entries[0].attempt), (true, attempt));
        queue.handle(Event::Revoked(runs.remove(0)));
        runs = queue.wait(2_000).runs;
    }
    let letter = &runs[0].header.letters[0];
    assert_eq!(
        (runs[0].header.lane, letter.reason, letter.attempts),
        (Lane::Dead, Reason::Crashed, 3)
    );
}

#[test]
fn a_held_key_waits_for_an_operator() {
    let mut queue = TestQueue::new(settings(Order::Key));
    queue.stage(&[0, 1].map(message));
    let hold = |queue: &mut TestQueue| {
        queue.report(0, reject());
        queue.report(1, Outcome::Returned);
        let decisions = queue.wait(86_400_000);
        assert_eq!((decisions.runs.len(), decisions.progress[0].held), (0, 1));
    };
    hold(&mut queue);
    let decisions = queue.command(0, Action::Retry);
    assert_eq!(queue.runs(&decisions), [(USUAL, vec![0])]);
    hold(&mut queue);
    let decisions = queue.command(0, Action::DeadLetter);
    assert_eq!(queue.runs(&decisions), [(Lane::Dead, vec![0])]);
    assert_eq!(decisions.runs[0].header.letters[0].error, "no such user");
    queue.report(0, Outcome::Done);
    let decisions = queue.decide();
    assert_eq!(queue.runs(&decisions), [(USUAL, vec![1])]);
}

#[test]
fn giving_up_a_ready_message_takes_it_from_its_lane() {
    let mut queue = TestQueue::new(settings(Order::None));
    let run = queue.stage(&[0, 1].map(message)).runs.remove(0);
    assert!(queue.command(1, Action::DeadLetter).recalls.contains(&Recall::starting_at(NORMAL, 0)));
    queue.handle(Event::Recalled(run));
    let decisions = queue.decide();
    assert_eq!(queue.runs(&decisions), [(Lane::Dead, vec![1]), (USUAL, vec![0])]);
}

#[test]
fn everything_behind_a_held_message_is_parked() {
    let mut queue = TestQueue::new(settings(Order::Key));
    queue.stage(&[message(0)]);
    queue.stage(&[1, 2, 3].map(message));
    queue.command(2, Action::DeadLetter);
    queue.report(0, reject());
    queue.decide();
    let counts = queue.stage(&[message(4)]).summary.priorities.remove(NORMAL.index());
    assert_eq!((counts.parked, counts.dead_lettering, counts.blocked), (4, 1, 0));
}

#[test]
fn unread_records_of_an_urgent_topic_close_the_lower_lanes_for_a_lease() {
    let mut mapped = settings(Order::None);
    mapped.rules.topics.insert(TOPIC.into(), HIGH);
    let lowest_claimable = |queue: &mut TestQueue, more_coming| {
        queue.handle(Event::Staged(
            IngestPosition { more_coming, ..staged(0) },
            Vec::new(),
            Default::default(),
        ));
        queue.decide().claim_limits.lowest_priority
    };
    assert_eq!(
        lowest_claimable(
            &mut TestQueue::new(SchedulerSettings { weights: Some(vec![1; 3]), ..mapped.clone() }),
            true
        ),
        None
    );
    let mut queue = TestQueue::new(mapped);
    assert_eq!(
        [true, false, true].map(|more| lowest_claimable(&mut queue, more)),
        [Some(HIGH), None, Some(HIGH)]
    );
    queue.now.0 -= 3_600_000;
    assert_eq!(queue.decide().claim_limits.lowest_priority, Some(HIGH));
    assert_eq!(queue.wait(10_000).claim_limits.lowest_priority, None);
}

#[test]
fn a_takeover_counts_nothing_twice() {
    let unreadable = offramp_core::UnreadableFields { count: 3, example: None };
    let staged = IngestPosition { unknown_priorities: 5, unreadable, ..staged(0) };
    let inbox = vec![Event::Staged(staged.clone(), Vec::new(), Default::default())];
    let snapshot = Snapshot { partitions: vec![staged], inbox, ..Snapshot::default() };
    let now = Default::default();
    let summary =
        Scheduler::load(settings(Order::None), (snapshot, []), 1, now).take_decisions(now).summary;
    assert_eq!((summary.totals.unknown_priorities, summary.unreadable.count), (5, 3));
}

#[test]
fn a_replaced_prioritizer_ignores_the_outcomes_of_what_its_successor_has_published() {
    let mut queue = TestQueue::new(settings(Order::None));
    let index = queue.index(&[message(0)]);
    queue.announce(staged(1).unread, vec![index]);
    queue.report(0, Outcome::Done);
    assert_eq!(queue.decide().summary.totals.done, 0);
}

#[test]
fn under_exactly_once_a_crashed_message_dies_only_without_a_receipt() {
    for (order, has_receipt) in [(Order::None, true), (Order::None, false), (Order::Key, false)] {
        let mut settings = settings(order);
        settings.delivery = Delivery::ExactlyOnce;
        settings.retry.on_failure = offramp_core::OnFailure::DeadLetter;
        let mut queue = TestQueue::new(settings);
        let mut runs = queue.stage(&[message(0)]).runs;
        // Two lost workers make the message run alone, and three more use up its attempts. The
        // sixth worker is lost while it checks for a receipt.
        for _ in 0..6 {
            queue.handle(Event::Revoked(runs.remove(0)));
            runs = queue.wait(2_000).runs;
        }
        let receipt_check = (USUAL, offramp_core::RunEntry::RECEIPT_CHECK);
        assert_eq!((runs[0].header.lane, runs[0].entries[0].attempt), receipt_check);
        queue.report(0, if has_receipt { Outcome::Done } else { reject() });
        let decisions = queue.decide();
        let letters = decisions.runs.iter().flat_map(|run| &run.header.letters);
        let reasons: Vec<_> = letters.map(|letter| letter.reason).collect();
        assert_eq!(reasons, if has_receipt { vec![] } else { vec![Reason::Crashed] });
        assert_eq!(decisions.summary.totals.done, u64::from(has_receipt));
    }
}

#[test]
fn new_settings_apply_to_what_is_staged_and_wait_for_what_is_running() {
    let mut queue = TestQueue::new(settings(Order::None));
    queue.stage(&[0, 1].map(message));
    queue.handle(Event::SettingsChanged(Box::new(settings(Order::Key))));
    queue.report(1, Outcome::Returned);
    assert_eq!(queue.stage(&[message(2)]).runs, []);
    queue.report(0, Outcome::Done);
    let decisions = queue.decide();
    assert_eq!(queue.runs(&decisions), [(USUAL, vec![1, 2])]);
}
