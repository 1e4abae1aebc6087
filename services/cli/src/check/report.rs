//! Collects and prints the findings of `offramp check`, one on each line.

use std::fmt::Display;

use crate::output;

#[derive(Default)]
pub struct Report(Vec<(Verdict, String)>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Ok,
    Note,
    Warning,
    Failed,
}

impl Report {
    pub fn ok(&mut self, text: impl Display) {
        self.add(Verdict::Ok, text);
    }

    /// Works as designed, but perhaps not as expected.
    pub fn note(&mut self, text: impl Display) {
        self.add(Verdict::Note, text);
    }

    /// Offramp would run, but at a risk. The text ends with the remedy.
    pub fn warn(&mut self, text: impl Display) {
        self.add(Verdict::Warning, text);
    }

    /// Makes the exit status 1. The text ends with the remedy.
    pub fn fail(&mut self, text: impl Display) {
        self.add(Verdict::Failed, text);
    }

    pub fn append(&mut self, other: Self) {
        other.0.into_iter().for_each(|(verdict, text)| self.add(verdict, text));
    }

    pub fn failures(&self) -> usize {
        self.0.iter().filter(|(verdict, _)| *verdict == Verdict::Failed).count()
    }

    pub fn print(&self) -> anyhow::Result<()> {
        self.0.iter().try_for_each(|(verdict, text)| {
            let word = match verdict {
                Verdict::Ok => "ok",
                Verdict::Note => "note",
                Verdict::Warning => "warning",
                Verdict::Failed => "FAILED",
            };
            output::line(format_args!("{word:<8}{}", output::printable(text)))
        })
    }

    /// Skips a duplicate, since queues that share a server produce the same findings about it.
    fn add(&mut self, verdict: Verdict, text: impl Display) {
        let line = (verdict, text.to_string());
        if !self.0.contains(&line) {
            self.0.push(line);
        }
    }
}
