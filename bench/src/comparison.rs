//! `--against`: the same cases on two builds of Offramp, to show what a change has cost or gained.

use std::path::PathBuf;

use crate::bench::Bench;
use crate::cases::Case;
use crate::report::{Figures, Row};

/// Prints a table of each figure from both programs, and of their ratio within a round.
pub fn run(bench: &mut Bench, cases: &[Case], other: PathBuf) {
    let programs = [bench.offramp.clone(), other];
    let rounds = std::mem::replace(&mut bench.rounds, 1);
    println!(
        "| Case | This program | The other | This ÷ other | This ÷ bare |\n|---|---|---|---|---|"
    );
    for case in cases {
        let round = |number: u32| {
            let mut rows: [Vec<Row>; 2] = Default::default();
            // The programs take turns to go first, in case that is an advantage.
            for side in if number.is_multiple_of(2) { [0, 1] } else { [1, 0] } {
                bench.offramp.clone_from(&programs[side]);
                rows[side] = case.measure(bench);
            }
            rows
        };
        print_case(&Vec::from_iter((0..rounds).map(round)));
    }
    println!(
        "\nMedian (lowest to highest) of {rounds} alternating rounds. Rust handlers are linked \
         into the benchmark, so both sides use this build's."
    );
}

/// `rounds` has, for each round, the rows of this program and of the other.
fn print_case(rounds: &[[Vec<Row>; 2]]) {
    for (number, row) in rounds[0][0].iter().enumerate() {
        let pair = |sides: &[Vec<Row>; 2]| sides.each_ref().map(|rows| rows[number].own_figure().0);
        let (pairs, unit) = (Vec::from_iter(rounds.iter().map(pair)), row.own_figure().1);
        let [ours, theirs] = [0, 1].map(|side| Figures::of(&pairs, unit, |pair| pair[side]));
        let ratio = Figures::of(&pairs, " ×", |[ours, theirs]| ours / theirs);
        let to_bare = |[ours, _]: &[Vec<Row>; 2]| {
            Some(ours[number].own_figure().0 / ours[number].bare_figure()?)
        };
        let to_bare: Option<Vec<_>> = rounds.iter().map(to_bare).collect();
        let to_bare = to_bare.map(|ratios| Figures::of(&ratios, " ×", |&ratio| ratio).to_string());
        println!(
            "| {} | {ours} | {theirs} | {ratio} | {} |",
            row.case,
            to_bare.unwrap_or_default()
        );
    }
}
