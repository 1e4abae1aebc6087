//! The part of the diagnosis that reports records with a field that cannot be read.

use std::time::Duration;

use offramp_core::{Timestamp, UnreadableField, UnreadableFields, count};
use offramp_protocol::{Code, Problem};

/// How long after the last such record the problem is shown.
const SHOWN_FOR: Duration = Duration::from_secs(15 * 60);

pub(crate) fn problem(queue: &str, found: &UnreadableFields, now: Timestamp) -> Option<Problem> {
    let UnreadableField { setting, field, partition, offset, reason, read_at } =
        found.example.as_ref().filter(|example| now.since(example.read_at) < SHOWN_FOR)?;
    let effect = match setting.as_str() {
        "tenant.field" => "it belongs to the tenant \"\"",
        "filter" => "the filter lets it run",
        _ => "its priority is found without that field",
    };
    let message = format!(
        "the field {field} cannot be read in offset {offset} of {partition}, so {effect}: {reason} \
         ({} with an unreadable field so far)",
        count(found.count)
    );
    let remedy = format!("correct the producer, or queues.{queue}.{setting}");
    Some(Problem::new(Code::UnreadableField, *read_at, message, remedy).at(partition, *offset))
}

#[cfg(test)]
mod tests {
    use offramp_core::Partition;

    use super::*;

    #[test]
    fn it_goes_away_a_while_after_the_last_such_record() {
        let found_at = |offset, read_at| {
            let [setting, field, reason] = ["tenant.field", "/org", "why"].map(String::from);
            let partition = Partition::new("t", 0);
            let example = UnreadableField { setting, field, partition, offset, reason, read_at };
            UnreadableFields { count: 1, example: Some(example) }
        };
        let (first, second) = (Timestamp(1_000), Timestamp(61_000));
        let mut found = found_at(4, first);
        assert!(problem("q", &found, first + SHOWN_FOR).is_none());

        found.add(found_at(9, second));
        found.add(UnreadableFields::default());
        assert_eq!(problem("q", &found, first + SHOWN_FOR).unwrap().offset, Some(9));
        assert!(problem("q", &found, second + SHOWN_FOR).is_none());
    }
}
