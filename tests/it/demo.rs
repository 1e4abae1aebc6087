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
        let process = Process::spawn("offramp demo", &mut demo);
        let servers = wait::some("the demo to show something", || {
            assert!(process.is_running(), "the demo ended at once");
            Some(process.children()).filter(|ids| !ids.is_empty() && !process.stdout().is_empty())
        });
        Self { process, servers, dir }
    }

    fn assert_nothing_left(&self) {
        wait::until("the demo's servers to end", || !self.servers.iter().any(|&id| is_alive(id)));
        assert_eq!(fs::read_dir(&self.dir).unwrap().count(), 0, "it left files behind");
    }
}

#[test]
fn the_demo_shows_its_story_and_ends_by_itself() {
    let demo = Demo::start(&["--duration", "10s"]);
    demo.process.wait().assert_code(0).assert_says(&["urgent", "retr", "delay", "dead"]);
    demo.assert_nothing_left();
}

#[test]
fn the_demo_cleans_up_on_ctrl_c() {
    let demo = Demo::start(&[]);
    demo.process.interrupt();
    demo.process.wait().assert_code(0);
    demo.assert_nothing_left();
}
