//! Examples of how messages are set aside and fetched again.

use offramp_core::{
    Action, Announcement, Decisions, Event, IndexEntry, Lane, Limits, Offset, Offsets, Order,
    Outcome, ParkedQuery, Partition, Pauses, Scheduler, SchedulerSettings, Scope, Snapshot,
    Summary, Sweep, Timestamp, Token, WaitingFor,
};

use crate::queue::{HIGH, NORMAL, TOPIC, TestQueue, message, settings, staged};

/// Each budget has room for about 400 messages.
fn small_settings(order: Order) -> SchedulerSettings {
    let limits = Limits { staged: 420_000, parked: 420_000, index: 1 << 20 };
    SchedulerSettings { limits, ..settings(order) }
}

fn small_queue(order: Order) -> TestQueue {
    TestQueue::new(small_settings(order))
}

fn stage_all(queue: &mut TestQueue, entries: impl IntoIterator<Item = IndexEntry>) {
    Vec::from_iter(entries).chunks(20).for_each(|batch| drop(queue.stage(batch)));
}

fn started(decisions: &Decisions) -> Vec<Sweep> {
    decisions.sweeps.iter().filter_map(|(_, sweep)| sweep.clone()).collect()
}

fn offsets(sweep: &Sweep) -> Vec<Offset> {
    sweep.entries.iter().map(|entry| entry.offset).collect()
}

#[test]
fn a_plain_backlog_stays_staged_and_a_hot_key_makes_room() {
    for (keys, is_set_aside) in [(100, false), (1, true)] {
        let mut queue = small_queue(Order::Key);
        queue.handle(Event::SlotsCounted { calls: 32, messages: 32 });
        stage_all(
            &mut queue,
            (0..380).map(|at| IndexEntry { key: 1 + at as u64 % keys, ..message(at) }),
        );
        let summary = queue.wait(100).summary;
        assert_eq!((summary.set_aside > 200, summary.unfinished()), (is_set_aside, 380));
        assert_eq!(summary.set_aside_parked, 0);
    }
}

#[test]
fn beyond_max_parked_the_latest_due_times_lose_their_payloads() {
    let mut queue = small_queue(Order::None);
    let now = queue.now.0;
    let hours = |offset| if offset < 300 { 24 } else { 1 };
    stage_all(
        &mut queue,
        (0..600)
            .map(|at| IndexEntry { due: Timestamp(now + hours(at) * 3_600_000), ..message(at) }),
    );
    let summary = queue.wait(1_000).summary;
    assert!(
        summary.set_aside >= 200 && summary.set_aside_parked == summary.set_aside,
        "{summary:?}"
    );
    let view = queue.scheduler.view();
    let is_staged =
        |offset| view.details(&Partition::new(TOPIC, 0), offset).unwrap().staged.is_some();
    assert!((300..600).all(is_staged) && !is_staged(299));
}

#[test]
fn delayed_messages_are_fetched_before_they_are_due_and_the_soonest_first() {
    let mut queue = small_queue(Order::None);
    let now = queue.now.0;
    let due = |offset: Offset| {
        Timestamp(now + if offset % 10 == 0 { 600_000 } else { 86_400_000 + offset as u64 })
    };
    queue.set_aside(
        2_000,
        &Vec::from_iter((0..2_000).map(|at| IndexEntry { due: due(at), ..message(at) })),
    );
    assert_eq!(started(&queue.wait(500_000)), []);

    let (mut fetched, mut decisions) = (Vec::new(), queue.wait(50_000));
    while let [sweep] = &started(&decisions)[..] {
        fetched.extend(offsets(sweep));
        queue.answer(2_000, sweep);
        decisions = queue.decide();
        assert_eq!(decisions.runs, []);
    }
    assert!(
        (0..2_000).step_by(10).all(|at| fetched.contains(&at)) && fetched.len() < 320,
        "{fetched:?}"
    );
    assert_eq!(queue.wait(50_000).runs.iter().map(|run| run.entries.len()).sum::<usize>(), 200);
}

