//! The `postgres` handler, when the server or the schema changes under it.

use std::net::TcpListener;

use offramp_tests::{Ledger, Postgres, Record, Scenario};
use serde_json::json;

use crate::common::assert_letters;

/// Has one connection, and makes a dead letter of any attempt that fails.
fn strict_queue(db: &Postgres, statement: &str) -> Scenario {
    let s = Scenario::new();
    s.set("handler", json!({ "type": "postgres", "url": db.url(), "statement": statement }));
    s.set("handler.params", json!(["value"])).set("concurrency", 1).set("retry.max_attempts", 1);
    s
}

#[track_caller]
fn handle(s: &Scenario, value: &str) {
    s.send([Record::new(value)]);
    s.await_drained();
}

/// Changes a setting of the server, also in its open sessions.
#[track_caller]
fn reload(s: &Scenario, db: &Postgres, name: &str, value: &str) {
    db.query(&format!("ALTER SYSTEM SET {name} = '{value}'"));
    db.query("SELECT pg_reload_conf()");
    s.until("the reload", || column(db, &format!("SHOW {name}")) == [value]);
}

#[track_caller]
fn await_wait_event(s: &Scenario, db: &Postgres, event: &str) {
    let count = format!("SELECT count(*) FROM pg_stat_activity WHERE wait_event = '{event}'");
    s.until(&format!("a backend that waits for {event}"), || db.number(&count) > 0);
}

fn column(db: &Postgres, sql: &str) -> Vec<String> {
    db.query(sql).into_iter().flatten().flatten().collect()
}

#[test]
fn a_message_is_not_done_while_its_commit_waits_for_a_standby() {
    let (s, ledger) = (Scenario::new(), Ledger::new(Postgres::new(&[]), 10));
    let db = &ledger.db;
    // Only the message's own commit waits.
    db.query("ALTER SYSTEM SET synchronous_commit = local");
    db.query("ALTER SYSTEM SET synchronous_standby_names = absent");
    db.restart();
    let replicate = "(SELECT set_config('synchronous_commit', 'on', true) = 'on')";
    s.set("delivery", "exactly-once").set("handler", ledger.handler());
    s.set("handler.statement", format!("{} AND {replicate}", Ledger::STATEMENT));
    s.set("shutdown_timeout", "100ms").run_without_workers();
    s.send([ledger.payment(0)]);
    let worker = s.run_only("worker");
    await_wait_event(&s, db, "SyncRep");
    worker.stop();

    s.run_only("worker");
    await_wait_event(&s, db, "transactionid");
    assert_eq!(s.status().done_total, 0);
    reload(&s, db, "synchronous_standby_names", "");
    s.await_drained();
    ledger.assert_booked_once([0]);
}

#[test]
fn a_change_of_a_columns_type_costs_no_attempt() {
    let db = Postgres::new(&[]);
    db.query("CREATE TABLE seen (n integer, returned integer)");
    let s = strict_queue(&db, "INSERT INTO seen VALUES ($1) RETURNING returned");
    s.run();
    handle(&s, "1");
    // As it was prepared before, the statement fails with 22003, 22P02, 42804 and 0A000.
    for (change, value) in [
        ("n TYPE bigint", "5000000000"),
        ("n TYPE text", "x3"),
        ("n TYPE bigint USING ltrim(n, 'x')::bigint", "4"),
        ("returned TYPE bigint", "5"),
    ] {
        db.query(&format!("ALTER TABLE seen ALTER {change}"));
        handle(&s, value);
    }
    handle(&s, "many");

    assert_letters(&s, &[("many", "rejected", "22P02")]);
    assert_eq!(column(&db, "SELECT n FROM seen ORDER BY n"), ["1", "3", "4", "5", "5000000000"]);
}

#[test]
fn a_read_only_server_costs_no_attempt() {
    let db = Postgres::new(&[]);
    db.query("CREATE TABLE seen (n integer)");
    let s = strict_queue(&db, "INSERT INTO seen VALUES ($1)");
    reload(&s, &db, "default_transaction_read_only", "on");
    s.send((0..30).map(|n| Record::new(n.to_string())));
    s.run();
    s.await_problem_where("handler_down", |problem| problem.mentions("25006"));

    reload(&s, &db, "default_transaction_read_only", "off");
    s.await_drained();
    assert_eq!(db.number("SELECT count(*) FROM seen"), 30);
}

#[test]
fn a_prepared_statement_that_is_gone_costs_no_attempt() {
    let db = Postgres::new(&[]);
    db.query(
        "CREATE TABLE seen (n integer);
         CREATE FUNCTION forget(n integer) RETURNS integer AS $$ BEGIN
           EXECUTE 'DEALLOCATE ALL'; RETURN n;
         END $$ LANGUAGE plpgsql",
    );
    let s = strict_queue(&db, "INSERT INTO seen VALUES (forget($1))");
    s.run();
    handle(&s, "1");
    handle(&s, "2");
    assert_eq!(column(&db, "SELECT n FROM seen ORDER BY n"), ["1", "2"]);
}

#[test]
fn a_silent_host_is_passed_over() {
    let db = Postgres::new(&[]);
    db.query("CREATE TABLE seen (n integer)");
    let s = strict_queue(&db, "INSERT INTO seen VALUES ($1)");
    // Like a frozen server, it completes the TCP handshake and says nothing.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    s.set("handler.url", db.url().replace('@', &format!("@{},", silent.local_addr().unwrap())));
    // This leaves less time for connecting than one host may take by default.
    s.set("timeout", "4s").run();
    handle(&s, "1");
    assert_eq!(column(&db, "SELECT n FROM seen"), ["1"]);
}

#[test]
fn a_reload_neither_turns_synchronous_commit_off_nor_is_overruled() {
    let db = Postgres::new(&[]);
    db.query("CREATE TABLE seen (n serial, configured text, used text)");
    let s = strict_queue(
        &db,
        "INSERT INTO seen VALUES (DEFAULT, $1, current_setting('synchronous_commit'))",
    );
    s.run();
    for level in ["local", "off", "remote_apply"] {
        reload(&s, &db, "synchronous_commit", level);
        handle(&s, level);
    }
    assert_eq!(column(&db, "SELECT used FROM seen ORDER BY n"), ["local", "on", "remote_apply"]);
}

#[test]
fn only_pruning_is_exempt_from_the_statement_timeout() {
    let db = Postgres::new(&["-c", "statement_timeout=1min"]);
    db.query("CREATE TABLE seen (what text, time_limit text)");
    let s = strict_queue(&db, "INSERT INTO seen VALUES ($1, current_setting('statement_timeout'))");
    s.set("delivery", "exactly-once").run();
    handle(&s, "message");
    db.query(
        "CREATE FUNCTION note() RETURNS trigger AS $$ BEGIN
           INSERT INTO seen VALUES ('prune', current_setting('statement_timeout')); RETURN NULL;
         END $$ LANGUAGE plpgsql;
         CREATE TRIGGER note AFTER DELETE ON offramp_receipts FOR EACH ROW EXECUTE FUNCTION note()",
    );
    for _ in 0..2 {
        handle(&s, "message");
        s.until("the prune", || db.number("SELECT count(*) FROM offramp_receipts") == 0);
    }
    let limits = column(&db, "SELECT DISTINCT what || ' ' || time_limit FROM seen ORDER BY 1");
    assert_eq!(limits, ["message 1min", "prune 0"]);
}
