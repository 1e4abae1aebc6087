//! `offramp seek`.

use std::time::SystemTime;

use offramp_tests::{Output, QUEUE, Reply, Scenario};

use crate::common::{epoch_ms, park_failures};

fn seek(s: &Scenario, arguments: &[&str]) -> Output {
    s.offramp(&[&["seek", QUEUE, "--yes"], arguments].concat())
}

#[test]
fn a_running_queue_replays_with_the_same_ids_and_skips_what_is_parked() {
    let s = Scenario::with_partitions(2);
    park_failures(&s);
    s.handler.reply(|call| Reply::fail_if(call.number() == 18));
    s.produce(0..20);
    s.run();
    s.await_committed(0, 9);
    s.await_committed(1, 10);

    let ask = |answer: &[u8]| {
        let arguments = ["seek", QUEUE, "--partition", "1", "--to-offset", "8"];
        s.spawn_with_input(s.command("offramp").args(arguments), answer).wait()
    };
    ask(b"").assert_code(1).assert_says(&["10 -> 8", "runs 2 again", "nothing has moved"]);
    seek(&s, &["--to-offset", "11"]).assert_code(1).assert_says(&["from 0 to 10"]);
    seek(&s, &[]).assert_code(2);
    s.handler.assert_each_once(0..20);

    ask(b"Y\r\n").assert_code(0);
    let calls = s.await_calls(22);
    let mut again: Vec<_> = calls[20..].iter().map(|call| call.number()).collect();
    again.sort();
    assert_eq!(again, [17, 19]);
    let calls = s.handler.calls_of(17);
    assert_eq!((calls[1].id(), calls[1].attempt()), (calls[0].id(), 1));

    seek(&s, &["--partition", "0", "--to-latest"]).assert_code(0).assert_says(&["skips 1,"]);
    s.await_drained();
    s.await_status("nothing left", |queue| queue.is_idle() && queue.parked_bytes == 0);
    assert_eq!(s.handler.calls().len(), 22);
}

#[test]
fn a_stopped_queue_seeks_by_time_and_keeps_the_seek_without_redis() {
    let s = Scenario::new();
    let hour_ago = epoch_ms(SystemTime::now()) - 3_600_000;
    s.produce_with(0..10, |record| record.timestamp_ms(hour_ago));
    s.produce(10..15);
    let member = s.group.join(&s.topic);
    member.consume(1);
    seek(&s, &["--to-latest"]).assert_code(1).assert_says(&["has members"]);
    drop(member);
    s.group.await_members(0);

    seek(&s, &["--to-time", "2999-01-01"]).assert_code(0);
    assert_eq!(s.committed(0), Some(15));
    for _ in 0..2 {
        seek(&s, &["--to-time", "30m"]).assert_code(0);
        assert_eq!(s.committed(0), Some(10));
    }
    s.redis.flush();
    s.run_until_drained();
    s.handler.assert_each_once(10..15);

    seek(&s, &["--to-earliest"]).assert_code(0).assert_says(&["runs 15 again"]);
    s.run_until_drained();
    assert_eq!(s.handler.assert_none_lost(0..15), 5);
}

#[test]
fn exactly_once_seeks_only_forwards() {
    let s = Scenario::new();
    s.set("handler", serde_json::json!({ "type": "rust" })).set("delivery", "exactly-once");
    s.produce(0..10);
    seek(&s, &["--to-offset", "6"]).assert_code(0);
    seek(&s, &["--to-offset", "5"]).assert_code(1).assert_says(&["exactly-once"]);
    assert_eq!(s.committed(0), Some(6));
}
