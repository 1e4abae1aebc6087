//! A log that has lost records which Offramp had read, as after an unclean leader election.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;

use offramp_tests::{Kafka, Scenario};

#[test]
fn records_that_take_the_place_of_ones_already_read_run() {
    let mut data = PathBuf::new();
    let kafka = Arc::new(Kafka::private_with(|command| {
        data = PathBuf::from(command.get_args().nth(1).expect("serve DIR")).join("data");
    }));
    let queues = [(); 3].map(|()| {
        let s = Scenario::builder().kafka(kafka.clone()).build();
        s.produce(0..10);
        let log = data.join(format!("{}-0/{:020}.log", s.topic, 0));
        let kept_bytes = fs::metadata(&log).unwrap().len();
        s.produce(10..20);
        let offramp = s.run();
        s.await_drained();
        (s, offramp, log, kept_bytes)
    });
    // One is only out of touch, one is restarted, and one loses Redis too. When they look again, the
    // log is longer than it was, so only its leader epochs show what has happened.
    let [(_, frozen, ..), (restarted, first, ..), (flushed, second, ..)] = &queues;
    frozen.freeze();
    first.stop();
    second.stop();
    flushed.redis.flush();
    kafka.stop();
    for (_, _, log, kept_bytes) in &queues {
        File::options().write(true).open(log).unwrap().set_len(*kept_bytes).unwrap();
        // The broker then reads the log itself to find its end.
        fs::remove_file(log.with_extension("index")).unwrap();
    }
    kafka.start();
    for (s, ..) in &queues {
        assert_eq!(kafka.ends(&s.topic), [10]);
        s.produce(20..50);
    }

    frozen.thaw();
    restarted.run();
    flushed.run();
    for (s, ..) in &queues {
        let problem = s.await_problem_where("topic_recreated", |of| of.mentions("truncated"));
        assert_eq!(problem.offset, Some(10));
        s.await_drained();
        s.await_successes(50);
        s.handler.assert_each_once(0..50);
    }
}
