//! The results as Markdown, and their place in the docs.

use std::fs;
use std::path::{Path, PathBuf};

use super::sides::{Run, Side};
use super::{MATCHES, Round};
use crate::plot::{self, Bar};
use crate::report::{Figures, number};

const PAGE: &str = "performance.md";
const PLOT: &str = "peers.svg";
const BEGIN: &str = "<!-- peers: begin -->";
const END: &str = "<!-- peers: end -->";

pub fn tables(rounds: &[Round]) -> String {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    format!(
        "| Side | Messages | A second, start to exit | A second, first to last message \
         | CPU per message | Kafka's CPU per message |\n\
         |---|---|---|---|---|---|\n{}\n\
         | Ratio | Start to exit | With the peer timed from first to last message |\n\
         |---|---|---|\n{}\n\
         Median (lowest to highest) of {} alternating rounds, on {cores} cores shared with Kafka \
         and Redis. Handlers do nothing. Parallel Consumer takes the topic's last messages, and \
         BullMQ jobs that are already in Redis. Offramp's and BullMQ's CPU includes Redis's.\n",
        Side::ALL.map(|side| side_line(rounds, side)).concat(),
        MATCHES.map(|(ours, peer, _)| ratio_line(rounds, ours, peer)).concat(),
        rounds.len(),
    )
}

fn side_line(rounds: &[Round], side: Side) -> String {
    let micros = |cpu: Figures| number(cpu.median()) + " µs";
    let broker_micros_each =
        |run: &Run| Some(run.broker_cpu?.as_secs_f64() * 1e6 / run.timing.messages as f64);
    line(&[
        Some(side.name().to_owned()),
        Some(number(rounds[0].run(side).timing.messages as f64)),
        figures(rounds, |round| Some(round.rate(side))).map(|rate| rate.to_string()),
        figures(rounds, |round| round.run(side).running_rate).map(|rate| rate.to_string()),
        figures(rounds, |round| Some(round.run(side).timing.cpu_micros_each())).map(micros),
        figures(rounds, |round| broker_micros_each(round.run(side))).map(micros),
    ])
}

fn ratio_line(rounds: &[Round], ours: Side, peer: Side) -> String {
    let whole = figures(rounds, |round| Some(round.rate(ours) / round.rate(peer)));
    let running = figures(rounds, |round| Some(round.rate(ours) / round.run(peer).running_rate?));
    line(&[
        Some(format!("{} ÷ {}", ours.name(), peer.name())),
        whole.map(|ratio| ratio.to_string()),
        running.map(|ratio| ratio.to_string()),
    ])
}

/// `None` for a figure that the side does not have.
fn figures(rounds: &[Round], figure: impl Fn(&Round) -> Option<f64>) -> Option<Figures> {
    let values: Vec<f64> = rounds.iter().map(figure).collect::<Option<_>>()?;
    Some(Figures::of(&values, "", |&value| value))
}

fn line(cells: &[Option<String>]) -> String {
    let cells: Vec<_> = cells.iter().map(|cell| cell.as_deref().unwrap_or("–")).collect();
    format!("| {} |\n", cells.join(" | "))
}

/// Checks the argument of `--write`, so that a mistake shows before the measuring.
pub fn docs_folder(path: &str) -> Result<PathBuf, String> {
    let page = fs::read_to_string(Path::new(path).join(PAGE));
    splice(&page.map_err(|error| format!("{PAGE}: {error}"))?, "")?;
    Ok(path.into())
}

pub fn write(docs: &Path, tables: &str, rounds: &[Round]) {
    let bars = Side::ALL.map(|side| Bar {
        name: side.name(),
        value: Figures::of(rounds, "", |round| round.rate(side)),
        mark: figures(rounds, |round| round.run(side).running_rate).map(|rate| rate.median()),
        stands_out: matches!(side, Side::Offramp | Side::OfframpByKey),
    });
    let title = "Messages a second, with a handler that does nothing";
    let legend = "Bar: median, start to exit. Line: lowest to highest. \
                  Diamond: a peer's median from first to last message.";
    fs::write(docs.join(PLOT), plot::bars(title, legend, &bars)).unwrap();

    let page = fs::read_to_string(docs.join(PAGE)).unwrap();
    let page = splice(&page, &format!("![{title}]({PLOT})\n\n{tables}")).unwrap();
    fs::write(docs.join(PAGE), page).unwrap();
}

/// Replaces what is between the markers.
fn splice(page: &str, text: &str) -> Result<String, String> {
    let missing = || format!("{PAGE} needs a line `{BEGIN}`, and after it `{END}`");
    let (before, rest) = page.split_once(BEGIN).ok_or_else(missing)?;
    let (_, after) = rest.split_once(END).ok_or_else(missing)?;
    Ok(format!("{before}{BEGIN}\n\n{text}\n{END}{after}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_text_between_the_markers_is_replaced() {
        let page = |text| format!("above\n{BEGIN}\n\n{text}\n\n{END}\nbelow\n");
        assert_eq!(splice(&page("old"), "new\n"), Ok(page("new")));
        assert!(splice(BEGIN, "new\n").is_err());
        assert!(splice(&format!("{END}\n{BEGIN}"), "new\n").is_err());
    }
}
