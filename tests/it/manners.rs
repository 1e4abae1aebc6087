//! The command line's manners: examples, colour and closed pipes.

use std::process::Stdio;

use offramp_tests::{Process, Scenario, binary, command};

#[test]
fn the_help_of_every_command_has_an_example_of_it() {
    let mut unseen = vec![Vec::<String>::new()];
    let mut seen = 0;
    while let Some(words) = unseen.pop() {
        let output = command(binary("offramp")).args(&words).arg("--help").output().unwrap();
        let help = String::from_utf8(output.stdout).unwrap();
        let call = format!("offramp {}", words.join(" "));
        let examples = help.split_once("\nExample").map_or("", |(_, examples)| examples);
        assert!(examples.contains(&call), "`{call} --help` has no example:\n{help}");
        assert!(!help.contains('\x1b'), "{help}");

        let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
        let names = listed.take_while(|line| !line.is_empty()).filter_map(|line| {
            line.strip_prefix("  ")?.split(' ').next().filter(|name| !["", "help"].contains(name))
        });
        unseen.extend(names.map(|name| [&words[..], &[name.to_owned()]].concat()));
        seen += 1;
    }
    assert!(seen > 10, "only {seen} commands were found");
}

#[test]
fn colour_only_on_a_terminal_and_a_quiet_end_on_a_closed_pipe() {
    let s = Scenario::new();
    let on_terminal = |arguments: &str, no_color: &str| {
        let line = format!("exec '{}' {arguments}", binary("offramp").display());
        let mut script = command("script");
        script.args(["-qefc", &line, "/dev/null"]).current_dir(&s.dir);
        Process::spawn("script", script.env("TERM", "xterm").env("NO_COLOR", no_color))
    };
    on_terminal("status", "").wait().assert_says(&["\x1b[31m", "service_missing"]);
    for plain in [on_terminal("status", "1").wait(), s.offramp(&["status"])] {
        assert!(!plain.assert_says(&["service_missing"]).text().contains('\x1b'), "{plain:?}");
    }
    let watch = on_terminal("status --watch", "");
    s.until("a second frame", || watch.stdout().matches("\x1b[H").count() > 1);
    assert!(watch.stdout().contains("DONE/S"), "{}", watch.stdout());
    watch.terminate();
    watch.wait();

    for arguments in ["--help", "schema", "completions bash", "status --watch", "status --json"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut offramp = s.command("offramp");
        let output = offramp.args(arguments.split(' ')).stdout(writer).stderr(Stdio::piped());
        let output = output.output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{arguments}: {output:?}");
    }
}
