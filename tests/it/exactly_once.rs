//! Receipts, floors and dead letters under `delivery = "exactly-once"`.

use std::ops::Range;

use offramp_tests::{Ledger, Postgres, Process, QUEUE, Record, Scenario};

fn ledger_queue() -> (Scenario, Ledger) {
    let (s, ledger) = (Scenario::new(), Ledger::new(Postgres::new(&[]), 10));
    s.set("delivery", "exactly-once").set("handler", ledger.handler()).set("concurrency", 2);
    (s, ledger)
}

fn pay(s: &Scenario, ledger: &Ledger, numbers: Range<u64>) {
    s.send(numbers.map(|n| ledger.payment(n)));
}

fn await_floor(s: &Scenario, ledger: &Ledger, offset: i64) {
    s.await_committed(0, offset);
    let floor = "SELECT coalesce(max(floor), 0) FROM offramp_receipts_floors";
    s.until("the floor to follow the commit", || ledger.db.number(floor) == offset);
}

/// Lets a worker commit this payment while Redis hears nothing of it, and kills the worker.
fn book_unacknowledged(s: &Scenario, ledger: &Ledger, number: u64) {
    // The commit waits for the gate, and goes through although its worker is gone.
    ledger.db.query(
        "CREATE TABLE IF NOT EXISTS gate (); DELETE FROM gate;
         CREATE OR REPLACE FUNCTION wait() RETURNS trigger AS $$ BEGIN
           WHILE NOT EXISTS (SELECT FROM gate) LOOP PERFORM pg_sleep(0.02); END LOOP; RETURN NULL;
         END $$ LANGUAGE plpgsql;
         CREATE CONSTRAINT TRIGGER wait AFTER UPDATE ON accounts INITIALLY DEFERRED
           FOR EACH ROW EXECUTE FUNCTION wait()",
    );
    let worker = s.run_only("worker");
    pay(s, ledger, number..number + 1);
    await_backend(s, ledger, "query = 'COMMIT' AND wait_event = 'PgSleep'");
    worker.kill();
    ledger.db.query("INSERT INTO gate DEFAULT VALUES");
    ledger.db.query("DROP TRIGGER wait ON accounts");
}

fn await_backend(s: &Scenario, ledger: &Ledger, condition: &str) {
    let count = format!("SELECT count(*) FROM pg_stat_activity WHERE {condition}");
    s.until(&format!("a backend with {condition}"), || ledger.db.number(&count) > 0);
}

fn offramp(s: &Scenario, words: &str) {
    s.offramp(&words.split(' ').collect::<Vec<_>>()).assert_code(0);
}

#[test]
fn receipts_stop_the_repeats_of_a_lost_redis_and_are_pruned_behind_the_commit() {
    let (s, ledger) = ledger_queue();
    let [_, _, _, committer]: [Process; 4] = s.run_apart();
    pay(&s, &ledger, 0..300);
    await_floor(&s, &ledger, 300);
    committer.kill();
    pay(&s, &ledger, 300..1000);
    s.await_status("all done", |queue| queue.done_total == 1000);
    assert_eq!(ledger.db.number("SELECT count(*) FROM offramp_receipts"), 700);

    s.redis.flush();
    s.run_only("committer");
    await_floor(&s, &ledger, 1000);
    assert_eq!(s.status().done_total, 700, "handed out again");
    ledger.assert_booked_once(0..1000);
    assert_eq!(ledger.db.number("SELECT count(*) FROM offramp_receipts"), 0);
}

#[test]
fn an_old_redis_cannot_repeat_what_is_below_the_floor() {
    let (s, ledger) = ledger_queue();
    pay(&s, &ledger, 0..100);
    let staging = crate::common::stage(&s, 100);
    s.redis.snapshot();
    let worker = s.run_only("worker");
    await_floor(&s, &ledger, 100);
    staging.kill();
    worker.kill();

    // As if the restart could not be noticed, Redis hands out again what has no receipt any more.
    s.redis.restart();
    s.redis.query::<()>(&["HDEL", &s.redis.keys("*:v2:state")[0], "checked_on"]);
    s.run_only("prioritizer,worker");
    s.await_status("all done again", |queue| queue.done_total == 100);
    ledger.assert_booked_once(0..100);
}

