//! Tenants share handler time, and one's trouble is its own.

use std::time::Duration;

use offramp_core::{
    Announcement, Event, HeldBack, IndexEntry, Order, Outcome, Pauses, SchedulerSettings,
    SetAsideEntry, TenantLimits, TenantRules,
};

use crate::queue::{NORMAL, TestQueue, message, rules, settings, staged};
use crate::workers::Workers;

fn takes(millis: u64) -> (u64, Outcome) {
    (millis, Outcome::Done)
}

fn fails() -> (u64, Outcome) {
    (5, Outcome::Retry { after: None, error: "HTTP 500".into() })
}

fn is_busy() -> (u64, Outcome) {
    (5, Outcome::Busy { after: Some(Duration::from_secs(1)), error: "HTTP 429".into() })
}

fn with_override(tenant: &str, limits: TenantLimits) -> TenantRules {
    TenantRules { overrides: [(tenant.to_owned(), limits)].into(), ..TenantRules::default() }
}

/// The tenant's part of all the slots' time so far.
fn share(workers: &Workers, tenant: &str, slots: u64) -> f64 {
    let millis = workers.calls_of(tenant).map(|call| call.end.min(workers.now()) - call.start);
    millis.sum::<u64>() as f64 / (slots * workers.now()) as f64
}

/// Sends one message of a new tenant, and returns how long it waits.
fn wait_of_newcomer(
    workers: &mut Workers,
    mut handler: impl FnMut(&str, u64) -> (u64, Outcome),
) -> u64 {
    let (name, sent) = (format!("new at {}", workers.now()), workers.now());
    workers.send(&name, 1);
    workers.run(400, |tenant, now| if tenant == name { takes(10) } else { handler(tenant, now) });
    workers.calls_of(&name).next().map_or(u64::MAX, |call| call.start - sent)
}

fn held_back(workers: &Workers, tenant: &str) -> Option<HeldBack> {
    workers.summary().tenants.iter().find(|of| of.name == tenant)?.held_back.clone()
}

#[test]
fn a_flood_fills_the_slots_and_keeps_no_newcomer_waiting() {
    let mut workers = Workers::new(32, TenantRules::default());
    workers.send("flood", 20_000);
    workers.run(1_000, |_, _| takes(50));
    let waits = [(); 10].map(|()| wait_of_newcomer(&mut workers, |_, _| takes(50)));
    assert!(waits.iter().all(|&wait| wait <= 51), "{waits:?}");
    assert!(share(&workers, "flood", 32) > 0.98);
}

#[test]
fn quick_and_slow_calls_get_equal_handler_time() {
    let mut workers = Workers::new(32, TenantRules::default());
    workers.send("slow", 1_000);
    workers.send("quick", 40_000);
    workers.run(15_000, |tenant, _| takes(if tenant == "slow" { 1_000 } else { 10 }));
    let shares = ["slow", "quick"].map(|tenant| share(&workers, tenant, 32));
    assert!(shares.iter().all(|share| (0.47..0.53).contains(share)), "{shares:?}");
}

#[test]
fn weights_divide_the_time_and_a_latecomer_has_saved_nothing_up() {
    let rules = with_override("big", TenantLimits { weight: 4, ..TenantLimits::default() });
    let mut workers = Workers::new(32, rules);
    workers.send("small", 10_000);
    workers.run(3_000, |_, _| takes(50));
    workers.send("big", 10_000);
    workers.calls.clear();
    workers.run(4_000, |_, _| takes(50));
    let ratio = workers.calls_of("big").count() as f64 / workers.calls_of("small").count() as f64;
    assert!((3.7..4.3).contains(&ratio), "{ratio}");
}

#[test]
fn a_cap_and_a_rate_limit_hold_and_leave_the_rest_to_others() {
    let mut rules =
        with_override("capped", TenantLimits { concurrency: Some(3), ..Default::default() });
    rules
        .overrides
        .insert("paced".into(), TenantLimits { rate_limit: Some(40.0), ..Default::default() });
    let mut workers = Workers::new(32, rules);
    ["capped", "paced"].into_iter().for_each(|tenant| workers.send(tenant, 1_000));
    workers.run(500, |_, _| takes(50));
    assert_eq!(workers.summary().usable_slots, 5);
    workers.send("free", 10_000);
    workers.run(4_500, |_, _| takes(50));
    assert_eq!(workers.most_at_once("capped"), 3);
    let calls = ["capped", "paced"].map(|tenant| workers.calls_of(tenant).count());
    assert!((285..=300).contains(&calls[0]) && (195..=201).contains(&calls[1]), "{calls:?}");
    assert!(share(&workers, "free", 32) > 0.74);
    let reasons = ["capped", "paced", "free"].map(|tenant| held_back(&workers, tenant));
    assert_eq!(reasons, [Some(HeldBack::Concurrency), Some(HeldBack::RateLimit), None]);
}

