//! The `postgres` handler behind PgBouncer in transaction mode.

use offramp_tests::{Postgres, Record, Scenario};
use serde_json::json;

#[test]
fn queues_that_share_a_pooler_each_run_their_own_statement() {
    let db = Postgres::new(&[]);
    let pooler = db.pooler(2);
    // An enum makes the client look its type up, with statements that it leaves prepared.
    db.query(
        "CREATE TYPE kind AS ENUM ('a', 'b');
         CREATE TABLE a (kind kind, n bigint); CREATE TABLE b (kind kind, n bigint)",
    );
    let url = db.url().replace(&db.address(), &pooler.address());
    let queues = ["a", "b"].map(|table| {
        let (s, statement) = (Scenario::new(), format!("INSERT INTO {table} VALUES ($1, $2)"));
        let params = ["/kind", "offset"];
        s.set(
            "handler",
            json!({ "type": "postgres", "url": url, "statement": statement, "params": params }),
        );
        s.set("delivery", "exactly-once").set("concurrency", 4).set("retry.max_attempts", 1);
        (s, Record::new(json!({ "kind": table }).to_string()))
    });
    // Each new process counts its statements' names from the start again.
    for _ in 0..3 {
        let running = queues.each_ref().map(|(s, record)| {
            s.offramp(&["check"]).assert_code(0);
            s.send(vec![record.clone(); 1000]);
            s.start(&["run", "--until-drained"])
        });
        running
            .iter()
            .for_each(|run| _ = run.wait().assert_code(0).assert_says(&["0 dead letters"]));
    }
    for table in ["a", "b"] {
        let own = format!("SELECT count(DISTINCT n) FROM {table} WHERE kind = '{table}'");
        assert_eq!(
            (db.number(&own), db.number(&format!("SELECT count(*) FROM {table}"))),
            (3000, 3000)
        );
    }
}
