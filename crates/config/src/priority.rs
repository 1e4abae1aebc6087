//! A queue's `priority` table.

use offramp_core::{Priority, Rules};

use crate::node::Node;
use crate::{Error, Topics};

/// The rules, and the weights if there are any.
pub(crate) fn read(node: &Node, topics: &Topics) -> Result<(Rules, Option<Vec<u32>>), Error> {
    if !node.is_set() {
        return Ok((Rules::default(), None));
    }
    let table = node.table()?;
    let levels = levels(&table.get("levels"))?;
    let level = |node: &Node| {
        node.parse(|name| match levels.iter().position(|level| *level == name.to_lowercase()) {
            Some(index) => Ok(Priority(index as u8)),
            None => Err(format!("{name:?} is not a level; set one of: {}", levels.join(", "))),
        })
    };
    let mut rules = Rules {
        levels: levels.clone(),
        default: level(&table.get("default"))?,
        header: Some(table.get("header").text_or_empty()?).filter(|name| !name.is_empty()),
        field: table.get("field").optional(|node| node.parse(json_pointer))?,
        ..Rules::default()
    };
    for (value, node) in table.get("values").entries()? {
        if levels.contains(&value) {
            return Err(node.error("is itself a level, and always means that level; remove it"));
        }
        if rules.header.is_none() && rules.field.is_none() {
            return Err(node.error("has no effect without a header or field to read; set one"));
        }
        rules.values.insert(value, level(&node)?);
    }
    for (topic, node) in table.get("topics").entries()? {
        rules.topics.insert(topics.find(&topic, &node)?, level(&node)?);
    }
    let weights = table.get("weights").optional(|node| {
        let weights: Vec<u32> = node.list()?.iter().map(Node::integer).collect::<Result<_, _>>()?;
        if weights.len() != levels.len() {
            return Err(node.error(format!("needs one number for each of: {}", levels.join(", "))));
        }
        Ok(weights)
    })?;
    Ok((rules, weights))
}

fn levels(node: &Node) -> Result<Vec<String>, Error> {
    let mut levels = Vec::new();
    for item in node.list()? {
        let name = item.text()?.to_lowercase();
        // Level names travel in HTTP headers and metric labels.
        if name.len() > 32 || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
        {
            return Err(item.error(format!(
                "{name:?} is not a level name; use up to 32 letters, digits, '.', '_' and '-', \
                 and map other values in priority.values"
            )));
        }
        if levels.contains(&name) {
            return Err(item.error(format!("{name:?} is listed twice; keep one")));
        }
        levels.push(name);
        if levels.len() > Priority::LIMIT {
            break;
        }
    }
    if !(1..=Priority::LIMIT).contains(&levels.len()) {
        return Err(node.error(format!("must list from 1 to {} levels", Priority::LIMIT)));
    }
    Ok(levels)
}

pub(crate) fn json_pointer(text: &str) -> Result<String, String> {
    if !text.starts_with('/') {
        let pointer = text.trim_start_matches(['$', '.']).replace('.', "/");
        return Err(format!("{text:?} is not a JSON pointer; write \"/{pointer}\""));
    }
    if !text.split('~').skip(1).all(|rest| rest.starts_with(['0', '1'])) {
        return Err(format!("{text:?} is not a JSON pointer; write ~0 for '~' and ~1 for '/'"));
    }
    Ok(text.to_owned())
}