#[test]
fn a_frozen_worker_loses_its_transaction_and_repeats_nothing() {
    let (s, ledger) = ledger_queue();
    s.set(
        "handler.statement",
        format!("{} AND (SELECT pg_sleep(1) IS NOT NULL)", Ledger::STATEMENT),
    );
    s.run_without_workers();
    let frozen = s.run_only("worker");
    pay(&s, &ledger, 0..1);
    await_backend(&s, &ledger, "wait_event = 'PgSleep'");
    frozen.freeze();

    let other = s.run_only("worker");
    await_floor(&s, &ledger, 1);
    other.stop();
    frozen.thaw();
    pay(&s, &ledger, 1..2);
    s.await_drained();
    ledger.assert_booked_once(0..2);
}

#[test]
fn a_message_that_has_had_its_effect_never_becomes_a_dead_letter() {
    let (s, ledger) = ledger_queue();
    s.set("order", "none").run_without_workers();
    book_unacknowledged(&s, &ledger, 0);
    s.await_status("the message back", |queue| queue.ready == 1 && queue.running == 0);
    pay(&s, &ledger, 1..2);
    s.await_status("both ready", |queue| queue.ready == 2);
    for offset in 0..2 {
        offramp(&s, &format!("message dead-letter {QUEUE} {}/0/{offset}", s.topic));
    }
    assert_eq!(s.status().dead_total, 0, "no worker has looked for their receipts");

    s.run_only("worker");
    s.await_drained();
    let letters = s.dead_letters();
    let offsets: Vec<_> =
        letters.iter().map(|letter| letter.header_text("offramp-offset")).collect();
    assert_eq!(offsets, ["1"]);
    assert!(letters[0].header_text("offramp-error").contains("operator"));
    ledger.assert_booked_once([0]);
}

