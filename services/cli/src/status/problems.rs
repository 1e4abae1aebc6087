//! Renders the problems of `offramp status`, the worst first, each with its remedy.

use std::collections::HashMap;
use std::time::Duration;

use offramp_admin::{StatusReport, roughly};
use offramp_protocol::{Code, Problem};

use super::view::{BOLD, DIM, GREEN, StatusRenderer, sign, width};
use crate::output::printable;

/// How many problems of one kind a queue shows, so that they do not bury the others.
const SHOWN_ALIKE: usize = 3;

impl StatusRenderer {
    pub fn problems(self, queues: &[StatusReport]) -> Vec<String> {
        // A server that is down is one problem, however many queues it stops.
        let mut all: Vec<(&Problem, Vec<&StatusReport>)> = Vec::new();
        for (queue, problem) in queues.iter().flat_map(|q| q.problems().iter().map(move |p| (q, p)))
        {
            let is_same =
                |old: &Problem| Problem { since: problem.since, ..old.clone() } == *problem;
            match all.iter_mut().find(|(old, _)| is_same(old)) {
                Some((_, sharing)) => sharing.push(queue),
                None => all.push((problem, vec![queue])),
            }
        }
        all.sort_by_key(|(problem, _)| problem.severity);
        let (mut lines, mut alike) = (Vec::new(), HashMap::new());
        for (problem, queues) in all {
            let others = queues[0].problems();
            if problem.code == Code::CommitHeld && others.iter().any(|of| holds_key(of, problem)) {
                continue;
            }
            let seen = alike.entry((queues[0].name(), problem.code)).or_insert(0);
            *seen += 1;
            if *seen == SHOWN_ALIKE + 1 {
                let more = format!("  … and more {}; --json lists them", problem.code);
                lines.extend([self.paint(DIM, &more), String::new()]);
            }
            if *seen > SHOWN_ALIKE {
                continue;
            }
            let (sign, style) = sign(Some(problem.severity));
            let names = Vec::from_iter(queues.iter().map(|queue| queue.name())).join(", ");
            let mut heading = format!(
                "{} {}  {}",
                self.paint(style, sign),
                self.paint(BOLD, &names),
                self.paint(style, &problem.code.to_string())
            );
            let numbers = [problem.partition.map(i64::from), problem.offset].into_iter().flatten();
            let place = problem.topic.iter().cloned().chain(numbers.map(|n| n.to_string()));
            let now = queues[0].figures().map_or(problem.since, |figures| figures.time);
            let age = Duration::try_from(now.duration_since(problem.since)).unwrap_or_default();
            let age = (age.as_secs() >= 2).then(|| format!("for {}", roughly(age)));
            for note in [Vec::from_iter(place).join("/"), age.unwrap_or_default()] {
                if !note.is_empty() {
                    heading += &format!("  {}", self.paint(DIM, &printable(&note)));
                }
            }
            lines.push(heading);
            lines.extend(self.wrap("  ", &problem.message));
            lines.extend(self.wrap("  → ", &problem.remedy));
            lines.push(String::new());
        }
        if lines.is_empty() {
            lines.extend([format!("{} No problems", self.paint(GREEN, "✓")), String::new()]);
        }
        lines
    }

    /// Breaks between clauses where it can, so that a command stays on one line for copying.
    pub fn wrap(self, lead: &str, text: &str) -> Vec<String> {
        let (text, indent) = (printable(text), width(lead));
        let room = self.size.map_or(usize::MAX, |(columns, _)| columns.max(20) - indent);
        let mut lines = vec![String::new()];
        for clause in text.split_inclusive(", ").flat_map(|clause| clause.split_inclusive("; ")) {
            let is_whole = clause.contains("offramp ") && width(clause) <= room;
            let words = clause.split_inclusive(|c| c == ' ' && !is_whole);
            for word in words.flat_map(|word| pieces(word, room)) {
                match lines.last_mut() {
                    Some(line) if width(line) + width(word.trim_end()) <= room => *line += &word,
                    _ => lines.push(word),
                }
            }
        }
        let line = |(number, line): (usize, &String)| {
            format!("{:indent$}{}", if number == 0 { lead } else { "" }, line.trim_end())
        };
        lines.iter().enumerate().map(line).collect()
    }
}

/// Whether `other` says that the message of `problem` is held for an operator, which makes
/// `problem` redundant.
fn holds_key(other: &Problem, problem: &Problem) -> bool {
    other.subject() == (Code::KeyHeld, problem.topic.as_deref(), problem.partition)
        && other.offset == problem.offset
}

fn pieces(word: &str, room: usize) -> Vec<String> {
    Vec::from_iter(word.chars()).chunks(room).map(String::from_iter).collect()
}
