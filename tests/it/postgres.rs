//! The `postgres` handler, whatever the delivery.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};

use offramp_tests::{Certificates, Identity, Ledger, Postgres, Record, Scenario};
use serde_json::json;

#[test]
fn parameters_arrive_as_the_types_that_the_statement_needs() {
    let (s, db) = (Scenario::new(), Postgres::new(&[]));
    db.query(
        "CREATE TABLE seen (id text, topic text, part smallint, off numeric, key bytea,
                            value jsonb, sum numeric, note text, at timestamptz)",
    );
    let params = ["id", "topic", "partition", "offset", "key", "value", "/sum", "/note", "/at/0"];
    let statement = "INSERT INTO seen VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)";
    s.set("handler", json!({ "type": "postgres", "url": db.url(), "statement": statement }));
    s.set("handler.params", json!(params));
    let good = r#"{"sum":12345678901234567890.10,"note":"'); DROP TABLE seen; --","at":["2026-01-01T00:00:00Z"]}"#;
    s.send([
        Record::new(good).key(b"\\x\0\xff"),
        Record::new(r#"{"sum":"many","note":"","at":[null]}"#),
        Record::new(r#"{"note":"","at":[null]}"#),
        Record::new("rubbish"),
        Record::new(r#"{"sum":"1","note":null,"at":[null]}"#),
    ]);
    s.run_until_drained();

    let rows = db.query(
        "SELECT concat_ws('|', topic, part, off, key, value->>'sum' = sum::text, sum, note,
                          extract(epoch FROM at)::bigint) FROM seen WHERE id <> '' ORDER BY off",
    );
    let first = "0|0|\\x5c7800ff|t|12345678901234567890.10|'); DROP TABLE seen; --|1767225600";
    let expected = [first, "0|4|t|1"].map(|row| vec![Some(format!("{}|{row}", s.topic))]);
    assert_eq!(rows, expected);
    let mut letters = s.dead_letters();
    letters.sort_by_key(|letter| letter.header_text("offramp-offset"));
    assert_eq!(letters.len(), 3);
    for (letter, cause) in letters.iter().zip(["22P02", "has no /sum", "not JSON"]) {
        assert_eq!(letter.header_text("offramp-reason"), "rejected");
        assert!(letter.header_text("offramp-error").contains(cause), "{letter:?}");
    }
    assert_eq!(db.number("SELECT count(*) FROM pg_tables WHERE tablename LIKE 'offramp%'"), 0);
}

#[test]
fn a_domain_is_filled_as_the_type_that_it_is_made_from() {
    let (s, db) = (Scenario::new(), Postgres::new(&[]));
    db.query(
        "CREATE DOMAIN blob AS bytea; CREATE DOMAIN token AS blob; CREATE DOMAIN doc AS jsonb;
         CREATE TABLE seen (key token, note doc)",
    );
    let statement = "INSERT INTO seen VALUES ($1, $2)";
    s.set("handler", json!({ "type": "postgres", "url": db.url(), "statement": statement }));
    s.set("handler.params", json!(["key", "/note"]));
    s.send([Record::new(r#"{"note":"12"}"#).key(br"\x41")]);
    s.run_until_drained();

    let rows = db.query("SELECT concat_ws('|', key, note) FROM seen");
    assert_eq!(rows, [[Some(r#"\x5c783431|"12""#.to_owned())]]);
}

#[test]
fn a_failing_or_slow_message_costs_its_neighbours_nothing() {
    let (s, ledger) = (Scenario::new(), Ledger::new(Postgres::new(&[]), 50));
    // Each of these offsets goes wrong in its own way, the last only when it commits.
    ledger.db.query(
        "CREATE TABLE once (n bigint UNIQUE DEFERRABLE INITIALLY DEFERRED);
         INSERT INTO once VALUES (1900);
         CREATE FUNCTION mischief(n bigint) RETURNS boolean AS $$ BEGIN
           IF n = 1000 THEN RAISE 'not today'; END IF;
           IF n = 1600 THEN PERFORM pg_sleep(600); END IF;
           IF n = 1900 THEN INSERT INTO once VALUES (n); END IF;
           RETURN n <> 1300;
         END $$ LANGUAGE plpgsql",
    );
    s.set("handler", ledger.handler()).set("retry.max_attempts", 1).set("concurrency", 2);
    s.set("handler.statement", format!("{} AND (SELECT mischief($3))", Ledger::STATEMENT));
    s.set("handler.params", json!(["key", "/amount", "offset"])).set("order", "none");
    s.send((0..2000).map(|n| ledger.payment(n)));
    s.run();

    s.await_status("all but one finished", |queue| {
        (queue.done_total, queue.dead_total) == (1996, 3)
    });
    ledger.assert_booked_once((0..2000).filter(|n| ![1000, 1300, 1600, 1900].contains(n)));
    for letter in s.dead_letters() {
        let cause = match letter.header_text("offramp-offset").as_str() {
            "1000" => "not today",
            "1300" => "min_rows",
            _ => "23505",
        };
        assert!(letter.header_text("offramp-error").contains(cause), "{letter:?}");
    }
    let transactions = ledger.db.number("SELECT count(DISTINCT xmin::text) FROM accounts");
    assert!(transactions < 50, "messages did not share transactions");
}

#[test]
fn shared_accounts_without_order_cause_no_storm_of_deadlocks() {
    let (s, ledger) = (Scenario::with_partitions(2), Ledger::new(Postgres::new(&[]), 20));
    s.set("handler", ledger.handler()).set("delivery", "exactly-once").set("concurrency", 4);
    // With no key, nothing tells the worker which messages share a row.
    s.set("handler.params", json!(["/account", "/amount"]));
    s.send((0..6000).map(|n| Record { key: None, ..ledger.payment(n) }));
    s.run_without_workers();
    let _workers = [s.run_only("worker"), s.run_only("worker")];
    s.await_drained();

    ledger.assert_booked_once(0..6000);
    let log = ledger.db.process().log();
    assert_eq!(log.matches("deadlock detected").count(), 0);
    assert!(log.matches("lock timeout").count() < 60, "{log}");
}

#[test]
fn a_database_that_is_down_or_not_ready_spends_no_attempt() {
    let (s, ledger) = (Scenario::new(), Ledger::new(Postgres::new(&[]), 10));
    s.set("handler", ledger.handler()).set("retry.max_attempts", 1).set("concurrency", 1);
    ledger.db.query("ALTER TABLE accounts RENAME TO later");
    ledger.db.crash();
    s.send((0..100).map(|n| ledger.payment(n)));
    s.run();
    s.await_problem_where("handler_down", |problem| problem.mentions(&ledger.db.address()));

    ledger.db.start();
    s.await_problem_where("handler_down", |problem| problem.mentions("42P01"));
    ledger.db.query("ALTER TABLE later RENAME TO accounts");
    s.await_drained();
    ledger.assert_booked_once(0..100);
}

#[test]
fn check_prepares_the_statement_and_verifies_the_certificate() {
    let (s, ledger) = (Scenario::new(), Ledger::new(Postgres::new(&[]), 10));
    s.set("handler", ledger.handler()).set("delivery", "exactly-once");
    s.send([ledger.payment(0)]);
    let check = || s.offramp(&["check"]);
    check().assert_code(0).assert_says(&[&ledger.db.address()]);
    ledger.assert_booked_once([]);
    assert_eq!(
        ledger.db.number("SELECT count(*) FROM pg_tables WHERE tablename LIKE 'offramp%'"),
        0
    );

    s.set("handler.params", json!(["key"]));
    check().assert_code(1).assert_says(&["takes 2 parameters and params has 1"]);
    s.set("handler.statement", "DELETE FROM acounts WHERE id = $1");
    check().assert_code(1).assert_says(&["acounts", "does not exist"]);

    let (ours, other) = (Certificates::new(), Certificates::new());
    s.set("handler", ledger.handler()).set("handler.ca_file", ours.ca.as_str());
    check().assert_code(1).assert_says(&["TLS"]);
    turn_tls_on(&ledger.db, &ours.server);
    s.set("handler.ca_file", other.ca.as_str());
    check().assert_code(1).assert_says(&["certificate", "ca_file"]);
    let url = ledger.db.url().replace('@', ":hunter2@");
    s.set("handler", ledger.handler()).set("handler.url", url);
    assert!(!check().assert_code(1).assert_says(&["certificate"]).text().contains("hunter2"));

    s.set("handler.ca_file", ours.ca.as_str());
    s.run();
    s.await_drained();
    ledger.assert_booked_once([0]);
    let encrypted = "SELECT bool_and(ssl)::int FROM pg_stat_ssl JOIN pg_stat_activity USING (pid)
                     WHERE application_name = 'offramp'";
    assert_eq!(ledger.db.number(encrypted), 1);
}

#[test]
fn the_servers_own_certificate_is_trusted_if_it_has_the_hosts_name() {
    let (s, ledger) = (Scenario::new(), Ledger::new(Postgres::new(&[]), 10));
    s.set("handler", ledger.handler());
    for (name, code) in [("other", 1), ("127.0.0.1", 0)] {
        let own = Identity::self_signed(name, &[]);
        turn_tls_on(&ledger.db, &own);
        s.set("handler.ca_file", &*own.certificate).offramp(&["check"]).assert_code(code);
    }
    s.send([ledger.payment(0)]);
    s.run_until_drained();
    ledger.assert_booked_once([0]);
}

fn turn_tls_on(db: &Postgres, server: &Identity) {
    let data = db.query("SHOW data_directory")[0][0].clone().unwrap();
    let owner = fs::metadata(&data).unwrap().uid();
    for (from, name) in [(&server.certificate, "server.crt"), (&server.key, "server.key")] {
        let to = format!("{data}/{name}");
        fs::copy(from, &to).unwrap();
        fs::set_permissions(&to, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
        chown(&to, Some(owner), None).unwrap();
    }
    db.query("ALTER SYSTEM SET ssl = on");
    db.restart();
    db.query("SELECT 1");
}
