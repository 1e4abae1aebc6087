//! The recipes of docs/change-feeds.md, as they are printed, with a worker killed on the way.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use offramp_tests::{Postgres, Record, Reply, Scenario, wait};
use serde_json::{Value, json};

const PAGE: &str = include_str!("../../docs/change-feeds.md");

fn block(language: &str, number: usize) -> &'static str {
    let rest = PAGE.split(&format!("```{language}\n")).nth(number + 1).unwrap();
    rest.split("```").next().unwrap()
}

/// The page's queue with this number, on the scenario's topic.
fn recipe(number: usize) -> Scenario {
    let (s, page) =
        (Scenario::with_partitions(3), toml::from_str::<Value>(block("toml", number)).unwrap());
    let queue = page["queues"].as_object().unwrap().values().next().unwrap();
    for (name, value) in queue.as_object().unwrap().iter().filter(|(name, _)| *name != "topics") {
        s.set(name, value.clone());
    }
    s
}

/// Each change's id, and its number unless it is a delete.
fn changes(count: u64) -> impl Iterator<Item = (u64, Option<u64>)> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..count).map(move |number| (random.u64(..count / 7), (random.u8(..5) > 0).then_some(number)))
}

/// The number of each remaining row's last change.
fn source(count: u64) -> BTreeMap<u64, u64> {
    let last = BTreeMap::from_iter(changes(count));
    last.into_iter().filter_map(|(id, number)| Some((id, number?))).collect()
}

fn run_with_a_crash(s: &Scenario) {
    s.run_without_workers();
    let worker = s.run_only("worker");
    s.await_status("some done", |queue| queue.done_total > 0);
    worker.kill();
    s.run_only("worker");
    wait::within(wait::patience() * 4, "the feed to end", || s.status().is_idle().then_some(()));
    s.await_drained();
    assert!(s.dead_letters().is_empty());
}

#[test]
fn both_copies_end_equal_to_their_source() {
    copy_to_a_rest_index(2_000);
    copy_to_a_table(2_000);
}

#[test]
#[ignore = "it takes a minute without optimization"]
fn both_copies_end_equal_to_their_source_after_20_000_changes() {
    copy_to_a_rest_index(20_000);
    copy_to_a_table(20_000);
}

fn copy_to_a_rest_index(count: u64) {
    let (s, index) = (recipe(0), Arc::new(Mutex::new(BTreeMap::new())));
    let url = block("toml", 0).split('"').find(|text| text.starts_with("http://")).unwrap();
    s.set("handler.url", url.replace("http://search:9200", s.handler.url().trim_end_matches('/')));
    let items = index.clone();
    s.handler.reply(move |call| {
        let id: u64 = call.path.strip_prefix("/items/_doc/").unwrap().parse().unwrap();
        let mut items = items.lock().unwrap();
        match call.method.as_str() {
            "PUT" => Reply::status(items.insert(id, call.number()).map_or(201, |_| 200)),
            "DELETE" => Reply::status(items.remove(&id).map_or(404, |_| 200)),
            _ => Reply::status(405),
        }
    });
    s.send(changes(count).map(|(id, number)| {
        number.map(Record::numbered).unwrap_or_default().key(json!({ "id": id }).to_string())
    }));
    run_with_a_crash(&s);
    assert!(*index.lock().unwrap() == source(count));
}

/// The records of one change, as Debezium's JSON converter writes them.
fn debezium(id: u64, number: Option<u64>) -> Vec<Record> {
    let columns = json!([
        { "field": "id", "type": "int64" },
        { "field": "name", "type": "string" },
        { "field": "born", "type": "int32", "name": "io.debezium.time.Date" },
        { "field": "seen_at", "type": "int64", "name": "io.debezium.time.MicroTimestamp" },
        { "field": "balance", "type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": { "scale": "2" } },
        { "field": "photo", "type": "bytes" },
        { "field": "settings", "type": "string", "name": "io.debezium.data.Json" },
    ]);
    let after = number.map(|number| {
        let bytes = BASE64_STANDARD.encode((number as u32).to_be_bytes());
        json!({
            "id": id, "name": number.to_string(), "born": number, "seen_at": number,
            "balance": bytes, "photo": bytes, "settings": json!({ "n": number }).to_string(),
        })
    });
    let key =
        json!({ "schema": { "type": "struct", "fields": [columns[0]] }, "payload": { "id": id } });
    let fields = json!([{ "field": "after", "type": "struct", "fields": columns }, { "field": "op", "type": "string" }]);
    let payload = json!({ "after": after, "op": if number.is_some() { "u" } else { "d" } });
    let event = json!({ "schema": { "type": "struct", "fields": fields }, "payload": payload });
    let (event, tombstone) = (Record::new(event.to_string()), Record::default());
    // A connector may be told to write no tombstones, and compaction may leave nothing else.
    let records = match (number, id % 3) {
        (Some(_), _) | (None, 0) => vec![event],
        (None, 1) => vec![tombstone],
        _ => vec![event, tombstone],
    };
    records.into_iter().map(|record| record.key(key.to_string())).collect()
}

fn copy_to_a_table(count: u64) {
    let (s, db) = (recipe(1), Postgres::new(&[]));
    db.query(block("sql", 0));
    s.set("handler.url", db.url());
    s.send(changes(count).flat_map(|(id, number)| debezium(id, number)));
    run_with_a_crash(&s);
    let rows = db.query(
        "SELECT id, name, born - DATE '1970-01-01', (extract(epoch FROM seen_at) * 1000000)::int,
                (balance * 100)::int, ('x' || encode(photo, 'hex'))::bit(32)::int, settings -> 'n'
         FROM customers ORDER BY id",
    );
    let row = |(id, number): (u64, u64)| [id, number, number, number, number, number, number];
    let expected = source(count).into_iter().map(|of| row(of).map(|cell| Some(cell.to_string())));
    assert!(rows == Vec::from_iter(expected), "the first row is {:?}", rows[0]);
}