#[test]
fn a_rate_limit_saves_nothing_up_while_all_slots_are_taken() {
    let rules =
        with_override("paced", TenantLimits { rate_limit: Some(10.0), ..Default::default() });
    let mut workers = Workers::new(8, rules);
    workers.send("other", 8);
    workers.run(1, |_, _| takes(3_000));
    workers.send("paced", 100);
    workers.run(3_500, |_, _| takes(1));
    assert!((5..=7).contains(&workers.calls_of("paced").count()));
}

#[test]
fn tenants_whose_calls_hang_leave_slots_to_others_but_one_alone_gets_them_all() {
    let mut workers = Workers::new(32, TenantRules::default());
    workers.send("hangs", 1_000);
    workers.run(500, |_, _| takes(1 << 30));
    assert_eq!(workers.most_at_once("hangs"), 32);

    let mut workers = Workers::new(32, TenantRules::default());
    ["hangs", "hangs too"].into_iter().for_each(|tenant| workers.send(tenant, 1_000));
    workers.run(2_000, |_, _| takes(1 << 30));
    assert_eq!(workers.calls.len(), 30);
    assert_eq!(held_back(&workers, "hangs"), Some(HeldBack::SlowCalls));
    assert!(wait_of_newcomer(&mut workers, |_, _| takes(1 << 30)) <= 1);
}

#[test]
fn a_tenant_that_fails_is_only_probed_until_it_recovers() {
    let mut workers = Workers::new(32, TenantRules::default());
    workers.send("down", 2_000);
    workers.send("up", 20_000);
    workers.run(6_000, |tenant, _| if tenant == "down" { fails() } else { takes(20) });
    assert!(workers.calls_of("down").count() < 100, "{}", workers.calls_of("down").count());
    assert!(share(&workers, "up", 32) > 0.97);
    assert!(
        matches!(held_back(&workers, "down"), Some(HeldBack::Failing { error, .. }) if error == "HTTP 500")
    );
    assert!(!workers.summary().all_are_failing);

    workers.run(6_000, |_, _| takes(20));
    assert_eq!(
        workers.calls_of("down").filter(|call| call.outcome == Outcome::Done).count(),
        2_000
    );
}

#[test]
fn the_handler_is_down_only_when_several_tenants_fail_and_none_succeeds() {
    let mut workers = Workers::new(32, TenantRules::default());
    workers.send("one", 100);
    workers.run(4_000, |_, _| fails());
    assert_eq!((workers.summary().backed_off, workers.summary().all_are_failing), (1, false));
    workers.send("two", 100);
    workers.run(1_000, |_, _| fails());
    assert!(workers.summary().all_are_failing);
}

#[test]
fn a_busy_tenant_is_sent_less_and_spends_no_attempts() {
    let mut workers = Workers::new(32, TenantRules::default());
    workers.send("limited", 300);
    workers.send("other", 20_000);
    let (mut second, mut accepted) = (0, 0);
    workers.run(20_000, |tenant, now| {
        if tenant == "other" {
            return takes(50);
        }
        accepted =
            if std::mem::replace(&mut second, now / 1_000) == second { accepted + 1 } else { 1 };
        if accepted <= 20 { takes(5) } else { is_busy() }
    });
    let limited = || workers.calls_of("limited");
    assert_eq!(limited().filter(|call| call.outcome == Outcome::Done).count(), 300);
    assert!(limited().count() < 600 && limited().all(|call| call.attempt == 1));
}

#[test]
fn only_a_message_that_is_busy_while_its_tenants_others_succeed_spends_attempts() {
    for (others, spent) in [("another", 0), ("stuck", 2)] {
        let mut workers = Workers::new(1, TenantRules::default());
        workers.send("stuck", 1);
        for _ in 0..3 {
            workers.run(100, |_, _| is_busy());
            workers.send(others, 1);
            workers.run(901, |_, _| takes(5));
        }
        assert_eq!(workers.last.summary.totals.failed, spent);
    }
}

#[test]
fn a_paused_tenant_is_parked_until_it_is_resumed() {
    let mut workers = Workers::new(4, TenantRules::default());
    let pauses = Pauses { tenants: ["acme".to_owned()].into(), ..Pauses::default() };
    workers.queue.handle(Event::PausesChanged(pauses));
    ["acme", "Acme"].into_iter().for_each(|tenant| workers.send(tenant, 10));
    workers.run(100, |_, _| takes(1));
    assert_eq!((workers.calls.len(), workers.calls_of("Acme").count()), (10, 10));
    assert_eq!(
        (workers.summary().tenants[0].parked, held_back(&workers, "acme")),
        (10, Some(HeldBack::Paused))
    );
    workers.queue.handle(Event::PausesChanged(Pauses::default()));
    workers.run(100, |_, _| takes(1));
    assert_eq!(workers.calls_of("acme").count(), 10);
}

