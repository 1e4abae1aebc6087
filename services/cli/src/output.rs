//! Printing for all subcommands. `println!` panics when the reader has gone, as after `| head`, and
//! these functions do not.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Context;

/// Writes a line to standard output. If nobody reads it any more, the process ends quietly.
pub fn line(text: impl Display) -> anyhow::Result<()> {
    let mut out = io::stdout().lock();
    match writeln!(out, "{text}").and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => offramp_runtime::exit(0),
        written => written.context("cannot write to standard output"),
    }
}

/// Writes a line for the person at the terminal, on standard error.
pub fn note(text: impl Display) {
    let _ = offramp_runtime::Stderr.write_all(format!("{text}\n").as_bytes());
}

/// A count with its noun, such as "1 broker" or "2 brokers".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", offramp_admin::count(count as u64), if count == 1 { "" } else { "s" })
}

/// Escapes control characters, so that text from a record or a handler cannot control the terminal.
pub fn printable(text: &str) -> String {
    let is_hidden =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|c| if is_hidden(c) { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}
