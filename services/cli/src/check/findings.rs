//! Collects and prints the findings of `offramp check`, one on each line.

use std::fmt::Display;

use crate::output;

#[derive(Default)]
pub struct Findings(Vec<(FindingLevel, String)>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum FindingLevel {
    Ok,
    Note,
    Warning,
    Failed,
}

impl Findings {
    pub fn ok(&mut self, text: impl Display) {
        self.add(FindingLevel::Ok, text);
    }

    /// Works as designed, but perhaps not as expected.
    pub fn note(&mut self, text: impl Display) {
        self.add(FindingLevel::Note, text);
    }

    /// Offramp would run, but at a risk. The text ends with the remedy.
    pub fn warn(&mut self, text: impl Display) {
        self.add(FindingLevel::Warning, text);
    }

    /// Makes the exit status 1. The text ends with the remedy.
    pub fn fail(&mut self, text: impl Display) {
        self.add(FindingLevel::Failed, text);
    }

    pub fn append(&mut self, other: Self) {
        other.0.into_iter().for_each(|(level, text)| self.add(level, text));
    }

    pub fn failures(&self) -> usize {
        self.0.iter().filter(|(level, _)| *level == FindingLevel::Failed).count()
    }

    pub fn print(&self) -> anyhow::Result<()> {
        self.0.iter().try_for_each(|(level, text)| {
            let word = match level {
                FindingLevel::Ok => "ok",
                FindingLevel::Note => "note",
                FindingLevel::Warning => "warning",
                FindingLevel::Failed => "FAILED",
            };
            output::line(format_args!("{word:<8}{}", output::printable(text)))
        })
    }

    /// Skips a duplicate, since queues that share a server produce the same findings about it.
    fn add(&mut self, level: FindingLevel, text: impl Display) {
        let line = (level, text.to_string());
        if !self.0.contains(&line) {
            self.0.push(line);
        }
    }
}
