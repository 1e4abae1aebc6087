//! Renders the tenants of `offramp status`: for each queue that has some, a table of those with the
//! most work.

use offramp_admin::{StatusReport, count};
use offramp_protocol::status::{QueueStatus, TenantStatus};

use super::table::{Cell, figure, waiting};
use super::view::{DIM, PLAIN, StatusRenderer, width};
use crate::output::printable;

const COLUMNS: [&str; 5] = ["WAITING", "RUNNING", "PARKED", "OLDEST", "HELD_BACK"];
/// Longer names and reasons are cut; `--json` has them whole.
const NAME_WIDTH: usize = 40;
const REASON_WIDTH: usize = 80;

impl StatusRenderer {
    pub fn tenants(self, queues: &[StatusReport]) -> Vec<String> {
        let queues = queues.iter().filter_map(StatusReport::figures);
        queues.filter(|of| !of.tenants.is_empty()).flat_map(|of| self.tenants_of(of)).collect()
    }

    fn tenants_of(self, queue: &QueueStatus) -> Vec<String> {
        let title = format!("TENANT of {}", queue.name);
        let heading = [&*title].into_iter().chain(COLUMNS).map(|name| (name.to_owned(), DIM));
        let mut rows = vec![Vec::from_iter(heading)];
        rows.extend(queue.tenants.iter().map(cells));
        let widths = Vec::from_iter((0..=COLUMNS.len()).map(|column| {
            rows.iter().map(|cells| width(&cells[column].0)).max().unwrap_or_default()
        }));
        let line = |cells: &Vec<Cell>| {
            let (mut line, mut room) = (String::new(), self.size.map_or(usize::MAX, |size| size.0));
            for (column, ((text, style), &wide)) in cells.iter().zip(&widths).enumerate() {
                let text = match column {
                    0 => format!("  {text:wide$}"),
                    last if last == COLUMNS.len() => format!("  {text}"),
                    _ => format!("  {text:>wide$}"),
                };
                let text = cut(&text, room);
                room -= width(&text);
                line += &self.paint(*style, &text);
            }
            line
        };
        let mut lines = vec![String::new()];
        lines.extend(rows.iter().map(line));
        if let more @ 1.. = queue.tenant_count.saturating_sub(queue.tenants.len() as u64) {
            lines.push(self.paint(DIM, &format!("  … and {} with less work", count(more))));
        }
        lines
    }
}

fn cells(tenant: &TenantStatus) -> Vec<Cell> {
    let name = match &tenant.name {
        name if name.is_empty() || name.trim() != name => format!("{name:?}"),
        name => printable(name),
    };
    let reason = match (tenant.held_back, &tenant.error) {
        (None, _) => ("-".to_owned(), DIM),
        (Some(reason), None) => (reason.to_string(), PLAIN),
        (Some(reason), Some(error)) => {
            (cut(&format!("{reason}: {}", printable(error)), REASON_WIDTH), PLAIN)
        }
    };
    let mut cells = vec![(cut(&name, NAME_WIDTH), PLAIN)];
    cells.extend([tenant.waiting, tenant.running, tenant.parked].map(|of| figure(Some(of))));
    cells.extend([waiting(tenant.oldest_wait_seconds), reason]);
    cells
}

fn cut(text: &str, room: usize) -> String {
    if width(text) <= room {
        return text.to_owned();
    }
    text.chars().take(room.saturating_sub(1)).chain((room > 0).then_some('…')).collect()
}

#[cfg(test)]
mod tests {
    use offramp_protocol::status::HeldBackBy;

    use super::*;

    #[test]
    fn names_and_errors_stay_text_and_fit_the_terminal() {
        let failing = TenantStatus {
            name: "a\x1b[2J\nb".into(),
            waiting: 12_000,
            running: 1,
            parked: 20,
            oldest_wait_seconds: Some(61.0),
            held_back: Some(HeldBackBy::Failing),
            error: Some("HTTP 500: \x07".into()),
        };
        let tenants = vec![failing, TenantStatus { running: 2, ..TenantStatus::default() }];
        let queue =
            QueueStatus { name: "q".into(), tenant_count: 5, tenants, ..Default::default() };
        let expected = r#"
  TENANT of q    WAITING  RUNNING  PARKED  OLDEST  HELD_BACK
  a\u{1b}[2J\nb   12,000        1      20    1m1s  failing: HTTP 500: \u{7}
  ""                   0        2       0       -  -
  … and 3 with less work"#;
        let lines = |size| StatusRenderer { size, has_colour: false }.tenants_of(&queue);
        assert_eq!(lines(None).join("\n"), expected);
        assert_eq!(lines(Some((40, 24))).iter().map(|line| width(line)).max(), Some(40));
    }
}
