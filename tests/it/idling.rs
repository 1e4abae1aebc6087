//! A queue with nothing to do looks less often, and misses nothing by that.

use offramp_tests::{QUEUE, Scenario, wait};

use crate::common::{scripts_run, seconds};

/// With work, each of the five services calls Redis at least once a second.
fn await_lull(s: &Scenario) {
    wait::until("two seconds without a call", || {
        let before = scripts_run(&s.redis);
        std::thread::sleep(seconds(2));
        scripts_run(&s.redis) == before
    });
}

#[test]
fn an_idle_queue_wakes_for_a_message_a_seek_and_the_loss_of_redis() {
    let s = Scenario::new();
    s.set("lease", "16s");
    s.produce(0..1);
    s.run();
    s.await_drained();

    await_lull(&s);
    s.produce(1..2);
    s.await_drained();

    await_lull(&s);
    s.offramp(&["seek", QUEUE, "--yes", "--to-offset", "1"]).assert_code(0);
    s.await_successes(3);
    s.await_drained();

    await_lull(&s);
    s.redis.query::<()>(&["FLUSHALL"]);
    s.produce(2..3);
    s.await_drained();
    assert_eq!(s.handler.numbers(), [0, 1, 1, 2]);
    assert_eq!(s.status().workers, 1);
}
