//! What the spans of all services have in common: their attributes, and `traceparent`.

use offramp_core::{Offset, Partition, TraceContext};
use opentelemetry::KeyValue;

/// OpenTelemetry's messaging attributes for one operation on one message.
pub fn message_attributes(
    operation: &'static str,
    group: &str,
    partition: &Partition,
    offset: Offset,
) -> Vec<KeyValue> {
    let kind = match operation {
        "handle" => "process",
        "commit" => "settle",
        _ => "receive",
    };
    vec![
        KeyValue::new("messaging.system", "kafka"),
        KeyValue::new("messaging.operation.name", operation),
        KeyValue::new("messaging.operation.type", kind),
        KeyValue::new("messaging.consumer.group.name", group.to_owned()),
        KeyValue::new("messaging.destination.name", partition.topic.clone()),
        KeyValue::new("messaging.destination.partition.id", partition.number.to_string()),
        KeyValue::new("messaging.kafka.offset", offset),
    ]
}

/// The ids in a W3C `traceparent`, and whether it is sampled.
pub fn parse_traceparent(header: &[u8]) -> Option<(TraceContext, bool)> {
    let header = offramp_fields::header_text(header).ok()?;
    let mut parts = header.trim().split('-');
    let mut hex = |digits| {
        let part = parts.next().filter(|part| part.len() == digits && !part.starts_with('+'))?;
        u128::from_str_radix(part, 16).ok()
    };
    let (version, trace, span, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
    let mut ids = [0; 24];
    ids[..16].copy_from_slice(&trace.to_be_bytes());
    ids[16..].copy_from_slice(&span.to_be_bytes()[8..]);
    (version != 0xff && trace != 0 && span != 0).then_some((ids, flags & 1 == 1))
}

pub fn format_traceparent(ids: &TraceContext, sampled: bool) -> String {
    let hex = |bytes: &[u8]| bytes.iter().fold(0, |number, &byte| number << 8 | u128::from(byte));
    format!("00-{:032x}-{:016x}-{:02x}", hex(&ids[..16]), hex(&ids[16..]), u8::from(sampled))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_traceparent_is_read_and_written_back_or_refused() {
        let header = "00-0af7651916cd43dd8448eb211c80319c-00ad6b7169203331-01";
        let (ids, sampled) = parse_traceparent(header.as_bytes()).unwrap();
        assert_eq!(format_traceparent(&ids, sampled), header);
        assert_eq!(parse_traceparent(format!("{header:?}").as_bytes()), Some((ids, sampled)));
        for wrong in ["", &header[1..], &header.replace("00ad6b7169203331", "0000000000000000")] {
            assert_eq!(parse_traceparent(wrong.as_bytes()), None);
        }
    }
}
