//! `offramp demo`, which brings its own servers.

use std::fs;
use std::path::PathBuf;

use offramp_tests::{Process, binary, command, is_alive, scratch_dir, wait};

struct Demo {
    process: Process,
    servers: Vec<u32>,
    /// Its working and temporary folder.
    dir: PathBuf,
}

impl Demo {
    fn start(arguments: &[&str]) -> Self {
        let dir = scratch_dir("demo");
        let mut demo = command(binary("offramp"));
        demo.arg("demo").args(arguments).current_dir(&dir).env("TMPDIR", &dir);
        demo.env("OFFRAMP_CONFIG", "mine.toml").env("OFFRAMP_REDIS__PREFIX", "mine");
        let process = Process::spawn("offramp demo", &mut demo);
        let servers = wait::some("the demo to show something", || {
            assert!(process.is_running(), "the demo ended at once");
            Some(process.children()).filter(|ids| !ids.is_empty() && !process.stdout().is_empty())
        });
        Self { process, servers, dir }
    }

    fn await_servers_ended(&self) {
        wait::until("the demo's servers to end", || !self.servers.iter().any(|&id| is_alive(id)));
    }

    fn assert_nothing_left(&self) {
        self.await_servers_ended();
        assert_eq!(fs::read_dir(&self.dir).unwrap().count(), 0, "it left files behind");
    }
}

#[test]
fn the_demo_shows_its_story_and_cleans_up_on_ctrl_c() {
    let demo = Demo::start(&[]);
    for text in [
        "attempt 2 of the invoice fails",
        "attempt 3 of the invoice succeeds",
        "now holds 1 dead letter",
        "the reminder arrives after",
        "older newsletters",
        "bakery's arrives after",
        "NATS     workers 0 → 1",
        "stopped worker process",
        "→ 0: nothing is waiting",
    ] {
        wait::until(text, || demo.process.stdout().contains(text));
    }
    let shown = demo.process.stdout();
    let after =
        |text: &str| shown.split_once(text).unwrap().1.split(' ').next().unwrap().replace(',', "");
    assert!(after("the reminder arrives after ").parse::<f64>().unwrap() >= 3.0, "{shown}");
    assert!(after("ahead of ").parse::<u64>().unwrap() > 0, "{shown}");
    assert!(after(", before ").parse::<u64>().unwrap() > 1000, "{shown}");
    assert!(shown.contains("●●"), "no second worker came:\n{shown}");
    demo.process.interrupt();
    demo.process.wait().assert_code(0);
    demo.assert_nothing_left();
}

#[test]
fn the_demo_ends_by_itself_whatever_the_user_has_set() {
    let demo = Demo::start(&["--duration", "1s"]);
    demo.process.wait().assert_code(0).assert_says(&["dashboard  http://127.0.0.1:"]);
    demo.assert_nothing_left();
}

#[test]
fn the_demos_servers_end_even_if_it_is_killed() {
    let demo = Demo::start(&[]);
    demo.process.kill();
    demo.await_servers_ended();
}