#[test]
fn an_urgent_message_has_the_earlier_ones_of_its_key_fetched_and_run_first() {
    let mut queue = small_queue(Order::Key);
    let key = |offset| if offset % 1_000 == 999 { 1 } else { 2 + offset as u64 };
    queue.set_aside(
        4_000,
        &Vec::from_iter((0..4_000).map(|at| IndexEntry { key: key(at), ..message(at) })),
    );
    assert_eq!(started(&queue.decide())[0].account, "normal");

    let decisions = queue.stage(&[IndexEntry { priority: HIGH, ..message(4_000) }]);
    let [sweep] = &started(&decisions)[..] else { panic!("{decisions:?}") };
    let expected = vec![999, 1_999, 2_999, 3_999, 4_000];
    assert_eq!(
        (&*sweep.account, offsets(sweep), decisions.runs.len()),
        ("high", expected.clone(), 0)
    );
    queue.answer(4_001, sweep);
    let decisions = queue.decide();
    assert_eq!(queue.runs(&decisions), [(Lane::Work(HIGH), expected)]);
}

#[test]
fn a_key_stops_at_a_message_without_its_payload_and_a_second_answer_is_dropped() {
    let mut queue = small_queue(Order::Key);
    queue.set_aside(2, &[0, 1].map(message));
    let sweep = started(&queue.decide()).remove(0);
    assert_eq!(queue.stage(&[message(2)]).runs, []);

    queue.answer(3, &sweep);
    let decisions = queue.decide();
    assert_eq!(queue.runs(&decisions), [(Lane::Work(NORMAL), vec![0, 1, 2])]);
    queue.answer(3, &sweep);
    let decisions = queue.decide();
    assert_eq!(
        (decisions.runs.len(), decisions.freed.len(), decisions.summary.unfinished()),
        (0, 1, 3)
    );
}

#[test]
fn a_record_that_is_gone_counts_as_finished_and_its_key_goes_on() {
    let mut queue = small_queue(Order::Key);
    queue.set_aside(1, &[message(0)]);
    queue.decide();
    queue.stage(&[message(1)]);
    queue.handle(Event::Staged(
        staged(2),
        Vec::new(),
        Announcement { gone: vec![0], ..Default::default() },
    ));
    let decisions = queue.wait(1_000);
    assert_eq!(queue.runs(&decisions), [(Lane::Work(NORMAL), vec![1])]);
    assert_eq!(
        (decisions.progress[0].unfinished.position(), decisions.summary.totals.done),
        (1, 0)
    );
}

#[test]
fn nothing_behind_a_held_message_is_fetched_until_it_is_retried() {
    let mut queue = small_queue(Order::Key);
    queue.stage(&[message(0)]);
    queue.report(0, Outcome::Reject { error: "no".into() });
    queue.set_aside(50, &Vec::from_iter((1..50).map(message)));
    let decisions = queue.wait(1_000);
    assert_eq!((started(&decisions), decisions.summary.set_aside_parked), (vec![], 49));
    let details = queue.scheduler.view().details(&Partition::new(TOPIC, 0), 30).unwrap();
    assert_eq!(details.waiting_for, WaitingFor::EarlierMessage { offset: 0, parked: true });

    let decisions = queue.command(0, Action::Retry);
    assert_eq!(
        (started(&decisions)[0].entries[0].offset, decisions.summary.set_aside_parked),
        (1, 0)
    );
}

#[test]
fn a_message_that_is_given_up_is_fetched_out_of_turn_for_its_dead_letter() {
    let mut queue = small_queue(Order::Key);
    queue.set_aside(
        3,
        &[0, 1, 2].map(|at| IndexEntry { due: Timestamp(u64::MAX / 2), ..message(at) }),
    );
    let sweep = started(&queue.command(1, Action::DeadLetter)).remove(0);
    queue.answer(3, &sweep);
    let decisions = queue.decide();
    assert_eq!(queue.runs(&decisions), [(Lane::Dead, vec![1])]);
}

