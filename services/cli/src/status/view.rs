//! The status as people read it: problems, the worst first, and then a table.

use std::collections::{HashMap, VecDeque};
use std::io::{IsTerminal, stdout};
use std::time::Duration;

use clap::builder::styling::{AnsiColor, Style};
use offramp_admin::{Checkup, count, roughly};
use offramp_protocol::status::{PriorityStatus, QueueStatus};
use offramp_protocol::{Code, Problem, Severity};

use crate::output::printable;

const PLAIN: Style = Style::new();
const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();
const GREEN: Style = AnsiColor::Green.on_default();

/// How many seconds of the rate `--watch` draws.
const TREND: usize = 16;
/// How many problems of one kind a queue shows, so that they do not bury the others.
const SHOWN_ALIKE: usize = 3;
const COLUMNS: [&str; 10] = [
    "UNREAD", "READY", "RUNNING", "BLOCKED", "PARKED", "DONE", "DEAD", "WAITING", "WORKERS",
    "DONE/S",
];
/// The columns that a narrow terminal goes without, in the order in which it loses them.
const DISPENSABLE: [&str; 6] = ["", "BLOCKED", "DONE", "WORKERS", "WAITING", "RUNNING"];

type Cell = (String, Style);

/// Where the status goes.
#[derive(Clone, Copy)]
pub struct Screen {
    /// Columns and rows, if it is a terminal.
    size: Option<(usize, usize)>,
    has_colour: bool,
}

/// How many messages a queue finished in each of the last seconds.
#[derive(Default)]
pub struct Pace {
    last: Option<(i64, u64)>,
    rates: VecDeque<u64>,
}

impl Screen {
    pub fn of_stdout() -> Self {
        let variable = |name| std::env::var(name).unwrap_or_default();
        let size = (stdout().is_terminal() && variable("TERM") != "dumb").then(|| {
            let size = terminal_size::terminal_size_of(stdout());
            size.map_or((80, 24), |(width, height)| (width.0.into(), height.0.into()))
        });
        Self { size, has_colour: size.is_some() && variable("NO_COLOR").is_empty() }
    }

    pub fn page(self, queues: &[Checkup], paces: &HashMap<String, Pace>) -> Vec<String> {
        let mut lines = self.problems(queues);
        lines.extend(self.table(queues, paces));
        lines
    }

    /// One frame of `--watch`. On a terminal it overwrites the last one, so nothing flickers, and
    /// leaves no mode switched on, so Ctrl-C needs no cleaning up.
    pub fn frame(
        self,
        queues: &[Checkup],
        paces: &HashMap<String, Pace>,
        is_first: bool,
    ) -> String {
        let clock = jiff::Zoned::now().strftime("%H:%M:%S").to_string();
        let Some((_, height)) = self.size else {
            return format!("{clock}\n{}\n", self.page(queues, paces).join("\n"));
        };
        let (mut problems, mut table) = (self.problems(queues), self.table(queues, paces));
        let room = height.saturating_sub(3).max(4);
        self.shorten(&mut problems, room.saturating_sub(table.len()).max(room / 2));
        self.shorten(&mut table, room - problems.len());
        let note = self.paint(DIM, &format!("{clock}  Ctrl-C ends it"));
        let title = [format!("{}  {note}", self.paint(BOLD, "offramp status")), String::new()];
        let lines = [&title[..], &problems, &table].concat().join("\x1b[K\n");
        let clear = if is_first { "\x1b[2J" } else { "" };
        format!("{clear}\x1b[H\x1b[?7l{lines}\x1b[J\x1b[?7h")
    }

    fn shorten(self, lines: &mut Vec<String>, room: usize) {
        if lines.len() > room {
            lines.truncate(room - 1);
            lines.push(self.paint(DIM, "  … more than fits; offramp status shows all"));
        }
    }

