//! Exactly-once, beside a consumer that commits each payment with its offset.

use std::time::Duration;

use offramp_tests::{Ledger, Postgres};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use tokio_postgres::NoTls;

use crate::bench::{Bench, time_bare, time_drain};
use crate::report::{Row, Target};
use crate::topics::PARTITIONS;

const ACCOUNTS: u64 = 10_000;

pub fn exactly_once(bench: &Bench) -> Vec<Row> {
    let ledger = Ledger::new(Postgres::new(&["-c", "fsync=on"]), ACCOUNTS);
    ledger.db.query("CREATE TABLE offsets (part integer PRIMARY KEY, next bigint NOT NULL)");
    let load = |messages| {
        let topic = bench.empty_topic();
        let producer = bench.kafka.producer(&[("linger.ms", "20")]);
        producer.send(&topic, (0..messages).map(|number| ledger.payment(number)));
        topic
    };
    // The slower side gets fewer, so that both run for about as long.
    let (many, few) = (bench.messages / 10, bench.messages / 50);
    let (ours, theirs) = (load(many), load(few));
    let ends: Vec<_> = bench.kafka.ends(&theirs).iter().map(i64::to_string).collect();
    let reset = || {
        ledger.db.query("UPDATE accounts SET balance = 0; TRUNCATE offsets");
        ledger.db.query("VACUUM");
    };
    let rounds = bench.rounds(|| {
        reset();
        let (brokers, url) = (bench.kafka.brokers(), ledger.db.url());
        let bare = time_bare(&["book", brokers, &theirs, &url, &ends.join(",")], few);
        ledger.assert_booked_once(0..few);

        reset();
        let s = bench.queue(&ours);
        s.set("delivery", "exactly-once").set("order", "key").set("concurrency", PARTITIONS);
        s.set("handler", ledger.handler());
        let offramp = time_drain(&s, many);
        ledger.assert_booked_once(0..many);
        (offramp.per_second(), bare.per_second())
    });
    let case = "`exactly-once`, key order, 4 connections, `fsync` on; 1/10 of the backlog";
    vec![Row::ratio(case, "a transaction per message", "/s", &rounds, Target::AtLeast(3.0))]
}

/// The other side: a thread and a connection for each partition, which keeps key order.
pub fn book(brokers: &str, topic: &str, url: &str, ends: &[i64]) {
    std::thread::scope(|scope| {
        for (partition, &end) in (0..).zip(ends) {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            scope.spawn(move || {
                runtime.unwrap().block_on(book_partition(brokers, topic, url, partition, end))
            });
        }
    });
}

async fn book_partition(brokers: &str, topic: &str, url: &str, partition: i32, end: i64) {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", brokers).set("group.id", "bare");
    config.set("enable.auto.commit", "false").set("fetch.queue.backoff.ms", "1");
    let consumer: BaseConsumer = config.create().unwrap();
    let mut assignment = TopicPartitionList::new();
    assignment.add_partition_offset(topic, partition, Offset::Offset(0)).unwrap();
    consumer.assign(&assignment).unwrap();

    let (mut client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    let credit = client.prepare(Ledger::STATEMENT).await.unwrap();
    let note = "INSERT INTO offsets VALUES ($1, $2) ON CONFLICT (part) DO UPDATE SET next = $2";
    let note = client.prepare(note).await.unwrap();
    for next in 1..=end {
        let message = consumer.poll(Duration::from_secs(60)).expect("a message").unwrap();
        let account: i64 = str::from_utf8(message.key().unwrap()).unwrap().parse().unwrap();
        let payment: serde_json::Value =
            serde_json::from_slice(message.payload().unwrap()).unwrap();
        let amount = payment["amount"].as_i64().unwrap();
        let transaction = client.transaction().await.unwrap();
        transaction.execute(&credit, &[&account, &amount]).await.unwrap();
        transaction.execute(&note, &[&partition, &next]).await.unwrap();
        transaction.commit().await.unwrap();
    }
    // Closing waits for the last fetch, and is no part of booking.
    std::mem::forget(consumer);
}
