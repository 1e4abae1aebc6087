//! The release archive, packed from the programs under test, and the workflow of CI.

use std::fs;
use std::time::Duration;

use offramp_tests::{Process, SERVICES, Scenario, binary, command, repository, scratch_dir};

use crate::compose::tool;

#[test]
#[ignore = "compresses every program"]
fn the_archive_matches_its_checksum_and_runs_a_queue_outside_the_checkout() {
    let (dir, built) = (scratch_dir("dist"), binary("offramp"));
    let [profile, target] = [1, 2].map(|up| built.ancestors().nth(up).unwrap());
    let mut dist = command(repository().join("deploy/dist"));
    dist.env("CARGO_TARGET_DIR", target).args(["--no-build", "--profile"]);
    dist.arg(profile.file_name().unwrap()).arg(&dir);
    let packed = Process::spawn("dist", &mut dist).wait_within(Duration::from_secs(600));
    let archive = packed.assert_code(0).stdout.trim();
    for words in [["sha256sum", "--check", &format!("{archive}.sha256")], ["tar", "-xzf", archive]]
    {
        let mut unpack = command(words[0]);
        Process::spawn(words[0], unpack.args(&words[1..]).current_dir(&dir)).wait().assert_code(0);
    }

    let tree = dir.join(archive.strip_suffix(".tar.gz").unwrap());
    assert!(archive.contains(concat!("/offramp-", env!("CARGO_PKG_VERSION"), "-")), "{archive}");
    assert!(fs::read_to_string(tree.join("LICENSE")).unwrap().contains("Apache License"));
    for file in ["offramp.bash", "_offramp", "offramp.fish"] {
        let completions = fs::read_to_string(tree.join("completions").join(file)).unwrap();
        assert!(completions.contains("until-drained"), "{file}");
    }
    for service in SERVICES.into_iter().chain(["lag-monitor", "scaler", "console"]) {
        let mut program = command(tree.join(format!("bin/offramp-{service}")));
        Process::spawn(service, program.arg("--version"))
            .wait()
            .assert_code(0)
            .assert_says(&[service]);
    }
    let s = Scenario::builder().offramp(tree.join("bin/offramp")).build();
    s.produce(0..10);
    s.run_until_drained();
    s.handler.assert_each_once(0..10);
}

#[test]
#[ignore = "needs actionlint"]
fn the_workflow_is_valid() {
    let mut actionlint = tool("actionlint");
    Process::spawn("actionlint", actionlint.arg(".github/workflows/ci.yaml")).wait().assert_code(0);
}
