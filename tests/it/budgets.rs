//! Redis holds a bounded number of bytes, whatever the backlog.

use offramp_tests::{Record, Scenario, wait};
use serde_json::json;

use crate::common::{BULKY, MIB, park_failures, produce_bulky, seconds};

#[test]
fn max_staged_bounds_redis_and_the_memory_comes_back() {
    let s = Scenario::with_partitions(4);
    s.set("max_staged", "4MiB").set("handler", json!({ "type": "noop" }));
    produce_bulky(&s, 0..10_000);
    let empty = s.redis.used_memory_bytes();
    s.run_without_workers();
    s.await_problem("staging_full");
    let is_bounded = || s.redis.used_memory_bytes() <= empty + 6 * MIB;
    wait::throughout(seconds(2), "Redis grew by at most 1.5 times the budget", is_bounded);
    let status = s.status();
    assert!((2 * MIB..=5 * MIB).contains(&status.staged_bytes), "{status:?}");
    assert_eq!(status.unread, Some(10_000 - status.ready));

    s.run_only("worker");
    await_memory_back(&s, empty, 10_000);
    s.await_no_problem("staging_full");
}

#[test]
fn a_full_redis_only_makes_staging_wait() {
    let s = Scenario::builder().partitions(2).redis(&["--maxmemory", "4mb"]).build();
    s.set("handler", json!({ "type": "noop" }));
    produce_bulky(&s, 0..10_000);
    let empty = s.redis.used_memory_bytes();
    s.run_without_workers();
    s.await_problem("redis_full");

    s.run_only("worker");
    await_memory_back(&s, empty, 10_000);
    s.await_no_problem("redis_full");
}

fn await_memory_back(s: &Scenario, empty: u64, messages: u64) {
    s.await_drained();
    assert_eq!(s.status().done_total, messages);
    s.until("no batch left", || s.redis.keys("offramp:{jobs}:batch:*").is_empty());
    s.until("the memory to come back", || s.redis.used_memory_bytes() <= empty + 2 * MIB);
}

#[test]
fn a_small_partition_gets_its_turn_beside_a_huge_one() {
    let s = Scenario::with_partitions(2);
    s.set("max_staged", "1MiB").set("concurrency", 4);
    s.send((0..3_000).map(|n| Record::numbered(n).padded(BULKY).partition(0)));
    s.run_without_workers();
    s.await_problem("staging_full");
    s.send([Record::numbered(3_000).partition(1)]);
    s.run_only("worker");
    s.await_call_of(3_000);
    let place = s.handler.numbers().iter().position(|&n| n == 3_000).unwrap();
    assert!(place < 1_500, "it ran after {place} others");
}

#[test]
fn stragglers_do_not_pin_their_batches() {
    let s = Scenario::new();
    s.set("max_staged", "2MiB").set("max_parked", "2MiB");
    s.set("handler", json!({ "type": "noop", "fail_every": 100 }));
    park_failures(&s);
    // Every batch has a straggler, and together the batches are five times both budgets.
    s.produce_with(0..20_000, |record| record.padded(1_000));
    let empty = s.redis.used_memory_bytes();
    s.run();
    let status = s.await_status("the rest done", |q| (q.done_total, q.parked) == (19_800, 200));
    assert!((200_000..=2 * MIB).contains(&status.parked_bytes), "{status:?}");
    s.until("Redis to shrink", || s.redis.used_memory_bytes() <= empty + 3 * MIB);
    assert_eq!(s.committed(0), Some(0));
}

#[test]
fn stragglers_keep_their_bytes_when_they_are_copied() {
    let s = Scenario::new();
    s.set("max_staged", "1MiB").set("max_parked", "1MiB");
    let record = |n: u64| {
        let record = Record::numbered(n).key(format!("k{n}")).padded(BULKY);
        if n.is_multiple_of(50) { record.header("offramp-delay", "8s") } else { record }
    };
    s.send((0..1_500).map(record));
    s.run_until_drained();
    s.handler.assert_each_once(0..1_500);
    for call in s.handler.calls() {
        let sent = record(call.offset() as u64);
        assert!(call.key() == sent.key && Some(call.body.to_vec()) == sent.value);
    }
}

#[test]
fn under_at_most_once_beyond_max_parked_only_the_partition_at_fault_stops() {
    let s = Scenario::with_partitions(2);
    s.set("max_staged", "2MiB").set("max_parked", "1MiB");
    s.set("delivery", "at-most-once").set("retry", json!(null));
    let delayed = |n| Record::numbered(n).padded(BULKY).header("offramp-delay", "1h").partition(0);
    s.send((10_000..13_000).map(delayed));
    let empty = s.redis.used_memory_bytes();
    s.run();
    s.await_problem("parked_full");

    s.send((0..1_000).map(|n| Record::numbered(n).padded(BULKY).partition(1)));
    s.await_successes(1_000);
    s.handler.assert_each_once(0..1_000);
    assert!(s.status().unread > Some(1_500));
    s.until("Redis to be within both budgets", || s.redis.used_memory_bytes() <= empty + 5 * MIB);
}
