//! Renders the table of `offramp status`: a row for each queue and priority, with the throughput
//! under `--watch`.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use clap::builder::styling::Style;
use offramp_admin::{StatusReport, count, roughly};
use offramp_protocol::status::{PriorityStatus, QueueStatus};

use super::view::{BOLD, DIM, GREEN, PLAIN, StatusRenderer, sign, width};
use crate::output::printable;

/// How many seconds of the rate `--watch` draws.
const TREND: usize = 16;
/// This column is shown only while some queue has messages set aside.
const SET_ASIDE: &str = "SET_ASIDE";
const COLUMNS: [&str; 11] = [
    "UNREAD", SET_ASIDE, "READY", "RUNNING", "BLOCKED", "PARKED", "DONE", "DEAD", "WAITING",
    "WORKERS", "DONE/S",
];
/// The columns that are dropped, in this order, to fit a narrow terminal. The one without a name is
/// the chart of the rate.
const OPTIONAL_COLUMNS: [&str; 6] = ["", "BLOCKED", "DONE", "WORKERS", "WAITING", "RUNNING"];

pub type Cell = (String, Style);

/// How many messages a queue finished in each of the last seconds.
#[derive(Default)]
pub struct Throughput {
    last: Option<(i64, u64)>,
    rates: VecDeque<u64>,
}

impl StatusRenderer {
    pub fn table(
        self,
        queues: &[StatusReport],
        throughputs: &HashMap<String, Throughput>,
    ) -> Vec<String> {
        let worst = |queue: &StatusReport| queue.problems().first().map(|problem| problem.severity);
        let has_set_aside =
            queues.iter().filter_map(StatusReport::figures).any(|of| of.set_aside > 0);
        let mut queues = Vec::from_iter(queues);
        queues.sort_by_key(|queue| (worst(queue).is_none(), worst(queue)));

        let names = ["QUEUE"].into_iter().chain(COLUMNS).chain([""]);
        let mut rows = vec![((" ", PLAIN), Vec::from_iter(names.map(|n| (n.to_owned(), DIM))))];
        for queue in queues {
            let mut cells = vec![(queue.name().to_owned(), BOLD)];
            cells.extend(queue_cells(queue.figures()));
            cells
                .extend(throughputs.get(queue.name()).map(Throughput::cells).into_iter().flatten());
            rows.push((sign(worst(queue)), cells));
            let levels = queue.figures().map_or(&[][..], |figures| &figures.priorities);
            let levels = levels.iter().filter(|_| levels.len() > 1);
            rows.extend(levels.map(|level| ((" ", PLAIN), level_cells(level))));
        }

        let widest = |column: usize| {
            rows.iter().filter_map(|(_, cells)| Some(width(&cells.get(column)?.0))).max()
        };
        let columns = if throughputs.is_empty() { COLUMNS.len() } else { COLUMNS.len() + 2 };
        let mut shown = Vec::from_iter((0..columns).map(|n| (n, widest(n).unwrap_or(0))));
        shown.retain(|(column, _)| has_set_aside || rows[0].1[*column].0 != SET_ASIDE);
        for name in OPTIONAL_COLUMNS {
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
}

impl Throughput {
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

fn queue_cells(figures: Option<&QueueStatus>) -> Vec<Cell> {
    let Some(of) = figures else { return vec![figure(None); COLUMNS.len() - 1] };
    let counts =
        [of.set_aside, of.ready, of.running, of.blocked, of.parked, of.done_total, of.dead_total];
    let ages = of.priorities.iter().filter_map(|level| level.oldest_ready_age_seconds);
    let mut cells = vec![figure(of.unread)];
    cells.extend(counts.map(|number| figure(Some(number))));
    cells.extend([waiting(ages.reduce(f64::max)), figure(Some(of.workers))]);
    cells
}

fn level_cells(level: &PriorityStatus) -> Vec<Cell> {
    let blank = || (String::new(), PLAIN);
    let counts = [level.ready, level.running, level.blocked, level.parked];
    let mut cells = vec![(format!("  {}", printable(&level.name)), DIM), blank(), blank()];
    cells.extend(counts.map(|number| figure(Some(number))));
    cells.extend([blank(), blank(), waiting(level.oldest_ready_age_seconds)]);
    cells
}

/// What could not be measured is a question mark, never a zero.
pub fn figure(number: Option<u64>) -> Cell {
    let style = if number.is_some_and(|number| number > 0) { PLAIN } else { DIM };
    (number.map_or_else(|| "?".to_owned(), count), style)
}

pub fn waiting(seconds: Option<f64>) -> Cell {
    seconds.map_or(("-".to_owned(), DIM), |s| (roughly(Duration::from_secs_f64(s)), PLAIN))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_throughput_is_reset_when_redis_loses_its_totals() {
        let mut throughput = Throughput::default();
        let mut after = |second, done_total| {
            let time = jiff::Timestamp::from_second(second).unwrap();
            throughput.add(Some(&QueueStatus { time, done_total, ..QueueStatus::default() }));
            throughput.cells().map(|(text, _)| text.trim_end().to_owned())
        };
        assert_eq!(after(0, 0), ["?", ""]);
        assert_eq!(after(2, 4000), ["2,000", "█"]);
        assert_eq!(after(3, 4000), ["0", "█▁"]);
        assert_eq!(after(4, 7), ["?", ""]);
    }
}