#[test]
fn tenants_without_work_are_forgotten_unless_a_rate_limit_still_counts() {
    let rules = with_override("rare", TenantLimits { rate_limit: Some(0.2), ..Default::default() });
    let mut workers = Workers::new(32, rules);
    (0..500).for_each(|tenant| workers.send(&tenant.to_string(), 2));
    workers.send("rare", 1);
    workers.run(3_000, |_, _| takes(1));
    workers.send("rare", 1);
    workers.run(10_000, |_, _| takes(1));
    let starts = Vec::from_iter(workers.calls_of("rare").map(|call| call.start));
    assert!(starts[1] - starts[0] > 4_900, "{starts:?}");
    // It would go on looking at intervals for as long as it remembered any tenant.
    assert_eq!((workers.summary().count, workers.queue.scheduler.next_deadline()), (0, None));
}

#[test]
fn a_tombstone_takes_the_tenant_of_its_key_and_order_goes_across_tenants() {
    let tenants = Some(TenantRules::default());
    let mut queue = TestQueue::new(SchedulerSettings { tenants, ..settings(Order::Key) });
    let entries =
        [(0, 1), (1, 1), (2, 1), (3, 2)].map(|(offset, key)| IndexEntry { key, ..message(offset) });
    let mut index = queue.index(&entries);
    index.tenants = [Some("acme"), None, Some("other"), None].into_iter().collect();
    queue.announce(staged(4).unread, vec![index]);
    let published = |queue: &mut TestQueue| {
        let decisions = queue.decide();
        let offsets = queue.runs(&decisions).into_iter().flat_map(|(_, offsets)| offsets);
        let tenants = decisions
            .runs
            .iter()
            .flat_map(|run| run.entries.iter().map(|of| run.tenant(of).unwrap()));
        let mut all = Vec::from_iter(
            offsets.zip(tenants).map(|(offset, tenant)| format!("{offset} {tenant}")),
        );
        all.sort();
        all
    };
    assert_eq!(published(&mut queue), ["0 acme", "1 acme", "3 "]);
    [0, 1].into_iter().for_each(|offset| queue.report(offset, Outcome::Done));
    assert_eq!(published(&mut queue), ["2 other"]);
}

#[test]
fn a_tenant_with_few_messages_is_named_when_they_keep_failing() {
    let mut workers = Workers::new(4, TenantRules::default());
    workers.send("down", 2);
    workers.run(2_010, |_, _| fails());
    workers.send("down", 1);
    workers.run(500, |_, _| fails());
    assert!(matches!(held_back(&workers, "down"), Some(HeldBack::Failing { .. })));
}

#[test]
fn many_tenants_whose_calls_time_out_leave_slots_to_others() {
    let mut workers = Workers::new(24, TenantRules::default());
    (0..30).for_each(|tenant| workers.send(&tenant.to_string(), 10));
    let times_out = |_: &str, _| (2_000, fails().1);
    workers.run(6_500, times_out);
    assert!(wait_of_newcomer(&mut workers, times_out) <= 1);
}

#[test]
fn a_rate_limit_goes_on_when_the_clock_is_set_back() {
    let rules =
        with_override("paced", TenantLimits { rate_limit: Some(10.0), ..Default::default() });
    let mut workers = Workers::new(4, rules);
    workers.run(10_000, |_, _| takes(1));
    workers.send("paced", 100);
    workers.run(50, |_, _| takes(1));
    workers.queue.now.0 -= 9_000;
    workers.send("paced", 1);
    workers.queue.decide();
    workers.run(1_000, |_, _| takes(1));
    assert!((10..=11).contains(&workers.calls.len()), "{}", workers.calls.len());
}

#[test]
fn one_sweep_follows_a_key_through_its_tenants_also_after_the_first_is_forgotten() {
    let tenants = Some(TenantRules::default());
    let mut queue = TestQueue::new(SchedulerSettings { tenants, ..settings(Order::Partition) });
    let entry = |offset| SetAsideEntry { offset, key: 1, priority: NORMAL, ..Default::default() };
    let announce = |queue: &mut TestQueue, offsets: std::ops::Range<i64>| {
        let tenant =
            |offset| Some(if offset == 0 { "first" } else { ["a", "b", "c"][offset as usize % 3] });
        let (entries, tenants) =
            (offsets.clone().map(entry).collect(), offsets.map(tenant).collect());
        let announcement =
            Announcement { levels: rules().levels, entries, tenants, ..Default::default() };
        queue.handle(Event::Staged(staged(100), Vec::new(), announcement));
    };
    announce(&mut queue, 0..100);
    let mut sweep = queue.decide().sweeps.remove(0).1.unwrap();
    assert_eq!(sweep.entries.len(), 100);

    sweep.entries.truncate(2);
    queue.answer(100, &sweep);
    queue.decide();
    queue.report(0, Outcome::Done);
    (0..10).for_each(|_| drop(queue.wait(300)));
    queue.report(1, fails().1);
    queue.decide();
    let summary = queue.wait(300).summary.tenants.unwrap();
    assert_eq!(summary.tenants.iter().map(|of| of.parked + of.runnable).sum::<u64>(), 99);
}
