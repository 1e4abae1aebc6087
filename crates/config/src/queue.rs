//! One queue's settings, and the rules between queues.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use offramp_core::{Delivery, OnFailure, Order, RetryPolicy, Rules, Settling, Start};

use crate::names::{QUEUE_NAME_LIMIT, check_topic_name, is_queue_name, topic_name_for};
use crate::node::{Node, Table};
use crate::{Error, Handler, Topics, format_duration, priority, units};

const SHORTEST_LEASE: Duration = Duration::from_millis(500);
const MILLISECOND: Duration = Duration::from_millis(1);
const CALLS_AT_ONCE: usize = 32;

/// A set of topics, a handler and their settings.
#[derive(Clone, Debug)]
pub struct Queue {
    pub name: String,
    pub topics: Topics,
    pub group: String,
    pub ingest_group: String,
    pub redrive_topic: String,
    pub start: Start,
    pub delivery: Delivery,
    pub order: Order,
    pub concurrency: usize,
    pub timeout: Duration,
    pub shutdown_timeout: Duration,
    pub lease: Duration,
    pub settle: Duration,
    pub delay: Duration,
    /// Attempts per second.
    pub rate_limit: Option<f64>,
    /// In bytes.
    pub max_staged: u64,
    /// In bytes.
    pub max_parked: u64,
    pub handler: Handler,
    pub rules: Rules,
    /// One for each level; `None` is strict priority.
    pub weights: Option<Vec<u32>>,
    pub retry: RetryPolicy,
    pub dead_letter: String,
    pub scale: Scale,
}

impl Queue {
    /// How its records are shared out among cursors.
    pub fn cursor_rules(&self) -> offramp_core::CursorRules {
        offramp_core::CursorRules::new(self.rules.clone(), self.order, self.delivery)
    }

    pub fn settling(&self) -> Settling {
        Settling { settle: self.settle, outlives_worker: matches!(self.handler, Handler::Http(_)) }
    }
}

