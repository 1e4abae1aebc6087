//! The main job: a feed of changes is copied to two stores under default settings, through faults.

use std::collections::BTreeMap;

use offramp_tests::{Postgres, QUEUE, Record, Reply, SERVICES, Scenario, wait};
use serde_json::json;

const CHANGES: u64 = 20_000;
const KEYS: u64 = 3_000;
const APPLY: &str = "WITH deleted AS (DELETE FROM items WHERE id = $1 AND $2::bigint IS NULL)
    INSERT INTO items SELECT $1, $2 WHERE $2 IS NOT NULL
    ON CONFLICT (id) DO UPDATE SET value = excluded.value";

/// One in five is a delete.
fn change(number: u64) -> Record {
    let mut random = fastrand::Rng::with_seed(number);
    let record = if random.u8(..5) == 0 { Record::default() } else { Record::numbered(number) };
    record.key(random.u64(..KEYS).to_string())
}

/// `OFFRAMP_TEST_PROGRAM` may name another build, such as a release.
#[test]
#[ignore = "it waits for several default leases"]
fn both_stores_end_equal_to_the_source() {
    let (builder, db) = (Scenario::builder().partitions(3), Postgres::new(&[]));
    let program = std::env::var_os("OFFRAMP_TEST_PROGRAM");
    let s = program.into_iter().fold(builder, |builder, path| builder.offramp(path.into())).build();
    db.query("CREATE TABLE items (id bigint PRIMARY KEY, value bigint)");
    let table_group = s.kafka.group(&format!("{}-table", s.group.name()));
    let http = json!({ "type": "http", "url": s.handler.url() });
    let sql = json!({ "type": "postgres", "url": db.url(), "statement": APPLY, "params": ["key", "value"] });
    let queue =
        |group: &str, handler| json!({ "topics": [s.topic], "group": group, "handler": handler });
    let queues =
        json!({ QUEUE: queue(s.group.name(), http), "table": queue(table_group.name(), sql) });
    s.config.set("queues", queues);
    s.handler.reply(|_| Reply::ok().after_ms(fastrand::u64(..20)));

    let (mut fleet, changes) = (s.run_apart(), Vec::from_iter((0..CHANGES).map(change)));
    // Each fault comes while a part of the feed is half done.
    for (fault, part) in changes.chunks(changes.len() / 8).enumerate() {
        let before = s.handler.count(|_| true);
        s.send(part.to_vec());
        wait::within(wait::patience() * 2, "further calls", || {
            (s.handler.count(|_| true) > before + part.len() / 2).then_some(())
        });
        match fault {
            0..4 => {
                fleet[fault].kill();
                fleet[fault] = s.run_only(SERVICES[fault]);
            }
            4 | 7 => s.redis.flush(),
            5 => s.redis.snapshot(),
            _ => s.redis.restart(),
        }
    }
    wait::within(wait::patience() * 3, "both queues to finish", || {
        s.status_of_all().queues.iter().all(|queue| queue.is_idle()).then_some(())
    });
    s.await_drained();
    s.await_drained_by(&table_group, &s.topic);

    s.handler.assert_last_values(&changes);
    let text =
        |bytes: &Option<Vec<u8>>| bytes.clone().map(|bytes| String::from_utf8(bytes).unwrap());
    let mut source = BTreeMap::from_iter(changes.iter().map(|of| (text(&of.key), text(&of.value))));
    source.retain(|_, value| value.is_some());
    let rows = db.query("SELECT id, value FROM items").into_iter();
    let table = BTreeMap::from_iter(rows.map(|row| (row[0].clone(), row[1].clone())));
    assert!(table == source, "the table has {} rows, and the source {}", table.len(), source.len());
}