#[test]
fn a_sweep_that_nobody_answers_shrinks_and_holds_nothing_back() {
    let mut queue = small_queue(Order::None);
    queue.set_aside(
        900,
        &Vec::from_iter((0..900).map(|at| IndexEntry { priority: HIGH, ..message(at) })),
    );
    let decisions = queue.decide();
    assert!(started(&decisions)[0].entries.len() > 10);
    assert_eq!(decisions.claim_limits.lowest_priority, Some(HIGH));

    let decisions = queue.wait(10_000);
    assert_eq!(
        (offsets(&started(&decisions)[0]), decisions.claim_limits.lowest_priority),
        (vec![0], None)
    );
    queue.answer(900, &started(&decisions)[0]);
    assert!(started(&queue.decide())[0].entries.len() > 10);
}

#[test]
fn a_payload_whose_record_has_expired_without_a_copy_is_never_dropped() {
    let mut queue = small_queue(Order::None);
    let far = |at| IndexEntry { due: Timestamp(u64::MAX / 2 - at as u64), ..message(at) };
    let batches = Vec::from_iter((0..600).map(far));
    let batches = Vec::from_iter(batches.chunks(20).map(|entries| (queue.index(entries), None)));
    let summary = Summary { batches: 30, ..Summary::default() };
    let snapshot =
        Snapshot { summary, batches, partitions: vec![staged(600)], ..Snapshot::default() };
    queue.scheduler = Scheduler::load(small_settings(Order::None), (snapshot, []), 1, queue.now);
    assert_eq!([0, 1_000].map(|millis| queue.wait(millis).summary.set_aside), [0, 0]);

    let (partition, offsets) = (Partition::new(TOPIC, 0), Offsets::from_start(0));
    queue.handle(Event::ParkedQuery(ParkedQuery {
        id: Token(1),
        partition,
        generation: 0,
        offsets,
        log_start: 300,
    }));
    assert!(queue.wait(10_000).summary.set_aside >= 200);
    let view = queue.scheduler.view();
    assert!(
        (0..300).all(|at| view.details(&Partition::new(TOPIC, 0), at).unwrap().staged.is_some())
    );
}

#[test]
fn lower_priorities_wait_for_all_of_an_urgent_backlog_but_not_for_a_trickle() {
    let urgent = |offsets: std::ops::Range<Offset>| {
        Vec::from_iter(offsets.map(|at| IndexEntry { priority: HIGH, ..message(at) }))
    };
    let mut queue = small_queue(Order::None);
    queue.set_aside(80, &urgent(0..80));
    let (mut decisions, mut sweeps) = (queue.decide(), 0);
    while let [sweep] = &started(&decisions)[..] {
        assert_eq!(decisions.claim_limits.lowest_priority, Some(HIGH));
        queue.answer(80, sweep);
        (decisions, sweeps) = (queue.decide(), sweeps + 1);
    }
    assert_eq!((sweeps, decisions.claim_limits.lowest_priority), (2, None));

    for offset in 80..83 {
        queue.set_aside(offset + 1, &urgent(offset..offset + 1));
        assert_eq!(queue.decide().claim_limits.lowest_priority, None);
    }
}

#[test]
fn a_key_goes_on_if_a_pause_comes_just_as_its_last_staged_message_finishes() {
    // A key may have only one message staged.
    let limits = Limits { staged: 2_000, ..small_settings(Order::Key).limits };
    let mut queue = TestQueue::new(SchedulerSettings { limits, ..settings(Order::Key) });
    queue.set_aside(2, &[0, 1].map(|at| IndexEntry { key: 1, ..message(at) }));
    let sweep = started(&queue.decide()).remove(0);
    queue.answer(2, &sweep);
    assert_eq!((offsets(&sweep), started(&queue.decide()).len()), (vec![0], 0));

    queue.report(0, Outcome::Done);
    let other = Scope { topic: Some("other".into()), partition: None };
    queue.handle(Event::PausesChanged(Pauses { scopes: vec![other], ..Pauses::default() }));
    assert_eq!(Vec::from_iter(started(&queue.decide()).iter().map(offsets)), [[1]]);
}
