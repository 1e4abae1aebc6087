//! An operator's bad night, played once with only the dashboard and once with only `status`.

use std::collections::BTreeSet;
use std::time::Instant;

use offramp_tests::{Browser, Reply, Scenario, repository};

use crate::console::{await_console, console_port};

/// All that the operator can see and touch.
trait OperatorInterface {
    /// The words that are shown for a problem.
    fn problem(&self, code: &str) -> Option<String>;
    /// Whether it shows no figure at all for the queue.
    fn figures_are_unknown(&self) -> bool;
    fn give_up_on_held_message(&self, shown: &str);
}

struct Terminal<'a>(&'a Scenario);

impl OperatorInterface for Terminal<'_> {
    fn problem(&self, code: &str) -> Option<String> {
        let page = self.0.offramp(&["status"]).stdout;
        let has_code = |part: &&str| part.split_whitespace().nth(2) == Some(code);
        page.split("\n\n").find(has_code).map(str::to_owned)
    }

    fn figures_are_unknown(&self) -> bool {
        let output = self.0.offramp(&["status"]);
        let row = output.assert_code(1).stdout.lines().last().unwrap();
        row.contains('?') && !row.contains(char::is_numeric)
    }

    fn give_up_on_held_message(&self, shown: &str) {
        self.0.offramp(&command_in(shown, "message dead-letter")).assert_code(0);
    }
}

impl OperatorInterface for Browser {
    fn problem(&self, code: &str) -> Option<String> {
        self.texts(&format!("main:not(.stale) .problem[data-code={code}]")).into_iter().next()
    }

    fn figures_are_unknown(&self) -> bool {
        let figures = self.texts("td.number");
        !figures.is_empty() && figures.iter().all(|figure| figure == "–")
    }

    fn give_up_on_held_message(&self, _: &str) {
        self.click(".problem[data-code=key_held] button", "Give up");
        self.click("dialog button", "Give up");
    }
}

/// The arguments of the command that a remedy offers.
fn command_in<'a>(shown: &'a str, start: &str) -> Vec<&'a str> {
    let at = shown.find(&format!("offramp {start}")).unwrap_or_else(|| panic!("{shown}"));
    shown[at..].split([',', ';', '\n']).next().unwrap().split_whitespace().skip(1).collect()
}

#[test]
fn with_only_status() {
    let s = Scenario::new();
    let port = console_port(&s);
    a_bad_night(&s, port, || Terminal(&s));
}

#[test]
fn with_only_the_dashboard() {
    let s = Scenario::new();
    let port = console_port(&s);
    a_bad_night(&s, port, || {
        let browser = Browser::new();
        browser.open(&format!("http://127.0.0.1:{port}/"));
        browser
    })
    .assert_no_script_errors();
}

fn a_bad_night<D: OperatorInterface>(
    s: &Scenario,
    port: u16,
    open_interface: impl FnOnce() -> D,
) -> D {
    const ALL_BUT_COMMITTER: &str = "ingestor,prioritizer,worker,console";
    let log_in = |password| {
        s.config.set("redis.url", format!("redis://ops:{password}@{}", s.redis.address()));
    };
    s.redis.query::<()>(&["ACL", "SETUSER", "ops", "on", ">right", "~*", "&*", "+@all"]);
    s.set("order", "key");
    log_in("mistyped");
    let services = s.run_only(ALL_BUT_COMMITTER);
    await_console(s, port);
    let interface = open_interface();
    let named = |code: &str, words: &str| {
        let (began, what) = (Instant::now(), format!("{code}, with {words:?}"));
        let shown = s.await_some(&what, || interface.problem(code).filter(|of| of.contains(words)));
        eprintln!("{code} was named after {:.1?}", began.elapsed());
        shown
    };
    let mended = |code: &str| {
        s.await_drained();
        s.until(&format!("the end of {code}"), || interface.problem(code).is_none());
    };

    // A wrong password.
    let shown = named("redis_denied", "password in redis.url");
    assert!(interface.figures_are_unknown() && !shown.contains("mistyped"), "{shown}");
    services.kill();
    log_in("right");

    // Old consumers are still in the group.
    let old_consumer = s.group.join(&s.topic);
    s.group.await_members(1);
    s.run_only(ALL_BUT_COMMITTER);
    let committer = s.run_only("committer");
    named("group_in_use", "those consumers");
    assert_eq!(interface.problem("redis_denied"), None);
    s.produce_keyed(0..10, 5);
    drop(old_consumer);
    mended("group_in_use");

    // The handler is down.
    s.handler.stop();
    s.produce_keyed(10..110, 50);
    named("handler_down", "the handler back");
    s.handler.start();
    mended("handler_down");

    // A poison message holds up its key.
    s.handler.reply(|call| match call.number() {
        110 => Reply::reject().body("no such account"),
        _ => Reply::ok(),
    });
    s.produce_keyed(110..120, 2);
    interface.give_up_on_held_message(&named("key_held", "no such account"));
    mended("key_held");

    // The committer has stopped.
    committer.kill();
    s.produce_keyed(120..130, 2);
    s.start(&command_in(&named("service_missing", "committer"), "run"));
    mended("service_missing");

    // Redis is full.
    let half = (s.redis.used_memory_bytes() / 2).to_string();
    s.redis.query::<()>(&["CONFIG", "SET", "maxmemory", &half]);
    s.produce_keyed(130..140, 2);
    named("redis_full", "Redis's maxmemory");
    s.redis.query::<()>(&["CONFIG", "SET", "maxmemory", "100mb"]);
    mended("redis_full");

    s.handler.assert_none_lost((0..140).filter(|&number| number != 110));
    assert_eq!(Vec::from_iter(s.dead_letters().iter().map(|letter| letter.number())), [110]);
    interface
}

#[test]
fn the_runbook_explains_exactly_the_problems_that_there_are() {
    let read = |path| std::fs::read_to_string(repository().join(path)).unwrap();
    let source = read("crates/protocol/src/problem.rs");
    let variants = source.split("pub enum Code {").nth(1).unwrap().split('}').next().unwrap();
    let variants = variants.lines().filter_map(|line| line.trim().strip_suffix(','));
    let codes = variants.filter(|name| *name != "Other" && !name.starts_with('/'));

    let runbook = read("docs/runbook.md");
    let rows = runbook.lines().filter_map(|line| line.strip_prefix("| `")?.split_once("` |"));
    assert_eq!(
        BTreeSet::from_iter(rows.map(|(code, _)| code.replace('_', ""))),
        BTreeSet::from_iter(codes.map(str::to_lowercase)),
        "docs/runbook.md needs one row for each Code"
    );
}