impl From<&Queue> for offramp_core::SchedulerSettings {
    fn from(queue: &Queue) -> Self {
        Self {
            rules: queue.rules.clone(),
            order: queue.order,
            retry: queue.retry,
            lease: queue.lease,
            weights: queue.weights.clone(),
            delivery: queue.delivery,
            rate_limited: queue.rate_limit.is_some(),
            settling: queue.settling(),
            min_window: Self::DEFAULT_MIN_WINDOW,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scale {
    /// The fewest workers.
    pub min: u32,
    /// The most workers.
    pub max: u32,
    pub drain_within: Duration,
    pub cooldown: Duration,
    pub ingestors: Bounds,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    pub min: u32,
    pub max: u32,
}

/// Every queue, or `only` that one.
pub(crate) fn read_all(
    node: &Node,
    only: Option<&str>,
) -> Result<BTreeMap<String, Arc<Queue>>, Error> {
    let mut queues = Vec::new();
    for (name, node) in node.entries()? {
        if only.is_some_and(|only| only != name) {
            continue;
        }
        if !node.is_table() {
            return Err(node.error("is not a queue; put its settings under [queues.NAME]"));
        }
        if !is_queue_name(&name) {
            return Err(node.error(format!(
                "a queue's name is up to {QUEUE_NAME_LIMIT} lower-case letters, digits, '_' and \
                 '-'; rename it, and set its group if that must stay"
            )));
        }
        let table = node.table()?;
        queues.push((read(name, &table)?, table));
    }
    check_apart(&queues)?;
    let reserved: Arc<BTreeSet<String>> = Arc::new(
        queues.iter().flat_map(|(q, _)| [q.dead_letter.clone(), q.redrive_topic.clone()]).collect(),
    );
    let finish = |(mut queue, _): (Queue, Table)| {
        queue.topics.reserve(Arc::clone(&reserved));
        (queue.name.clone(), Arc::new(queue))
    };
    Ok(queues.into_iter().map(finish).collect())
}

fn read(name: String, table: &Table) -> Result<Queue, Error> {
    let topics = Topics::read(&table.get("topics"), &table.get("partitions"))?;
    let group = table.get("group").optional(Node::text)?.unwrap_or_else(|| name.clone());
    let ingest_group = table.get("ingest_group").optional(Node::text)?;
    let delivery = [Delivery::AtLeastOnce, Delivery::AtMostOnce, Delivery::ExactlyOnce];
    let delivery = table.get("delivery").choice(&delivery)?;
    let order = [Order::Auto, Order::None, Order::Key, Order::Partition];
    let order = table.get("order").choice(&order)?;
    let lease = table.get("lease").duration_from(SHORTEST_LEASE)?;
    let settle = table.get("settle").optional(Node::duration)?;
    if settle.is_some() && order == Order::None {
        return Err(table.get("settle").error("has no effect with order = \"none\"; remove it"));
    }
    let handler = Handler::read(&table.get("handler"), delivery)?;
    if delivery == Delivery::ExactlyOnce && !matches!(handler, Handler::Postgres(_) | Handler::Rust)
    {
        return Err(table.get("delivery").error(format!(
            "exactly-once needs a postgres or rust handler; with {}, keep at-least-once and use \
             the message id as an idempotency key",
            handler.name()
        )));
    }
    let concurrency = match (table.get("concurrency").optional(Node::integer)?, &handler) {
        (Some(calls), _) => calls,
        (None, Handler::Exec(_) | Handler::Pipe(_)) => {
            std::thread::available_parallelism().map_or(1, usize::from)
        }
        (None, _) => CALLS_AT_ONCE,
    };
    let (rules, weights) = priority::read(&table.get("priority"), &topics)?;
    let retry = table.get("retry").table()?;
    let dead_letter = retry
        .get("dead_letter")
        .optional(|node| node.parse(|name| check_topic_name(name).map(|()| name.to_owned())))?;
    Ok(Queue {
        name,
        topics,
        ingest_group: ingest_group.unwrap_or_else(|| format!("{group}.ingest")),
        redrive_topic: topic_name_for(&group, "redrive"),
        dead_letter: dead_letter.unwrap_or_else(|| topic_name_for(&group, "dead")),
        group,
        start: table.get("start").choice(&[Start::Earliest, Start::Latest, Start::Committed])?,
        delivery,
        order,
        concurrency,
        timeout: table.get("timeout").duration_from(MILLISECOND)?,
        shutdown_timeout: table.get("shutdown_timeout").duration()?,
        lease,
        settle: settle.unwrap_or(lease),
        delay: table.get("delay").duration()?,
        rate_limit: table.get("rate_limit").optional(|node| node.parse(units::rate))?,
        max_staged: budget(&table.get("max_staged"))?,
        max_parked: budget(&table.get("max_parked"))?,
        handler,
        rules,
        weights,
        retry: retry_policy(&retry, delivery, order)?,
        scale: scale(&table.get("scale").table()?)?,
    })
}

fn budget(node: &Node) -> Result<u64, Error> {
    let bytes = Some(node.parse(units::size)?).filter(|bytes| (1 << 10..=1 << 40).contains(bytes));
    bytes.ok_or_else(|| node.error("must be between 1KiB and 1TiB"))
}

fn retry_policy(table: &Table, delivery: Delivery, order: Order) -> Result<RetryPolicy, Error> {
    let (attempts, giving_up) = (table.get("max_attempts"), table.get("on_failure"));
    let mut max_attempts = attempts.integer()?;
    let mut on_failure =
        giving_up.optional(|n| n.choice(&[OnFailure::DeadLetter, OnFailure::Hold]))?;
    if delivery == Delivery::AtMostOnce {
        if attempts.is_set() && max_attempts != 1 {
            return Err(attempts.error("at-most-once makes one attempt; remove this setting"));
        }
        if on_failure == Some(OnFailure::Hold) {
            return Err(giving_up.error("under at-most-once a failure is a dead letter; remove it"));
        }
        (max_attempts, on_failure) = (1, Some(OnFailure::DeadLetter));
    }
    let on_failure = on_failure.unwrap_or(match order {
        Order::Auto | Order::None => OnFailure::DeadLetter,
        Order::Key | Order::Partition => OnFailure::Hold,
    });

    let longest = table.get("max_backoff");
    let (backoff, max_backoff) = (table.get("backoff").duration()?, longest.duration()?);
    // Either default gives way to the setting that was written.
    let (backoff, max_backoff) = match (table.get("backoff").is_set(), longest.is_set()) {
        (true, true) if backoff > max_backoff => {
            return Err(
                longest.error(format!("must be at least backoff, {}", format_duration(backoff)))
            );
        }
        (true, _) => (backoff, max_backoff.max(backoff)),
        (false, _) => (backoff.min(max_backoff), max_backoff),
    };
    let max_retry_after = table.get("max_retry_after").duration_from(MILLISECOND)?;
    Ok(RetryPolicy { max_attempts, backoff, max_backoff, max_retry_after, on_failure })
}

fn scale(table: &Table) -> Result<Scale, Error> {
    let Bounds { min, max } = bounds(table)?;
    Ok(Scale {
        min,
        max,
        drain_within: table.get("drain_within").duration_from(MILLISECOND)?,
        cooldown: table.get("cooldown").duration()?,
        ingestors: bounds(&table.get("ingestors").table()?)?,
    })
}

fn bounds(table: &Table) -> Result<Bounds, Error> {
    let (min, max) = (table.get("min").integer()?, table.get("max").integer()?);
    if min > max {
        return Err(table.get("min").error(format!("{min} is above max, {max}; raise max")));
    }
    Ok(Bounds { min, max })
}

/// Queues that shared a group would overwrite each other's offsets, and one that read its own
/// dead letters would never finish.
fn check_apart(queues: &[(Queue, Table)]) -> Result<(), Error> {
    let redrives: BTreeSet<&String> = queues.iter().map(|(q, _)| &q.redrive_topic).collect();
    let mut groups = BTreeMap::new();
    for (queue, table) in queues {
        for (key, group) in [("group", &queue.group), ("ingest_group", &queue.ingest_group)] {
            if let Some((name, other)) = groups.insert(group, (&queue.name, key)) {
                return Err(table.get(key).error(format!(
                    "{group:?} is also queues.{name}.{other}; give each a group of its own"
                )));
            }
        }
        let names = queue.topics.names();
        if let Some(topic) = names.iter().find(|topic| redrives.contains(topic)) {
            return Err(table.get("topics").error(format!(
                "{topic:?} is a redrive topic, which its queue reads by itself; remove it"
            )));
        }
        if names.contains(&queue.dead_letter) || redrives.contains(&queue.dead_letter) {
            return Err(table.get("retry").table()?.get("dead_letter").error(format!(
                "{:?} is read as work, so dead letters would run again; choose another topic",
                queue.dead_letter
            )));
        }
    }
    Ok(())
}
