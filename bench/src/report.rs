//! The table of results.

use std::fmt;

/// One figure from each round.
pub struct Figures {
    sorted: Vec<f64>,
    unit: &'static str,
}

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    None,
}

pub struct Row {
    pub case: String,
    offramp: Option<Figures>,
    beside: Option<(&'static str, Figures)>,
    /// What the target applies to.
    result: Figures,
    target: Target,
    cpu: Option<(Figures, Figures)>,
}

impl Figures {
    pub fn of<T>(rounds: &[T], unit: &'static str, figure: impl Fn(&T) -> f64) -> Self {
        let mut sorted: Vec<_> = rounds.iter().map(figure).collect();
        sorted.sort_by(f64::total_cmp);
        Self { sorted, unit }
    }

    pub fn median(&self) -> f64 {
        let len = self.sorted.len();
        self.sorted[(len - 1) / 2].midpoint(self.sorted[len / 2])
    }

    /// The lowest and the highest.
    pub fn range(&self) -> (f64, f64) {
        (self.sorted[0], self.sorted[self.sorted.len() - 1])
    }
}

pub fn median(values: &[f64]) -> f64 {
    Figures::of(values, "", |&value| value).median()
}

impl Row {
    pub fn new(case: &str, result: Figures, target: Target) -> Self {
        Self { case: case.to_owned(), offramp: None, beside: None, result, target, cpu: None }
    }

    /// Offramp's figure as a multiple of another's, round by round. A pair is (Offramp, other).
    pub fn ratio(
        case: &str,
        other: &'static str,
        unit: &'static str,
        pairs: &[(f64, f64)],
        target: Target,
    ) -> Self {
        Self {
            offramp: Some(Figures::of(pairs, unit, |pair| pair.0)),
            beside: Some((other, Figures::of(pairs, unit, |pair| pair.1))),
            ..Self::new(case, Figures::of(pairs, " ×", |pair| pair.0 / pair.1), target)
        }
    }

    pub fn with_cpu(self, offramp: Figures, other: Figures) -> Self {
        Self { cpu: Some((offramp, other)), ..self }
    }

    /// Offramp's own figure, before it is divided by that of a bare client.
    pub fn own_figure(&self) -> (f64, &'static str) {
        let figures = self.offramp.as_ref().unwrap_or(&self.result);
        (figures.median(), figures.unit)
    }

    /// The figure of the bare client, if the case has one.
    pub fn bare_figure(&self) -> Option<f64> {
        self.beside.as_ref().map(|(_, figures)| figures.median())
    }

    fn is_met(&self) -> bool {
        match self.target {
            Target::AtLeast(least) => self.result.median() >= least,
            Target::AtMost(most) => self.result.median() <= most,
            Target::None => true,
        }
    }
}

pub fn print(rows: &[Row], messages: u64, rounds: u32) {
    println!("| Case | Offramp | Beside | Result | Target | | CPU per message: Offramp; beside |");
    println!("|---|---|---|---|---|---|---|");
    rows.iter().for_each(|row| println!("{row}"));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    println!(
        "\nMedian (lowest to highest) of {rounds} alternating rounds, on {cores} cores shared with \
         Kafka and Redis. The backlog is {} messages of 200 bytes with 10,000 keys in 4 partitions. \
         Unless a case says otherwise, each side is a whole process, timed from its start to its \
         exit; Offramp's includes the final commit. Offramp's CPU includes Redis's, and neither \
         side's includes Kafka's.",
        number(messages as f64),
    );
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let offramp = self.offramp.as_ref().map(Figures::to_string).unwrap_or_default();
        let beside = self.beside.as_ref().map(|(name, figures)| format!("{name}: {figures}"));
        let target = match self.target {
            Target::AtLeast(least) => format!("≥ {least}{}", self.result.unit),
            Target::AtMost(most) => format!("≤ {most}{}", self.result.unit),
            Target::None => String::new(),
        };
        let verdict = match self.target {
            Target::None => "",
            _ if self.is_met() => "met",
            _ => "**missed**",
        };
        let brief = |figures: &Figures| number(figures.median()) + figures.unit;
        let cpu = self.cpu.as_ref().map(|(ours, other)| brief(ours) + "; " + &brief(other));
        let (beside, cpu) = (beside.unwrap_or_default(), cpu.unwrap_or_default());
        let Self { case, result, .. } = self;
        write!(f, "| {case} | {offramp} | {beside} | {result} | {target} | {verdict} | {cpu} |")
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", number(self.median()), self.unit)?;
        if let [lowest, .., highest] = self.sorted[..] {
            write!(f, " ({} to {})", number(lowest), number(highest))?;
        }
        Ok(())
    }
}

/// About three digits, which is all that the noise allows, in groups of thousands.
pub fn number(value: f64) -> String {
    match value.abs() {
        ..10.0 => return format!("{value:.2}"),
        ..100.0 => return format!("{value:.1}"),
        _ => {}
    }
    let step = 10f64.powi(value.abs().log10() as i32 - 2);
    let mut text = format!("{:.0}", (value / step).round() * step);
    let sign = usize::from(value < 0.0);
    for comma in (sign + 1..text.len()).rev().skip(2).step_by(3) {
        text.insert(comma, ',');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_three_digits() {
        let texts = [0.724, 61.26, 127.9, -300.0, 9_305.0, 1_384_211.0].map(number);
        assert_eq!(texts, ["0.72", "61.3", "128", "-300", "9,310", "1,380,000"]);
    }

    #[test]
    fn the_verdict_is_on_the_median_of_the_rounds_ratios() {
        let pairs = [(1.0, 4.0), (9.0, 10.0), (1.0, 2.0)];
        let row = |target| Row::ratio("case", "bare", "/s", &pairs, target);
        assert!(row(Target::AtLeast(0.5)).is_met() && !row(Target::AtLeast(0.51)).is_met());
        assert!(row(Target::AtMost(0.5)).is_met() && !row(Target::AtMost(0.49)).is_met());
        assert!(row(Target::AtMost(0.49)).to_string().contains("0.50 × (0.25 to 0.90)"));
    }
}