#[test]
fn a_dead_letter_takes_effect_only_by_redrive_and_then_once() {
    let (s, ledger) = ledger_queue();
    s.set("timeout", "1s").set("retry.max_attempts", 1);
    ledger.db.query("CREATE TABLE nap AS SELECT 600 AS seconds");
    let nap = "(SELECT pg_sleep(seconds) IS NOT NULL FROM nap)";
    s.set("handler.statement", format!("{} AND {nap}", Ledger::STATEMENT));
    // A delayed message holds the commit, so that the next one is not below the floor.
    s.send([Record::new("{}").header("offramp-delay", "1h"), ledger.payment(1)]);
    let process = s.run();
    s.await_status("a dead letter", |queue| queue.dead_total == 1);
    assert!(s.dead_letters()[0].header_text("offramp-error").contains("timed out"));
    let asleep = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    assert_eq!(ledger.db.number(asleep), 0, "the statement was not cancelled");
    process.kill();

    // It would succeed now, and nothing but its receipt remembers that it was given up.
    ledger.db.query("UPDATE nap SET seconds = 0");
    s.redis.flush();
    s.group.commit(&s.topic, 0, 1);
    s.set("timeout", "1m").run();
    await_floor(&s, &ledger, 2);
    assert_eq!(s.dead_letters().len(), 2);
    ledger.assert_booked_once([]);

    offramp(&s, &format!("dead redrive {QUEUE} --all"));
    s.await_drained_by(&s.group, &format!("{}.redrive", s.group.name()));
    ledger.assert_booked_once([1]);
    let kept = ledger.db.query(r#"SELECT "offset" || state FROM offramp_receipts"#);
    assert_eq!(kept, [[Some("1redriven".to_owned())]]);
}

#[test]
fn a_letter_that_is_redriven_twice_takes_effect_once() {
    let (s, ledger) = ledger_queue();
    s.set("retry.max_attempts", 1);
    ledger.db.query("ALTER TABLE accounts ADD CONSTRAINT closed CHECK (balance = 0)");
    pay(&s, &ledger, 0..3);
    let process = s.run();
    await_floor(&s, &ledger, 3);
    process.stop();
    ledger.db.query("ALTER TABLE accounts DROP CONSTRAINT closed");
    ledger.assert_booked_once([]);

    // Each letter has two copies, which run side by side.
    let copies = format!("{}.redrive", s.group.name());
    offramp(&s, &format!("dead redrive {QUEUE} --all"));
    s.send_to(&copies, s.kafka.read(&copies));
    s.run();
    let floor =
        format!("SELECT FROM offramp_receipts_floors WHERE topic = '{copies}' AND floor = 6");
    s.until("the floor to pass the copies", || ledger.db.query(&floor).len() == 1);
    ledger.assert_booked_once(0..3);

    // Once the copies are deleted, only the receipts remember the redrive.
    s.kafka.delete_records(&copies, 0, 6);
    offramp(&s, &format!("dead redrive {QUEUE} --all"));
    assert_eq!(s.kafka.ends(&copies), [9]);
    s.await_drained_by(&s.group, &copies);
    ledger.assert_booked_once(0..3);
    assert_eq!(s.dead_letters().len(), 3);
}

#[test]
fn an_offset_that_is_moved_below_the_floor_stops_its_partition() {
    let (s, ledger) = ledger_queue();
    let target = format!("{QUEUE} --topic {} --partition 0", s.topic);
    let mut process = s.run();
    pay(&s, &ledger, 0..50);
    await_floor(&s, &ledger, 50);
    for (floor, redis_is_lost) in [(50, false), (60, true)] {
        process.stop();
        s.group.commit(&s.topic, 0, 20);
        if redis_is_lost {
            s.redis.flush();
        }
        pay(&s, &ledger, floor..floor + 10);
        process = s.run();
        let problem = s.await_problem("below_floor");
        assert!(problem.mentions(&format!("--to-offset {floor}")), "{problem:?}");
        s.await_problem("paused");
        assert_eq!(s.committed(0), Some(20));
        ledger.assert_booked_once(0..floor);

        offramp(&s, &format!("seek {target} --to-offset {floor} --yes"));
        s.await_no_problem("below_floor");
        offramp(&s, &format!("resume {target}"));
        await_floor(&s, &ledger, floor as i64 + 10);
        ledger.assert_booked_once(0..floor + 10);
    }
}

#[test]
fn a_rust_handlers_failure_undoes_its_own_effect_and_no_other() {
    let (s, ledger) = ledger_queue();
    s.set("handler", serde_json::json!({ "type": "rust" }));
    pay(&s, &ledger, 0..500);
    s.send(
        [
            r#"{"account":1,"amount":-999999999999999}"#,
            r#"{"account":1,"amount":9223372036854775807}"#,
            "{}",
        ]
        .map(Record::new),
    );
    pay(&s, &ledger, 500..1000);
    s.run_without_workers();
    s.spawn(s.command("examples/ledger").arg(QUEUE).env("DATABASE_URL", ledger.db.url()));
    await_floor(&s, &ledger, 1003);

    ledger.assert_booked_once(0..1000);
    let mut letters = s.dead_letters();
    letters.sort_by_key(|letter| letter.header_text("offramp-offset"));
    assert_eq!(letters.len(), 3);
    for (letter, cause) in letters.iter().zip(["overdrawn", "22003", "cannot decode"]) {
        assert_eq!(letter.header_text("offramp-reason"), "rejected");
        assert!(letter.header_text("offramp-error").contains(cause), "{letter:?}");
    }
}
