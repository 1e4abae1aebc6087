//! A handler that is busy gets fewer calls, and one that succeeds at times is not taken to be down.

use std::sync::Mutex;
use std::time::Instant;

use offramp_tests::{Call, Reply, Scenario};

#[test]
fn a_server_that_takes_only_so_many_a_second_is_sent_about_that_many() {
    serve_at_most(50, 300);
}

#[test]
#[ignore = "it takes half a minute at that rate"]
fn a_server_that_takes_twenty_a_second_gets_all_its_messages_in_few_calls() {
    serve_at_most(20, 600);
}

fn serve_at_most(per_second: u32, messages: u64) {
    let s = Scenario::new();
    s.set("retry.max_attempts", 5);
    let (began, taken) = (Instant::now(), Mutex::new((0, 0)));
    s.handler.reply(move |_| {
        let (second, mut taken) = (began.elapsed().as_secs(), taken.lock().unwrap());
        *taken = (second, if taken.0 == second { taken.1 + 1 } else { 1 });
        if taken.1 <= per_second {
            Reply::ok()
        } else {
            Reply::status(429).header("Retry-After", "1")
        }
    });
    s.produce(0..messages);
    s.run();
    (100..=messages).step_by(100).for_each(|done| s.await_successes(done as usize));
    s.await_drained();
    s.handler.assert_each_succeeded_once(0..messages);
    assert_eq!(s.handler.count(|call| call.attempt() > 1), 0);
    let calls = s.handler.count(|_| true) as u64;
    assert!(calls < 3 * messages, "{calls} calls");
}

#[test]
fn a_key_that_is_asked_to_wait_spends_no_attempt_while_others_succeed() {
    let s = Scenario::new();
    s.set("order", "key").set("retry.max_attempts", 2);
    s.handler.reply(|call| match call.number() {
        0 => Reply::status(429).header("Retry-After", "1"),
        _ => Reply::ok(),
    });
    s.produce_keyed(0..1, 1);
    s.run();
    for n in 1..=4 {
        s.until("another refusal", || s.handler.calls_of(0).len() >= n);
        s.produce(n as u64..n as u64 + 1);
        s.await_successes(n);
    }
    s.handler.reply(|_| Reply::ok());
    s.await_drained();
    assert!(s.handler.calls_of(0).iter().map(Call::attempt).all(|attempt| attempt == 1));
}

#[test]
fn a_backlog_that_mostly_succeeds_at_the_third_attempt_does_not_crawl() {
    let s = Scenario::new();
    s.handler.reply(|call| {
        let is_lucky = fastrand::Rng::with_seed(call.number()).u8(..20) == 0;
        Reply::fail_if(!is_lucky && call.attempt() < 3)
    });
    s.produce(0..1_500);
    let process = s.run();
    s.await_successes(1_500);
    let outages = process.log().matches("backing off").count();
    assert!(outages <= 3, "the handler was taken to be down {outages} times");
}