    fn problems(self, queues: &[Checkup]) -> Vec<String> {
        // A server that is down is one problem, however many queues it stops.
        let mut all: Vec<(&Problem, Vec<&Checkup>)> = Vec::new();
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
    fn wrap(self, lead: &str, text: &str) -> Vec<String> {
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

    fn table(self, queues: &[Checkup], paces: &HashMap<String, Pace>) -> Vec<String> {
        let worst = |queue: &Checkup| queue.problems().first().map(|problem| problem.severity);
        let mut queues = Vec::from_iter(queues);
        queues.sort_by_key(|queue| (worst(queue).is_none(), worst(queue)));

        let names = ["QUEUE"].into_iter().chain(COLUMNS).chain([""]);
        let mut rows = vec![((" ", PLAIN), Vec::from_iter(names.map(|n| (n.to_owned(), DIM))))];
        for queue in queues {
            let mut cells = vec![(queue.name().to_owned(), BOLD)];
            cells.extend(queue_cells(queue.figures()));
            cells.extend(paces.get(queue.name()).map(Pace::cells).into_iter().flatten());
            rows.push((sign(worst(queue)), cells));
            let levels = queue.figures().map_or(&[][..], |figures| &figures.priorities);
            let levels = levels.iter().filter(|_| levels.len() > 1);
            rows.extend(levels.map(|level| ((" ", PLAIN), level_cells(level))));
        }

        let widest = |column: usize| {
            rows.iter().filter_map(|(_, cells)| Some(width(&cells.get(column)?.0))).max()
        };
        let columns = if paces.is_empty() { COLUMNS.len() } else { COLUMNS.len() + 2 };
        let mut shown = Vec::from_iter((0..columns).map(|n| (n, widest(n).unwrap_or(0))));
        for name in DISPENSABLE {
            let needed: usize = shown.iter().map(|(_, width)| width + 2).sum();
            if self.size.is_some_and(|(columns, _)| needed > columns) {
                shown.retain(|(column, _)| rows[0].1[*column].0 != name);
            }
        }
        let line = |((sign, style), cells): &((&str, Style), Vec<Cell>)| {
            let cells = shown.iter().filter_map(|&(column, width)| {
                let (text, style) = cells.get(column)?;
                let text =
                    if column == 0 { format!("{text:width$}") } else { format!("{text:>width$}") };
                Some(self.paint(*style, &text))
            });
            let line = format!("{} {}", self.paint(*style, sign), Vec::from_iter(cells).join("  "));
            line.trim_end().to_owned()
        };
        rows.iter().map(line).collect()
    }

    fn paint(self, style: Style, text: &str) -> String {
        if self.has_colour { format!("{style}{text}{style:#}") } else { text.to_owned() }
    }
}

impl Pace {
    pub fn add(&mut self, figures: Option<&QueueStatus>) {
        let now = figures.map(|figures| (figures.time.as_millisecond(), figures.done_total));
        let since = std::mem::replace(&mut self.last, now);
        let rate = since.zip(now).and_then(|((then, before), (now, done))| {
            (done.checked_sub(before)? * 1000).checked_div(u64::try_from(now - then).ok()?)
        });
        match rate {
            Some(rate) => self.rates.push_back(rate),
            None => self.rates.clear(),
        }
        self.rates.drain(..self.rates.len().saturating_sub(TREND));
    }

    fn cells(&self) -> [Cell; 2] {
        const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
        let most = self.rates.iter().copied().max().unwrap_or(0).max(1);
        let bars = self.rates.iter().map(|rate| BARS[(rate * 7).div_ceil(most) as usize]);
        [figure(self.rates.back().copied()), (format!("{:TREND$}", String::from_iter(bars)), GREEN)]
    }
}

/// Whether `other` is the same message as `problem`, held for an operator, which says it all.
fn holds_key(other: &Problem, problem: &Problem) -> bool {
    other.subject() == (Code::KeyHeld, problem.topic.as_deref(), problem.partition)
        && other.offset == problem.offset
}

fn queue_cells(figures: Option<&QueueStatus>) -> Vec<Cell> {
    let Some(of) = figures else { return vec![figure(None); COLUMNS.len() - 1] };
    let counts = [of.ready, of.running, of.blocked, of.parked, of.done_total, of.dead_total];
    let ages = of.priorities.iter().filter_map(|level| level.oldest_ready_age_seconds);
    let mut cells = vec![figure(of.unread)];
    cells.extend(counts.map(|number| figure(Some(number))));
    cells.extend([waiting(ages.reduce(f64::max)), figure(Some(of.workers))]);
    cells
}

fn level_cells(level: &PriorityStatus) -> Vec<Cell> {
    let blank = || (String::new(), PLAIN);
    let counts = [level.ready, level.running, level.blocked, level.parked];
    let mut cells = vec![(format!("  {}", printable(&level.name)), DIM), blank()];
    cells.extend(counts.map(|number| figure(Some(number))));
    cells.extend([blank(), blank(), waiting(level.oldest_ready_age_seconds)]);
    cells
}

/// What could not be measured is a question mark, never a zero.
fn figure(number: Option<u64>) -> Cell {
    let style = if number.is_some_and(|number| number > 0) { PLAIN } else { DIM };
    (number.map_or_else(|| "?".to_owned(), count), style)
}

fn waiting(seconds: Option<f64>) -> Cell {
    seconds.map_or(("-".to_owned(), DIM), |s| (roughly(Duration::from_secs_f64(s)), PLAIN))
}

/// The sign tells severities apart where there is no colour.
fn sign(severity: Option<Severity>) -> (&'static str, Style) {
    match severity {
        Some(Severity::Error) => ("✗", AnsiColor::Red.on_default().bold()),
        Some(Severity::Warning) => ("!", AnsiColor::Yellow.on_default().bold()),
        Some(Severity::Info) => ("•", AnsiColor::Blue.on_default()),
        None => ("✓", GREEN),
    }
}

fn width(text: &str) -> usize {
    text.chars().count()
}

fn pieces(word: &str, room: usize) -> Vec<String> {
    Vec::from_iter(word.chars()).chunks(room).map(String::from_iter).collect()
}

#[cfg(test)]
mod tests {
    use offramp_core::Timestamp;

    use super::*;

    fn without_redis(name: &str) -> Checkup {
        let (time, message) = (Timestamp(0), "cannot reach Redis: \x1b[2J refused");
        let problems = vec![Problem::new(Code::RedisDown, time, message, "start it")];
        Checkup::Unmeasured { name: name.to_owned(), time, problems }
    }

    #[test]
    fn a_shared_problem_shows_once_as_text_and_unknown_figures_are_not_zeros() {
        let screen = Screen { size: None, has_colour: false };
        let page = screen.page(&["emails", "video"].map(without_redis), &HashMap::new());
        let expected = r"✗ emails, video  redis_down
  cannot reach Redis: \u{1b}[2J refused
  → start it

  QUEUE   UNREAD  READY  RUNNING  BLOCKED  PARKED  DONE  DEAD  WAITING  WORKERS
✗ emails       ?      ?        ?        ?       ?     ?     ?        ?        ?
✗ video        ?      ?        ?        ?       ?     ?     ?        ?        ?";
        assert_eq!(page.join("\n"), expected);
    }

    #[test]
    fn a_small_terminal_is_never_overrun_and_commands_stay_whole() {
        let screen = Screen { size: Some((50, 12)), has_colour: false };
        let queues = Vec::from_iter((0..30).map(|_| without_redis("q")));
        assert!(screen.table(&queues, &HashMap::new()).iter().all(|line| width(line) <= 50));
        assert_eq!(screen.frame(&queues, &HashMap::new(), true).lines().count(), 11);
        assert_eq!(
            screen.wrap(
                "  → ",
                "offramp message retry q t/0/1, or offramp message dead-letter q t/0/1"
            ),
            ["  → offramp message retry q t/0/1,", "    or offramp message dead-letter q t/0/1"]
        );
    }

    #[test]
    fn the_pace_starts_again_when_redis_does() {
        let mut pace = Pace::default();
        let mut after = |second, done_total| {
            let time = jiff::Timestamp::from_second(second).unwrap();
            pace.add(Some(&QueueStatus { time, done_total, ..QueueStatus::default() }));
            pace.cells().map(|(text, _)| text.trim_end().to_owned())
        };
        assert_eq!(after(0, 0), ["?", ""]);
        assert_eq!(after(2, 4000), ["2,000", "█"]);
        assert_eq!(after(3, 4000), ["0", "█▁"]);
        assert_eq!(after(4, 7), ["?", ""]);
    }
}
