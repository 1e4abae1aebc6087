//! Horizontal bars, as SVG.

use crate::report::{Figures, number};

pub struct Bar {
    pub name: &'static str,
    pub value: Figures,
    /// A second figure, drawn as a diamond.
    pub mark: Option<f64>,
    pub stands_out: bool,
}

const WIDTH: f64 = 800.0;
const LEFT: f64 = 315.0;
const RIGHT: f64 = WIDTH - 16.0;
const TOP: f64 = 40.0;
const ROW: f64 = 34.0;

// An image cannot know the colour of its page, so these are mid-tones that show on either.
const INK: &str = "#767c85";
const ACCENT: &str = "#2f81f7";
const MARK: &str = "#d9730d";

/// The texts go in as they are, so they must have no markup.
pub fn bars(title: &str, legend: &str, bars: &[Bar]) -> String {
    let most = bars.iter().map(Bar::reach).fold(0.0, f64::max);
    let x = |value: f64| (LEFT + (RIGHT - LEFT) * value / most).round();
    let bottom = TOP + ROW * bars.len() as f64;
    let (legend_y, height) = (bottom + 22.0, bottom + 34.0);
    let rows: String =
        (0..).zip(bars).map(|(row, bar)| bar.draw(TOP + ROW * (f64::from(row) + 0.5), x)).collect();
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"
  role="img" font-family="Helvetica, Arial, sans-serif" font-size="14" fill="{INK}">
<title>{title}</title>
<text x="8" y="22" font-size="16" font-weight="bold">{title}</text>
<path d="M{LEFT} {TOP}V{bottom}" stroke="{INK}"/>
{rows}<text x="8" y="{legend_y}" font-size="13">{legend}</text>
</svg>
"#
    )
}

impl Bar {
    /// The highest figure that is drawn.
    fn reach(&self) -> f64 {
        self.value.range().1.max(self.mark.unwrap_or(0.0))
    }

    fn draw(&self, y: f64, x: impl Fn(f64) -> f64) -> String {
        let (colour, weight) = if self.stands_out { (ACCENT, "bold") } else { (INK, "normal") };
        let (name, figure) = (self.name, number(self.value.median()));
        let (name_x, figure_x) = (LEFT - 95.0, LEFT - 12.0);
        let length = x(self.value.median()) - LEFT;
        let (lowest, highest) = self.value.range();
        let (lowest, highest) = (x(lowest), x(highest));
        let mark = self.mark.map_or_else(String::new, |mark| {
            format!("  <path d=\"M{} -5l5 5l-5 5l-5 -5z\" fill=\"{MARK}\"/>\n", x(mark))
        });
        format!(
            r#"<g transform="translate(0 {y})" fill="{colour}" font-weight="{weight}">
  <text x="{name_x}" y="5" text-anchor="end">{name}</text>
  <rect x="{LEFT}" y="-11" width="{length}" height="22" fill-opacity="0.45"/>
  <path d="M{lowest} -6v12m0 -6H{highest}m0 -6v12" fill="none" stroke="{colour}" stroke-width="2"/>
{mark}  <text x="{figure_x}" y="5" text-anchor="end">{figure}</text>
</g>
"#
        )
    }
}
