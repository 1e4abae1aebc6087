//! Names: which are legal, how to derive one, and which one was probably meant.

pub(crate) const QUEUE_NAME_LIMIT: usize = 100;
const TOPIC_NAME_LIMIT: usize = 249;

/// Says why Kafka would refuse this topic name.
pub fn check_topic_name(name: &str) -> Result<(), String> {
    if name.len() > TOPIC_NAME_LIMIT {
        return Err(format!("a topic name has at most {TOPIC_NAME_LIMIT} characters"));
    }
    if matches!(name, "" | "." | "..") || !name.chars().all(is_topic_name_char) {
        return Err(format!("{name:?} is not a topic name; use letters, digits, '.', '_' and '-'"));
    }
    Ok(())
}

pub(crate) fn is_queue_name(name: &str) -> bool {
    (1..=QUEUE_NAME_LIMIT).contains(&name.len()) && name.chars().all(is_queue_name_char)
}

/// A legal queue name for any text.
pub(crate) fn queue_name_for(text: &str) -> String {
    legalize(text, &text.to_ascii_lowercase(), is_queue_name_char, QUEUE_NAME_LIMIT)
}

/// `<group>.<suffix>`, made legal: Kafka allows more in a group's name than in a topic's.
pub(crate) fn topic_name_for(group: &str, suffix: &str) -> String {
    format!(
        "{}.{suffix}",
        legalize(group, group, is_topic_name_char, TOPIC_NAME_LIMIT - suffix.len() - 1)
    )
}

/// Replaces illegal characters and shortens to `limit`. A changed name ends in a hash of the
/// original, so that different originals keep different names.
fn legalize(original: &str, preferred: &str, legal: fn(char) -> bool, limit: usize) -> String {
    let mut name: String = preferred.chars().map(|c| if legal(c) { c } else { '-' }).collect();
    if name == original && (1..=limit).contains(&name.len()) {
        return name;
    }
    name.truncate(limit - 9);
    let hash = xxhash_rust::xxh3::xxh3_64(original.as_bytes()) as u32;
    format!("{}-{hash:08x}", name.trim_matches('-'))
}

fn is_queue_name_char(c: char) -> bool {
    matches!(c, 'a'..='z' | '0'..='9' | '_' | '-')
}

fn is_topic_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-')
}

/// A name in lower case and without spaces or separators, for comparing different spellings.
pub(crate) fn loose(name: &str) -> String {
    let kept = name.chars().filter(|c| !c.is_whitespace() && !matches!(c, '_' | '-' | '.'));
    kept.flat_map(char::to_lowercase).collect()
}

/// The remedy for a name that is not among `known`.
pub(crate) fn suggest(name: &str, known: &[&str]) -> String {
    let name: String = loose(name).chars().take(QUEUE_NAME_LIMIT).collect();
    let scored = known.iter().map(|known| (strsim::jaro_winkler(&name, &loose(known)), known));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((score, nearest)) if score >= 0.8 => format!("did you mean {nearest:?}?"),
        Some((_, only)) if known.len() == 1 => format!("the only one is {only:?}"),
        Some((_, nearest)) => format!("the nearest is {nearest:?}, of: {}", known.join(", ")),
        None => "there are none".to_owned(),
    }
}
